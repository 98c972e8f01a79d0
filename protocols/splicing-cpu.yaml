extends: splicing
title: Splicing localization on a CPU budget
description: >
  The TriPINet paper's splicing experiment, cut down to about twenty minutes of training on two cores for a
  typical detector. Every row has 128×128 images, 12 epochs on CASIA v1's splices, in place of CASIA v2, and
  then 20 on Columbia. Our copy of Columbia is reduced to 256×256. The splits have the paper's sizes, but it
  does not publish their images. These figures do not compare with the paper's. ManTra-Net is not run: at 543
  GFLOP for an image of 256×256, it would take over three hours. In place of its own schedule, each row has a
  cosine one and keeps its last epoch. MFCN and H-LSTM have Adam at rates that suit so few steps. Only timm-seg
  was tuned: it doubles each image's side, averages four flips, and adds transposition to its training.
size: 128
data:
  casia2: null
  carvalho: null
detectors:  # each has its optimiser from `splicing`, unless a comment says otherwise
  - {name: tripinet, label: TriPINet (ResNet-18), options: {backbone: resnet18.a1_in1k}}
  - name: timm-seg  # docs/timm-seg.md explains this choice
    options: {zoom: 2, flips: true}
    train: {optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.05}, augment: [hflip, vflip, transpose]}
  - {name: j-lstm, train: &slow {optimizer: {lr: 1e-4, weight_decay: 0}}}
  - {name: sg-crf, train: *slow}
  - {name: mfcn, train: *slow}  # Adam, since its SGD at this rate barely converges in 800 steps
  - {name: h-lstm, train: &fast {optimizer: {lr: 1e-3, weight_decay: 0}}}  # for the same reason, not 3e-5
  - {name: rru-net, train: *fast}
  - {name: dense-fcn, train: {optimizer: {lr: 5e-4, weight_decay: 0}}}
  - {name: mtse-net, train: *fast}
train:
  batch: 8  # half the paper's, so that a short run has more steps
  schedule: cosine  # the papers' schedules are made for far longer runs
  select: last  # Columbia's five validation images are too few to choose an epoch
stages:
  pretrain: {train_on: casia1, test_on: casia1, train: {epochs: 12}}
  casia1: null
  columbia: {train: {epochs: 20}}
  carvalho: null
