title: Regression check
description: >
  This page ranks nothing. It guards the harness: CI trains these small networks afresh on tiny generated
  forgeries, and fails if their scores move.
size: 32
data:
  generated:
    title: Generated
    generate: {count: 240, kinds: [inpainting], simple: true}
    # With 100 training masks, their mean ties with the sweep's thresholds, which guards > against >=.
    split: {train: 100, val: 40, test: 100, by: image}
detectors:
  - name: tripinet
    label: TriPINet (tiny ResNet)
    options: {backbone: test_resnet, pretrained: false}
    train: {batch: 8, optimizer: {lr: 5e-3}}
  - {name: mpif-net, train: {epochs: 16}}
train:
  epochs: 8
  batch: 4
  optimizer: {name: adam, lr: 2e-3}
  schedule: cosine
  augment: [hflip, vflip, transpose]
stages:
  train: {train_on: generated, test_on: generated}
tolerance:  # from scripts/measure_spread.py; docs/guides/ci.md has the method and the measurements
  thresholds: [fixed, validation, best, best-per-image]
  detectors:
    TriPINet (tiny ResNet): {f1: 0.02, iou: 0.02, mcc: 0.02, auc: 0.02, ap: 0.02}
    MPIF-Net: {f1: 0.16, iou: 0.2, mcc: 0.16, auc: 0.05, ap: 0.11}
