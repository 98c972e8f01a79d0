extends: splicing
title: TriPINet's backbones (Table VI)
description: >
  Trained and tested on CASIA v2, from torchvision's ImageNet weights.
  The paper gives the split's sizes but not its images, so this is another random split of the same sizes.
detectors:  # the rows of Table VI
  - {name: tripinet, label: ResNet-18, options: {backbone: resnet18.tv_in1k}}
  - {name: tripinet, label: ResNet-34, options: {backbone: resnet34.tv_in1k}}
  - {name: tripinet, label: ResNet-50, options: {backbone: resnet50.tv_in1k}}
  - {name: tripinet, label: VGG-11, options: {backbone: vgg11.tv_in1k}}
  - {name: tripinet, label: VGG-16, options: {backbone: vgg16.tv_in1k}}
  - {name: tripinet, label: VGG-19, options: {backbone: vgg19.tv_in1k}}
stages:  # section IV-E: CASIA v2 alone
  casia1: null
  columbia: null
  carvalho: null
published:
  - title: TriPINet, Table VI
    columns: [CASIA v2]
    metrics: [f1, iou]
    rows:
      ResNet-18: [0.717, 0.559]
      ResNet-34: [0.737, 0.584]
      ResNet-50: [0.788, 0.650]
      VGG-11: [0.862, 0.758]
      VGG-16: [0.904, 0.824]
      VGG-19: [0.807, 0.677]
