title: Random and grouped splits
description: >
  What a shared source photo is worth. Columbia and CoMoFoD are each split at the TriPINet paper's sizes, at
  random and by source photo, with three split seeds. On each split, a detector trains for 20 epochs at 128×128,
  from ImageNet's weights. Our copies of both datasets are reduced in size.
size: 128
data:
  columbia-image-0:
    {card: columbia, title: Columbia random 0, split: {train: 125, val: 5, test: 50, by: image, seed: 0}}
  columbia-image-1:
    {card: columbia, title: Columbia random 1, split: {train: 125, val: 5, test: 50, by: image, seed: 1}}
  columbia-image-2:
    {card: columbia, title: Columbia random 2, split: {train: 125, val: 5, test: 50, by: image, seed: 2}}
  columbia-group-0:
    {card: columbia, title: Columbia grouped 0, split: {train: 125, val: 5, test: 50, by: group, seed: 0}}
  columbia-group-1:
    {card: columbia, title: Columbia grouped 1, split: {train: 125, val: 5, test: 50, by: group, seed: 1}}
  columbia-group-2:
    {card: columbia, title: Columbia grouped 2, split: {train: 125, val: 5, test: 50, by: group, seed: 2}}
  comofod-image-0:
    {card: comofod, title: CoMoFoD random 0, split: {train: 160, val: 20, test: 20, by: image, seed: 0}}
  comofod-image-1:
    {card: comofod, title: CoMoFoD random 1, split: {train: 160, val: 20, test: 20, by: image, seed: 1}}
  comofod-image-2:
    {card: comofod, title: CoMoFoD random 2, split: {train: 160, val: 20, test: 20, by: image, seed: 2}}
  comofod-group-0:
    {card: comofod, title: CoMoFoD grouped 0, split: {train: 160, val: 20, test: 20, by: group, seed: 0}}
  comofod-group-1:
    {card: comofod, title: CoMoFoD grouped 1, split: {train: 160, val: 20, test: 20, by: group, seed: 1}}
  comofod-group-2:
    {card: comofod, title: CoMoFoD grouped 2, split: {train: 160, val: 20, test: 20, by: group, seed: 2}}
detectors:
  - name: timm-seg
    train: {optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.05}, augment: [hflip, vflip, transpose]}
  - {name: tripinet, label: TriPINet (ResNet-18), options: {backbone: resnet18.a1_in1k}}
train:  # as in `splicing-cpu`
  epochs: 20
  batch: 8
  optimizer: {name: adam, lr: 1e-3, weight_decay: 5e-4}
  schedule: cosine
  augment: [hflip, vflip]
  select: last
stages:
  columbia-image-0: {train_on: columbia-image-0, test_on: columbia-image-0}
  columbia-image-1: {train_on: columbia-image-1, test_on: columbia-image-1}
  columbia-image-2: {train_on: columbia-image-2, test_on: columbia-image-2}
  columbia-group-0: {train_on: columbia-group-0, test_on: columbia-group-0}
  columbia-group-1: {train_on: columbia-group-1, test_on: columbia-group-1}
  columbia-group-2: {train_on: columbia-group-2, test_on: columbia-group-2}
  comofod-image-0: {train_on: comofod-image-0, test_on: comofod-image-0}
  comofod-image-1: {train_on: comofod-image-1, test_on: comofod-image-1}
  comofod-image-2: {train_on: comofod-image-2, test_on: comofod-image-2}
  comofod-group-0: {train_on: comofod-group-0, test_on: comofod-group-0}
  comofod-group-1: {train_on: comofod-group-1, test_on: comofod-group-1}
  comofod-group-2: {train_on: comofod-group-2, test_on: comofod-group-2}
score: {metrics: f1}
tables:
  - {title: Columbia by image, stages: [columbia-image-0, columbia-image-1, columbia-image-2]}
  - {title: Columbia by group, stages: [columbia-group-0, columbia-group-1, columbia-group-2]}
  - {title: CoMoFoD by image, stages: [comofod-image-0, comofod-image-1, comofod-image-2]}
  - {title: CoMoFoD by group, stages: [comofod-group-0, comofod-group-1, comofod-group-2]}
