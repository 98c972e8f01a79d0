extends: splicing
title: Backbones on a CPU budget
description: >
  timm-seg on six pretrained backbones, each trained with three seeds for 20 epochs on Columbia at 128×128. Our
  copy of Columbia is reduced to 256×256. The split has the TriPINet paper's sizes, and keeps forgeries of one
  photo on one side.
size: 128
seeds: [0, 1, 2]
data:
  casia2: null
  casia1: null
  carvalho: null
  columbia: {split: {by: group}}
detectors:
  - {name: timm-seg, label: ConvNeXt-Atto, options: {backbone: convnext_atto.d2_in1k}}
  - {name: timm-seg, label: ResNet-18, options: {backbone: resnet18.a1_in1k}}
  - {name: timm-seg, label: ResNet-34, options: {backbone: resnet34.a1_in1k}}
  - {name: timm-seg, label: ResNet-50, options: {backbone: resnet50.tv_in1k}}
  - {name: timm-seg, label: VGG-16, options: {backbone: vgg16.tv_in1k}, train: &slow {optimizer: {lr: 5e-5}}}
  - {name: timm-seg, label: DINOv2-S, options: {backbone: vit_small_patch14_dinov2.lvd142m}, train: *slow}
train:
  epochs: 20
  batch: 8
  optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.05}
  schedule: cosine
  augment: [hflip, vflip, transpose]
  select: last
stages:
  pretrain: null
  casia1: null
  carvalho: null
  columbia: {from: null}
score: {average: image, threshold: validation}
