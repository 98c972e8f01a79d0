title: Copy-move localization (TriPINet, Tables IV and V)
description: >
  Pre-training on generated copy-moves, and testing before and after fine-tuning. Source and target both
  count as forged. The paper's Synthetic Dataset cannot be obtained: 6,200 copy-moves with scaling and
  rotation, generated from Places2, stand in for it. The paper gives the splits' sizes but not their images,
  so these are other random splits of the same sizes.
size: 256  # section IV-B
data:  # sizes from Table II; random splits, from section IV-B2
  synthetic:
    title: Generated
    generate: {photos: places2, count: 6200, kinds: copy-move}  # section IV-A1
    split: {train: 4960, val: 620, test: 620, by: image}
  casia-cmfd:
    split: {train: 1051, val: 131, test: 131, by: image}
  comofod:
    split: {train: 160, val: 20, test: 20, by: image}  # Table II's 180 + 20 + 20 exceeds its 200 forgeries
  coverage:
    split: {train: 80, val: 10, test: 10, by: image}
detectors:  # the rows of Tables IV and V. The paper does not say how it trained the baselines
  - tripinet
  - name: busternet  # our choice, for all layers: the 1e-2 that others report would erase the pretrained weights
    train: {optimizer: {lr: 1e-4, weight_decay: 0}, schedule: {patience: 20}}
  - name: cmsdnet  # its authors' training script, without its schedule's margin and lower bound
    train: {epochs: 20, optimizer: {lr: 1e-3, weight_decay: 0}, schedule: {patience: 1}}
train:  # section IV-B. It gives no fine-tuning configuration, so fine-tuning uses this one
  epochs: 100
  batch: 16
  optimizer: {name: adam, lr: 1e-3, weight_decay: 5e-4}
  schedule: {name: plateau, factor: 0.5, patience: 5}
  augment: [hflip, vflip]
stages:  # section IV-B2. Both tables are scored on the test splits, so that they compare
  pretrain: {train_on: synthetic, test_on: [synthetic, casia-cmfd, comofod, coverage]}
  casia-cmfd: {from: pretrain, train_on: casia-cmfd, test_on: casia-cmfd}
  comofod: {from: pretrain, train_on: comofod, test_on: comofod}
  coverage: {from: pretrain, train_on: coverage, test_on: coverage}
# The best threshold is from section IV-B. Pooling is inferred: the paper's IoU is F1 / (2 − F1).
score: {metrics: [f1, iou], average: pooled, threshold: best}
tables:
  - {title: "Table IV: before fine-tuning", stages: pretrain}
  - {title: "Table V: after fine-tuning", stages: [casia-cmfd, comofod, coverage]}
published:
  - title: TriPINet, Table IV
    columns: [Synthetic, CASIA-CMFD, CoMoFoD, COVERAGE, Average]
    metrics: [f1, iou]
    rows:
      BusterNet: [0.872, 0.772, 0.240, 0.136, 0.189, 0.105, 0.510, 0.342, 0.453, 0.339]
      CMSDNet: [0.932, 0.872, 0.285, 0.166, 0.215, 0.120, 0.565, 0.393, 0.499, 0.388]
      TriPINet: [0.963, 0.929, 0.276, 0.160, 0.246, 0.140, 0.622, 0.451, 0.527, 0.420]
  - title: TriPINet, Table V
    columns: [CASIA-CMFD, CoMoFoD, COVERAGE, Average]
    metrics: [f1, iou]
    rows:
      BusterNet: [0.371, 0.228, 0.823, 0.700, 0.677, 0.512, 0.624, 0.480]
      CMSDNet: [0.446, 0.287, 0.904, 0.825, 0.706, 0.546, 0.685, 0.553]
      TriPINet: [0.472, 0.309, 0.958, 0.919, 0.751, 0.602, 0.727, 0.610]
