extends: splicing
title: Robustness to JPEG compression and blur (TriPINet, Figure 11)
description: >
  Trained on CASIA v2, and tested on all of CASIA v1 with no fine-tuning. The two share most of their source
  photos. The paper gives these results only as curves, so no published figure stands beside them.
data:
  casia1: {title: null, where: null, split: null}  # section IV-F: splices and copy-moves alike
detectors:  # section IV-F
  - tripinet
  - name: h-lstm  # its authors' code, which gives no number of epochs
    train: {optimizer: {lr: 3e-5, weight_decay: 0}, schedule: constant}
  - name: mantra-net  # as reported by others, with a batch of 8 for 64
    train: {batch: 8, optimizer: {lr: 1e-4, weight_decay: 0}, schedule: {patience: 20}}
stages:
  pretrain: {test_on: []}
  casia1: null
  columbia: null
  carvalho: null
  jpeg:  # section IV-F1
    from: pretrain
    test_on: casia1
    attacks: [jpeg 100, jpeg 90, jpeg 80, jpeg 70, jpeg 60, jpeg 50]
  blur:  # section IV-F2
    from: pretrain
    test_on: casia1
    attacks: [blur 5, blur 11, blur 17, blur 23, blur 29]
score: {metrics: f1}
tables:
  - {title: "Figure 11a: JPEG compression", stages: jpeg, attacks: true}
  - {title: "Figure 11b: Gaussian blur", stages: blur, attacks: true}
