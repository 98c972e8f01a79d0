extends: copy-move
title: Copy-move localization at the paper's recipe
description: >
  The photos and splits of copy-move-cpu, with the TriPINet paper's network and full recipe: VGG-16, 256×256
  images and 100 epochs at each stage. Pre-training has 640 generated copy-moves, where the paper has 4,960 of
  its own, and our copies of CoMoFoD and COVERAGE are reduced in size, so these figures do not compare with the
  paper's. Source and target both count as forged. timm-seg has the same size, epochs and batch, with its own
  optimiser and schedule. It trains with flips and transposition, keeps its last epoch, and averages four flips.
data:
  synthetic:
    generate: {photos: casia1, count: 800}
    split: {train: 640, val: 60, test: 100}
  casia-cmfd: null
detectors:
  - {name: tripinet, label: TriPINet VGG-16}
  - name: timm-seg  # as in `splicing-gpu`, plus the matching branch
    options: {matching: true, flips: true}
    train:
      optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.05}
      schedule: cosine
      select: last
      augment: [hflip, vflip, transpose]
stages:
  pretrain: {test_on: [synthetic, comofod, coverage]}
  casia-cmfd: null
tables:
  - {title: After fine-tuning, stages: [comofod, coverage]}
  - {title: Before fine-tuning, stages: pretrain}
