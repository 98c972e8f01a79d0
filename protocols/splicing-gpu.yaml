extends: splicing
title: Splicing localization at the paper's recipe
description: >
  The data and splits of splicing-cpu, with the TriPINet paper's network and full recipe: VGG-16, 256×256 images
  and 100 epochs at each stage. CASIA v1's splices take the place of CASIA v2, which has 13 times as many
  training images, so these figures do not compare with the paper's. Our copy of Columbia is reduced to 256×256.
  timm-seg has the same size, epochs and batch, with its own optimiser and schedule. It trains with flips and
  transposition, keeps its last epoch, and averages four flips.
data:
  casia2: null
  carvalho: null
detectors:
  - {name: tripinet, label: TriPINet VGG-16}
  - name: timm-seg  # as in `splicing-256-cpu`
    options: {flips: true}
    train:
      optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.05}
      schedule: cosine
      select: last
      augment: [hflip, vflip, transpose]
stages:
  pretrain: {train_on: casia1, test_on: casia1}
  casia1: null
  carvalho: null
