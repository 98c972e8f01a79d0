title: Splicing localization (TriPINet, Table III)
description: >
  Pre-training on CASIA v2, then fine-tuning on each of the other three datasets. The paper gives the
  splits' sizes but not their images, so these are other random splits of the same sizes. Each baseline
  trains with its own recipe, as far as that is known, and with TriPINet's for the rest.
size: 256  # section IV-B
data:  # sizes from Table II; random splits, from section IV-B1
  casia2:
    split: {train: 4500, val: 122, test: 501, by: image}
  casia1:
    title: CASIA v1 splices
    where: {kind: splicing}  # 341 + 20 + 100 is the number of its splices
    split: {train: 341, val: 20, test: 100, by: image}
  columbia:
    split: {train: 125, val: 5, test: 50, by: image}
  carvalho:
    split: {train: 70, val: 10, test: 20, by: image}
detectors:  # the rows of Table III
  - {name: tripinet, label: TriPINet VGG-16, options: {backbone: vgg16.tv_in1k}}
  - {name: tripinet, label: TriPINet VGG-11, options: {backbone: vgg11.tv_in1k}}
  - name: j-lstm  # its paper names only Adam; the rest is SG-CRF's
    train: &patches
      epochs: 60
      batch: 4  # 64 patches
      optimizer: {lr: 1e-4, weight_decay: 0}
      schedule: {name: step, factor: 0.1, every: 20}
  - name: sg-crf  # its released code
    train: *patches
  - name: mfcn  # the optimiser as reported by others; the batch is our choice
    train: {batch: 8, optimizer: {name: sgd, lr: 1e-4, momentum: 0.9, weight_decay: 5e-4}, schedule: constant}
  - name: h-lstm  # its authors' code, which gives no number of epochs
    train: {optimizer: {lr: 3e-5, weight_decay: 0}, schedule: constant}
  - name: mantra-net  # as reported by others, with a batch of 8 for 64
    train: {batch: 8, optimizer: {lr: 1e-4, weight_decay: 0}, schedule: {patience: 20}}
  - name: rru-net  # its authors' code
    train: {epochs: 50, batch: 6, optimizer: {lr: 1e-3, weight_decay: 0}, schedule: constant}
  - name: dense-fcn  # its authors' code, with a batch of 16 for 1, their optional flips, and no early stop
    train: {epochs: 50, optimizer: {lr: 5e-4, weight_decay: 0}, schedule: {name: step, factor: 0.8, every: 5}}
  - name: mtse-net  # its authors' code; step 150,000 follows epoch 266 of CASIA v2
    train:
      epochs: 300
      batch: 8
      optimizer: {lr: 1e-3, weight_decay: 0}
      schedule: {name: step, factor: 0.1, every: 266}
      augment: []
train:  # section IV-B. It gives no fine-tuning configuration, so fine-tuning uses this one
  epochs: 100
  batch: 16
  optimizer: {name: adam, lr: 1e-3, weight_decay: 5e-4}
  schedule: {name: plateau, factor: 0.5, patience: 5}
  augment: [hflip, vflip]
stages:  # section IV-B1
  pretrain: {train_on: casia2, test_on: casia2}
  casia1: {from: pretrain, train_on: casia1, test_on: casia1}
  columbia: {from: pretrain, train_on: columbia, test_on: columbia}
  carvalho: {from: pretrain, train_on: carvalho, test_on: carvalho}
# The best threshold is from section IV-B. Pooling is inferred: the paper's IoU is F1 / (2 − F1).
score: {metrics: [f1, iou], average: pooled, threshold: best}
published:
  - title: TriPINet, Table III
    note: >
      C2R-Net, MCNL-Net and RTAG are quoted from their own papers, on splits of other sizes, and are not
      implemented here. The other baselines are quoted from the MTSE-Net paper. The table appears to mix two
      scores. TriPINet's IoU is F1 / (2 − F1), as pooled counts force; most baselines exceed that, as means of
      per-image scores do. This is our inference.
    columns: [CASIA v2, CASIA v1, Columbia, Carvalho, Average]
    metrics: [f1, iou]
    rows:
      J-LSTM: [0.167, 0.106, 0.431, 0.309, 0.275, 0.154, 0.278, 0.169, 0.288, 0.185]
      SG-CRF: [0.145, 0.091, 0.166, 0.098, 0.256, 0.172, 0.234, 0.136, 0.200, 0.124]
      MFCN: [0.376, 0.304, 0.423, 0.340, 0.622, 0.529, 0.321, 0.215, 0.436, 0.347]
      H-LSTM: [0.194, 0.134, 0.269, 0.186, 0.270, 0.175, 0.161, 0.093, 0.224, 0.147]
      ManTra-Net: [0.201, 0.126, 0.226, 0.139, 0.472, 0.328, 0.325, 0.202, 0.306, 0.199]
      RRU-Net: [0.533, 0.475, 0.481, 0.426, 0.731, 0.669, 0.247, 0.180, 0.498, 0.438]
      DenseFCN: [0.098, 0.069, 0.174, 0.125, 0.323, 0.231, 0.271, 0.164, 0.217, 0.147]
      MTSE-Net: [0.765, 0.714, 0.667, 0.592, 0.910, 0.867, 0.353, 0.251, 0.674, 0.606]
      C2R-Net: [0.676, null, null, null, 0.695, null, null, null, null, null]
      MCNL-Net: [0.866, null, null, null, 0.772, null, null, null, null, null]
      RTAG: [0.815, null, null, null, 0.823, null, null, null, null, null]
      TriPINet VGG-11: [0.862, 0.758, 0.809, 0.679, 0.948, 0.901, 0.551, 0.380, 0.793, 0.680]
      TriPINet VGG-16: [0.904, 0.824, 0.812, 0.683, 0.962, 0.927, 0.566, 0.395, 0.811, 0.707]
