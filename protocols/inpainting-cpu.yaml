extends: inpainting
title: Inpainting localization on a CPU budget
description: >
  The MPIF-Net paper's experiment, cut down to about twenty minutes of training on two cores for a typical
  detector. Every row has 128×128 images and 6 epochs on holes that Telea's method filled in CASIA v1's
  authentic photos, and is then fine-tuned for 20 epochs on CocoGlide. Our copy has half of CocoGlide's
  forgeries. These figures do not compare with the paper's, which has deep inpainters and over 250 times as much
  training. In place of its own schedule, each row has a cosine one and keeps its last epoch. Only timm-seg was
  tuned: it doubles each image's side, averages four flips, and adds transposition to its training.
size: 128
data:
  lama: null
  mi-gan: null
  exemplar: null
  telea:
    generate: {photos: casia1, count: 800}
    split: {train: 600, val: 50, test: 150}
  cocoglide:
    split: {train: 150, val: 26, test: 80}
detectors:  # each has its optimiser from `inpainting`
  - mpif-net
  - name: timm-seg  # docs/timm-seg.md explains this choice
    options: {zoom: 2, flips: true}
    train: {optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.05}, augment: [hflip, vflip, transpose]}
  - {name: fcn, options: {batch_norm: true}}
  - hp-fcn
  - {name: iid-net, train: &slow {optimizer: {lr: 1e-4}}}
  - {name: mvss-net, train: *slow}
  - name: pscc-net
    label: PSCC-Net (from scratch)
    options: {pretrained: false, image_head: false, working_size: 128}
    train: {optimizer: {lr: 2e-4}, augment: [hflip, vflip, transpose]}
train: {batch: 8, schedule: cosine, select: last, augment: [hflip, vflip]}  # as in `splicing-cpu`
stages:
  lama: null
  mi-gan: null
  exemplar: null
  telea: {test_on: [telea, cocoglide], train: {epochs: 6}}
  robustness: {from: telea, test_on: telea}
  cocoglide: {from: telea, train_on: cocoglide, test_on: cocoglide, train: {epochs: 20}}
tables:
  - {title: "CocoGlide, after fine-tuning", stages: cocoglide}
  - {title: Before fine-tuning, stages: telea}
  - title: Telea's method, after post-processing, without the 1% holes
    stages: robustness
    metrics: f1
    attacks: true
    where: {area: [5%, 10%]}
