title: Demo
description: >
  This page shows the machinery and ranks nothing. Its own four detectors train for about a minute each,
  from scratch, on tiny forgeries generated from 16 sample photographs.
size: 64
data:
  generated:
    title: Generated
    generate: {count: 576, kinds: [splicing, copy-move, inpainting], simple: true}
    split: {train: 0.625, val: 0.125, test: 0.25, by: group}
detectors:  # training configurations tuned on validation scores, within five minutes on two cores
  - {name: tripinet, label: TriPINet (untrained ResNet-18), options: {backbone: resnet18, pretrained: false}}
  - {name: mpif-net, train: {epochs: 6, batch: 4, optimizer: {lr: 2e-3}}}
  - {name: fcn, train: {optimizer: {lr: 5e-4}}}
  - hp-fcn
train:
  epochs: 3
  batch: 8
  optimizer: {name: adam, lr: 1e-3}
  schedule: cosine
  augment: [hflip, vflip, transpose]
stages:
  train: {train_on: generated, test_on: generated}
