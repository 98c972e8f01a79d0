title: Cross-dataset generalization
description: >
  The field's usual test: train on CASIA v2, test on five other datasets with no fine-tuning, and average
  each image's F1 at 0.5. It is from neither of our two papers. Others often train at 512×512, and add
  authentic images; here it is 256×256, on forgeries alone. CASIA v1 shares most of its source photos with v2.
  PSCC-Net's 25 epochs give it a twentieth of the samples that its authors train on.
size: 256  # TriPINet, section IV-B
data:
  casia2:
    split: {train: 5001, val: 122, by: image}  # the validation size of TriPINet, Table II; the rest trains
  casia1:
  columbia:
  coverage: {copy_source: false}  # only the pasted part is forged, as in CASIA's copy-moves
  nist16:
  imd2020:
detectors:
  - tripinet
  - name: timm-seg  # our choice
    train: {epochs: 50, optimizer: {name: adamw, lr: 2e-4, weight_decay: 0.05}, schedule: cosine}
  - name: mantra-net  # as reported by others, with a batch of 8 for 64
    train: {batch: 8, optimizer: {lr: 1e-4, weight_decay: 0}, schedule: {patience: 20}}
  - name: mvss-net  # a third party's configuration (the authors' is incomplete), with flips, no early stop
    train:
      epochs: 200
      batch: 12
      optimizer: {lr: 1e-4, weight_decay: 0}
      schedule: {name: plateau, factor: 0.1, patience: 5}
      augment: [hflip, vflip]
  - name: pscc-net  # its authors' code, whose epochs have 100,000 images
    options: {image_head: false}  # it would see no authentic image
    train:
      epochs: 25
      batch: 10
      optimizer: {lr: 2e-4, weight_decay: 0}
      schedule: {name: step, factor: 0.5, every: 5}
      augment: [hflip, vflip, transpose]
train:  # TriPINet, section IV-B
  epochs: 100
  batch: 16
  optimizer: {name: adam, lr: 1e-3, weight_decay: 5e-4}
  schedule: {name: plateau, factor: 0.5, patience: 5}
  augment: [hflip, vflip]
stages:
  train: {train_on: casia2, test_on: [casia1, columbia, coverage, nist16, imd2020]}
score: {metrics: f1, average: image, threshold: fixed, resolution: original}
