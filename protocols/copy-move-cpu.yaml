extends: copy-move
title: Copy-move localization on a CPU budget
description: >
  The TriPINet paper's copy-move experiment, cut down to about twenty minutes of training on two cores for a
  typical detector. Every row has 128×128 images and 6 epochs on copy-moves generated from CASIA v1's authentic
  photos, and is then fine-tuned for 10 epochs on CoMoFoD or 14 on COVERAGE. Our copies of those two are reduced
  in size. Source and target both count as forged. These figures do not compare with the paper's. BusterNet and
  CMSDNet work at half their published size, and hardly learn to match copies in so short a run. In place of
  its own schedule, each row has a cosine one and keeps its last epoch. Only timm-seg was tuned: it doubles
  each image's side, averages four flips, and adds transposition to its training.
size: 128
data:
  synthetic:
    generate: {photos: casia1, count: 800}
    split: {train: 640, val: 60, test: 100}
  casia-cmfd: null
detectors:  # each has its optimiser from `copy-move`
  - {name: tripinet, label: TriPINet (ResNet-18), options: {backbone: resnet18.a1_in1k}}
  - name: timm-seg  # docs/timm-seg.md explains this choice
    options: {zoom: 2, matching: true, flips: true}
    train: {optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.05}, augment: [hflip, vflip, transpose]}
  - {name: busternet, options: {working_size: 128}, train: {optimizer: {lr: 1e-4, weight_decay: 0}}}
  - {name: cmsdnet, options: {working_size: 128}, train: {optimizer: {lr: 1e-3, weight_decay: 0}}}
train: {batch: 8, schedule: cosine, select: last}  # as in `splicing-cpu`
stages:
  pretrain: {test_on: [synthetic, comofod, coverage], train: {epochs: 6}}
  casia-cmfd: null
  comofod: {train: {epochs: 10}}
  coverage: {train: {epochs: 14}}
tables:
  - {title: After fine-tuning, stages: [comofod, coverage]}
  - {title: Before fine-tuning, stages: pretrain}
