extends: splicing
title: Splicing localization, with no shared source photos
description: >
  The TriPINet paper's datasets, split sizes and recipes, with our own splits and scoring. Images that are
  found to share a source photo stay on one side of each split, and are kept out of pre-training where a
  later stage holds one of them out. No threshold is chosen on test images. These figures do not compare
  with the paper's.
data:
  casia2: {split: {by: group}}
  casia1: {split: {by: group}}
  columbia: {split: {by: group}}
  carvalho: {split: {by: group}}
score: {average: image, threshold: validation}
