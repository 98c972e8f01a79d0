extends: inpainting
title: Inpainting localization at the paper's recipe
description: >
  The photos and splits of inpainting-cpu, with the MPIF-Net paper's full recipe: 256×256 images and 100 epochs,
  first on holes that Telea's method filled in CASIA v1's authentic photos, and then on CocoGlide. Our copy has
  half of CocoGlide's forgeries. These figures do not compare with the paper's, which has deep inpainters and 30
  times as many training images. timm-seg has the same size, epochs and batch, with its own optimiser and
  schedule. It trains with flips and transposition, keeps its last epoch, and averages four flips.
data:
  lama: null
  mi-gan: null
  exemplar: null
  telea:
    generate: {photos: casia1, count: 800}
    split: {train: 600, val: 50, test: 150}
  cocoglide:
    split: {train: 150, val: 26, test: 80}
detectors:
  - mpif-net
  - name: timm-seg  # as in `splicing-gpu`
    options: {flips: true}
    train:
      optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.05}
      schedule: cosine
      select: last
      augment: [hflip, vflip, transpose]
stages:
  lama: null
  mi-gan: null
  exemplar: null
  telea: {test_on: [telea, cocoglide]}
  robustness: {from: telea, test_on: telea}
  cocoglide: {from: telea, train_on: cocoglide, test_on: cocoglide}
tables:
  - {title: "CocoGlide, after fine-tuning", stages: cocoglide}
  - {title: Before fine-tuning, stages: telea}
  - title: Telea's method, after post-processing, without the 1% holes
    stages: robustness
    metrics: f1
    attacks: true
    where: {area: [5%, 10%]}
