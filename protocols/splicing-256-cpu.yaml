extends: splicing-cpu
title: Splicing localization by timm-seg at 256×256
description: >
  One row on a larger budget than that of splicing-cpu, with the same splits: the TriPINet paper's image size,
  12 epochs on CASIA v1's splices and then 40 on Columbia. Our copy of Columbia is reduced to 256×256. The
  paper pre-trained on CASIA v2, and its splits have these sizes and other images.
size: 256
detectors:
  - name: timm-seg
    label: timm-seg (256×256 and longer training)
    options: {flips: true}
    train: {optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.05}, augment: [hflip, vflip, transpose]}
stages:
  columbia: {train: {epochs: 40}}
