title: The MVSS protocol
description: >
  Trained on CASIA v2's forgeries, and tested on five other datasets by per-image F1 at 0.5, as IMDLBenCo runs
  it. CASIA v1 shares most of its source photos with v2; as in the field, those training images are kept.
  Three departures affect a comparison with published figures. Checkpoints are selected on validation data,
  not on the test sets. NIST16 and IMD2020 are not first shrunk to 1024 pixels, so resizing aliases them more.
  CAT-Net reads the file's JPEG coefficients, and TruFor is normalized once, unlike IMDLBenCo's versions. The
  protocol's file lists the smaller departures.
# The settings are those of IMDLBenCo 0.1.46's example scripts, which a paper need not have used. Smaller departures:
# - 2% of CASIA v2 is held out. Its images can share source photos with the training images.
# - The checkpoint has the best validation F1 at any threshold, of all epochs.
# - The dataset cards repair masks of the wrong size, and exclude up to 7 of CASIA v2 and 1 of IMD2020.
# - EXIF orientation is applied. Masks are resized by area, not by nearest neighbour.
# - Every resized row is scored at 512×512, whatever its `size`; a padded or tiled row, at the original resolution.
# - Mixed precision is bf16, not fp16, and testing is in fp32. An epoch's last, partial batch is kept.
# - `batch` is the effective batch. Batch normalization sees `batch` / `accumulate` images, not those of all GPUs.
# - The JPEG attack uses the stated quality q, not q or q − 1. The noise attack, set by variance, is omitted.
size: 512
data:
  # `by: group` would drop every training image that shares a source photo with CASIA v1. The page counts them.
  casia2: {split: {train: 0.98, val: 0.02, by: image}}
  casia1:
  columbia:
  coverage: {copy_source: false}
  nist16:
  imd2020:
detectors:
  - name: iml-vit  # an image over 1024 pixels is shrunk, where IMDLBenCo crops it
    size: 1024
    train: {preprocess: pad, accumulate: 8}
  - name: mesorch
    train: {epochs: 150, batch: 96, accumulate: 8}
  - name: sparse-vit
    train: {batch: 64, accumulate: 4, optimizer: {lr: 2e-4}, schedule: {warmup_epochs: 4, min_lr: 0}}
  - name: trufor  # IMDLBenCo's normalizes the image twice
    options: {phase: localization}  # the image head would see no authentic image
    train: {epochs: 150, batch: 8, optimizer: {lr: 4e-6}, schedule: {min_lr: 0}, precision: fp32}
  # IMDLBenCo's takes its JPEG coefficients from a resized, normalized copy. This one reads the file's, which
  # resizing and augmentation would erase, so it has its authors' configuration and is tested in tiles.
  - name: cat-net
    label: CAT-Net (native crops)
    train:
      preprocess: crop
      augment: []
      batch: 22
      optimizer: {name: sgd, lr: 5e-3, weight_decay: 5e-4, decay_norm_and_bias: true}
      schedule: {name: poly, warmup_epochs: 0, min_lr: 0}
  - name: dino-lora  # its authors' configuration
    label: DINO-LoRA (ViT-L rank 64)
    options: {lora_rank: 64}
    train:
      epochs: 100
      batch: 160
      accumulate: 10
      optimizer: {lr: 3e-4}
      schedule: {warmup_epochs: 5, min_lr: 0}
  # IMDLBenCo accumulates 8 single images and tests in training mode. Evaluation mode needs the batch
  # normalization statistics of whole batches.
  - name: mvss-net
    train: {batch: 8, optimizer: {lr: 2e-5}, precision: fp32}
  - name: pscc-net
    size: 256
    options: {image_head: false}  # it would see no authentic image
    train: {epochs: 150, schedule: {min_lr: 0}, precision: fp32}
  - name: mantra-net  # from random weights, without its authors' pretraining
    train: {accumulate: 8}
  - name: timm-seg  # our choice, as in `splicing-gpu`
    train: {optimizer: {lr: 3e-4}}
train:
  epochs: 200
  batch: 16
  optimizer: {name: adamw, lr: 1e-4, weight_decay: 0.05, decay_norm_and_bias: false}
  schedule: {name: cosine, interval: step, warmup_epochs: 2, min_lr: 5e-7}
  antialias: false
  augment:  # in this order, at the original resolution
    - {name: scale, range: [0.8, 1.2], p: 1}
    - {name: copy-move, range: [0.05, 0.8], p: 0.1}
    - {name: inpainting, range: [0.05, 0.8], p: 0.1}
    - {name: hflip, p: 0.5}
    - {name: vflip, p: 0.5}
    - {name: brightness-contrast, range: [-0.1, 0.1], p: 1}
    - {name: jpeg, range: [70, 100], p: 0.2}
    - {name: quarter-turns, range: [0, 3], p: 0.5}
    - {name: blur, range: [3, 7], p: 0.2}
  select: f1
stages:
  train: {train_on: casia2, test_on: [casia1, columbia, coverage, nist16, imd2020]}
  jpeg: {from: train, test_on: casia1, attacks: [jpeg 100, jpeg 90, jpeg 80, jpeg 70, jpeg 60, jpeg 50]}
  blur: {from: train, test_on: casia1, attacks: [blur 3, blur 7, blur 11, blur 15, blur 19, blur 23]}
score: {metrics: f1, average: image, threshold: fixed, resolution: size}
tables:
  - {title: Without attacks, stages: train}
  - {title: CASIA v1 under JPEG compression, stages: jpeg, attacks: true}
  - {title: CASIA v1 under Gaussian blur, stages: blur, attacks: true}
published:
  - title: Yu and others (arXiv:2604.16083), their own models
    note: >
      From the README of Irennnne/DINOv3-IML, December 2026. Each checkpoint was selected on these test sets, and
      each size is shown at the better of two ranks.
    columns: [CASIA v1, Columbia, COVERAGE, NIST16, IMD2020, Average]
    metrics: f1
    rows:
      DINO-LoRA (ViT-S rank 64): [0.672, 0.721, 0.403, 0.343, 0.373, 0.502]
      DINO-LoRA (ViT-B rank 64): [0.761, 0.820, 0.545, 0.465, 0.475, 0.613]
      DINO-LoRA (ViT-L rank 64): [0.873, 0.915, 0.820, 0.621, 0.641, 0.774]
  - title: Baselines, as quoted by Yu and others
    note: >
      From the same README. In IMDLBenCo's procedure, each checkpoint is selected on these test sets. Its TruFor
      and CAT-Net receive other inputs than ours, so their figures are not comparable.
    columns: [CASIA v1, Columbia, COVERAGE, NIST16, IMD2020, Average]
    metrics: f1
    rows:
      IML-ViT: [0.721, 0.780, 0.435, 0.331, 0.327, 0.519]
      TruFor: [0.721, 0.865, 0.419, 0.324, 0.322, null]
      CAT-Net: [0.581, 0.584, 0.296, 0.269, 0.273, 0.401]
  - title: Mesorch, as reported by one of its authors
    note: >
      From issue 10 of scu-zjz/Mesorch. In IMDLBenCo's procedure, the checkpoint is selected on the test sets.
    columns: [CASIA v1, Columbia, COVERAGE, NIST16, IMD2020]
    metrics: f1
    rows:
      Mesorch: [0.740, 0.726, 0.326, 0.343, 0.269]
