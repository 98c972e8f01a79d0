extends: mvss
title: The CAT protocol
description: >
  Trained on 1,840 forgeries per epoch from each of seven sources, and tested on four other datasets by
  per-image F1 at 0.5, as IMDLBenCo runs it. The CAT-Net and TruFor papers add three sources of authentic
  images, so their figures are not comparable. CASIA v1 shares most of its source photos with v2; as in the
  field, those training images are kept. Three departures affect a comparison with published figures.
  Checkpoints are selected on validation data, not on the test sets. NIST16 and IMD2020 are not first shrunk
  to 1024 pixels, so resizing aliases them more. CAT-Net reads the file's JPEG coefficients, and TruFor is
  normalized once, unlike IMDLBenCo's versions. The protocol's file lists the smaller departures.
# Smaller departures, besides those in mvss.yaml:
# - Each source is drawn without replacement until it is exhausted. IMDLBenCo draws with replacement.
# - IMDLBenCo's FantasticReality list is unpublished. It is assumed to hold only the forgeries.
# - Each source holds out about as many forgeries as CAT-Net's validation lists. They can share source photos with
#   the training images, and `bcmc` holds recompressed copies of `bcm`.
data:
  fantastic-reality: {split: {train: 0.995, val: 0.005, by: image}}
  imd2020: {split: {train: 0.93, val: 0.07, by: image}}
  tampcoco-sp:
    {title: tampCOCO sp, card: tampcoco, where: {part: sp}, split: {train: 0.9996, val: 0.0004, by: image}}
  tampcoco-cm:
    {title: tampCOCO cm, card: tampcoco, where: {part: cm}, split: {train: 0.9996, val: 0.0004, by: image}}
  tampcoco-bcm:
    {title: tampCOCO bcm, card: tampcoco, where: {part: bcm}, split: {train: 0.9996, val: 0.0004, by: image}}
  tampcoco-bcmc:
    {title: tampCOCO bcmc, card: tampcoco, where: {part: bcmc}, split: {train: 0.9997, val: 0.0003, by: image}}
detectors:  # as in mvss.yaml, which explains them, except for iml-vit and dino-lora
  - name: iml-vit  # IMDLBenCo's script for this protocol resizes, and does not pad
    size: 1024
    train: {batch: 8, accumulate: 8}
  - name: mesorch
    train: {epochs: 150, batch: 96, accumulate: 8}
  - name: sparse-vit
    train: {batch: 64, accumulate: 4, optimizer: {lr: 2e-4}, schedule: {warmup_epochs: 4, min_lr: 0}}
  - name: trufor
    options: {phase: localization}
    train: {epochs: 150, batch: 8, optimizer: {lr: 4e-6}, schedule: {min_lr: 0}, precision: fp32}
  - name: cat-net
    label: CAT-Net (native crops)
    train:
      preprocess: crop
      augment: []
      batch: 22
      optimizer: {name: sgd, lr: 5e-3, weight_decay: 5e-4, decay_norm_and_bias: true}
      schedule: {name: poly, warmup_epochs: 0, min_lr: 0}
  - name: dino-lora  # its authors' configuration
    label: DINO-LoRA (ViT-L rank 32)
    train:
      epochs: 100
      batch: 240
      accumulate: 10
      optimizer: {lr: 3e-4}
      schedule: {warmup_epochs: 5, min_lr: 0}
  - name: mvss-net
    train: {batch: 8, optimizer: {lr: 2e-5}, precision: fp32}
  - name: pscc-net
    size: 256
    options: {image_head: false}
    train: {epochs: 150, schedule: {min_lr: 0}, precision: fp32}
  - name: mantra-net
    train: {accumulate: 8}
  - name: timm-seg
    train: {optimizer: {lr: 3e-4}}
train:
  samples_per_epoch: 12880  # 7 × 1,840
stages:
  train:
    train_on:
      casia2: 1
      fantastic-reality: 1
      imd2020: 1
      tampcoco-sp: 1
      tampcoco-cm: 1
      tampcoco-bcm: 1
      tampcoco-bcmc: 1
    test_on: [casia1, columbia, coverage, nist16]
published:
  - title: Yu and others (arXiv:2604.16083), their own models
    note: >
      From the README of Irennnne/DINOv3-IML, December 2026. Each checkpoint was selected on these test sets. The
      averages at the other rank (32 or 64) are 0.712, 0.764 and 0.837.
    columns: [CASIA v1, Columbia, COVERAGE, NIST16, Average]
    metrics: f1
    rows:
      DINO-LoRA (ViT-S rank 32): [0.787, 0.923, 0.646, 0.462, 0.704]
      DINO-LoRA (ViT-B rank 64): [0.863, 0.904, 0.784, 0.570, 0.780]
      DINO-LoRA (ViT-L rank 32): [0.907, 0.941, 0.905, 0.636, 0.847]
  - title: Baselines, as quoted by Yu and others
    note: >
      From the same README. In IMDLBenCo's procedure, each checkpoint is selected on these test sets. Its TruFor
      receives another input than ours, and the input of this CAT-Net is not stated, so their figures are not
      comparable.
    columns: [CASIA v1, Columbia, COVERAGE, NIST16, Average]
    metrics: f1
    rows:
      IML-ViT: [0.795, 0.948, 0.654, 0.501, 0.725]
      Mesorch: [0.840, 0.890, 0.586, 0.392, 0.677]
      TruFor: [0.818, 0.885, 0.457, 0.348, 0.627]
      CAT-Net: [0.808, 0.915, 0.427, 0.252, 0.601]
