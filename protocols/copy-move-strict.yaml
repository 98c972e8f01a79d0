extends: copy-move
title: Copy-move localization, with no shared source photos
description: >
  The TriPINet paper's datasets, split sizes and recipes, with our own splits and scoring. Images that are
  found to share a source photo stay on one side of each split, and are kept out of pre-training where a
  later stage holds one of them out. No threshold is chosen on test images. These figures do not compare
  with the paper's.
  Generated copy-moves stand in for the paper's Synthetic Dataset, which cannot be obtained.
data:
  synthetic: {split: {by: group}}
  casia-cmfd: {split: {by: group}}
  comofod: {split: {by: group}}
  coverage: {split: {by: group}}
score: {average: image, threshold: validation}
