extends: splicing
title: TriPINet's ablations (Tables VII to IX)
description: >
  One part is changed at a time, and the network is trained and tested on CASIA v2. The full model fuses
  with CMDA then GA, pools with 3GAP+2GMP, and trains on BCE+IoU+SSIM. The backbone is VGG-11, by inference:
  the best row of each table is Table VI's VGG-11 row.
  The paper gives the split's sizes but not its images, so this is another random split of the same sizes.
detectors:
  - {name: tripinet, label: Full model, options: &vgg11 {backbone: vgg11.tv_in1k}}
  # Table VII: how frequency and noise are fused, then how RGB joins them
  - {name: tripinet, label: Add then Add, options: {<<: *vgg11, freq_noise: add, rgb: add}}
  - {name: tripinet, label: Cat then Cat, options: {<<: *vgg11, freq_noise: cat, rgb: cat}}
  - {name: tripinet, label: Add then GA, options: {<<: *vgg11, freq_noise: add, rgb: ga}}
  - {name: tripinet, label: Cat then GA, options: {<<: *vgg11, freq_noise: cat, rgb: ga}}
  - {name: tripinet, label: CMDA then Add, options: {<<: *vgg11, freq_noise: cmda, rgb: add}}
  - {name: tripinet, label: CMDA then Cat, options: {<<: *vgg11, freq_noise: cmda, rgb: cat}}
  # Table VIII
  - {name: tripinet, label: 5GAP, options: {<<: *vgg11, pi_se: 5gap}}
  - {name: tripinet, label: 4GAP+1GMP, options: {<<: *vgg11, pi_se: 4gap+1gmp}}
  - {name: tripinet, label: 2GAP+3GMP, options: {<<: *vgg11, pi_se: 2gap+3gmp}}
  - {name: tripinet, label: 1GAP+4GMP, options: {<<: *vgg11, pi_se: 1gap+4gmp}}
  - {name: tripinet, label: 5GMP, options: {<<: *vgg11, pi_se: 5gmp}}
  - {name: tripinet, label: 4GMP+1GAP, options: {<<: *vgg11, pi_se: 4gmp+1gap}}
  - {name: tripinet, label: 3GMP+2GAP, options: {<<: *vgg11, pi_se: 3gmp+2gap}}
  - {name: tripinet, label: 2GMP+3GAP, options: {<<: *vgg11, pi_se: 2gmp+3gap}}
  - {name: tripinet, label: 1GMP+4GAP, options: {<<: *vgg11, pi_se: 1gmp+4gap}}
  # Table IX
  - {name: tripinet, label: BCE, options: {<<: *vgg11, loss: bce}}
  - {name: tripinet, label: BCE+SSIM, options: {<<: *vgg11, loss: bce+ssim}}
  - {name: tripinet, label: BCE+IoU, options: {<<: *vgg11, loss: bce+iou}}
stages:  # section IV-E: CASIA v2 alone
  casia1: null
  columbia: null
  carvalho: null
tables:
  - title: "Table VII: fusion"
    detectors: [Full model, Add then Add, Cat then Cat, Add then GA, Cat then GA, CMDA then Add,
                CMDA then Cat]
  - title: "Table VIII: PI-SE"
    detectors: [Full model, 5GAP, 4GAP+1GMP, 2GAP+3GMP, 1GAP+4GMP, 5GMP, 4GMP+1GAP,
                3GMP+2GAP, 2GMP+3GAP, 1GMP+4GAP]
  - title: "Table IX: loss"
    detectors: [Full model, BCE, BCE+SSIM, BCE+IoU]
published:
  - title: TriPINet, Table VII
    columns: [CASIA v2]
    metrics: [f1, iou]
    rows:
      Add then Add: [0.784, 0.644]
      Cat then Cat: [0.705, 0.545]
      Add then GA: [0.787, 0.649]
      Cat then GA: [0.817, 0.690]
      CMDA then Add: [0.800, 0.667]
      CMDA then Cat: [0.710, 0.550]
      CMDA then GA: [0.862, 0.758]
  - title: TriPINet, Table VIII
    columns: [CASIA v2]
    metrics: [f1, iou]
    rows:
      5GAP (w/o PI-SE): [0.797, 0.663]
      4GAP+1GMP: [0.816, 0.689]
      3GAP+2GMP: [0.862, 0.758]
      2GAP+3GMP: [0.821, 0.698]
      1GAP+4GMP: [0.797, 0.676]
      5GMP: [0.800, 0.682]
      4GMP+1GAP: [0.816, 0.698]
      3GMP+2GAP: [0.774, 0.631]
      2GMP+3GAP: [0.789, 0.651]
      1GMP+4GAP: [0.799, 0.665]
  - title: TriPINet, Table IX
    columns: [CASIA v2]
    metrics: [f1, iou]
    rows:
      BCE: [0.640, 0.470]
      BCE+SSIM: [0.631, 0.461]
      BCE+IoU: [0.843, 0.729]
      BCE+IoU+SSIM: [0.862, 0.758]
