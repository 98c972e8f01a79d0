title: Released weights and training-free methods
description: >
  Nothing is trained. Each method sees whole images at their own resolution, and is scored on the full-size
  test sets. None has a threshold calibrated for this data, so the table is ranked by AUC.
data:
  casia1:
  columbia:
  coverage: {copy_source: false}
  cocoglide:
detectors:
  - {name: pscc-net, checkpoint: released}
  - {name: mantra-net, label: ManTra-Net (third-party port), checkpoint: released}
  - ela
  - dq
  - zero
  - splicebuster
inference: {mode: native}
stages:
  main: {test_on: [casia1, columbia, coverage, cocoglide]}
score: {metrics: [auc, f1]}
published:
  - title: Pixel AUC, as quoted by Li and others (CVPR 2023)
    columns: [COVERAGE, Columbia]
    metrics: [auc]
    rows:
      PSCC-Net: [0.847, 0.982]
      ManTra-Net: [0.819, 0.824]
