extends: inpainting
title: MPIF-Net's ablations (Tables 7 and 8)
description: >
  MPN is the three paths alone. C adds CBAM, F adds frequency attention with that many components, and B adds
  boundary guidance; MPN-F16-B is the full model. The paper's inpainter is not identified. LaMa is a substitute
  for it, so these figures do not compare with the paper's. It gives the split's sizes but not its photos.
detectors:  # section 6.6
  - {name: mpif-net, label: MPN, options: {attention: none, boundary_guidance: false}}
  - {name: mpif-net, label: MPN-C, options: {attention: cbam, boundary_guidance: false}}
  - {name: mpif-net, label: MPN-F4, options: {frequencies: 4, boundary_guidance: false}}
  - {name: mpif-net, label: MPN-F16, options: {boundary_guidance: false}}
  - {name: mpif-net, label: MPN-F32, options: {frequencies: 32, boundary_guidance: false}}
  - {name: mpif-net, label: MPN-B, options: {attention: none}}
  - {name: mpif-net, label: MPN-F16-B}
stages:
  lama: {test_on: lama}
  mi-gan: null
  exemplar: null
  telea: null
  robustness: null
tables:
  - {title: "Table 7: attention", detectors: [MPN, MPN-C, MPN-F4, MPN-F16, MPN-F32]}
  - {title: "Table 8: boundary guidance", detectors: [MPN, MPN-B, MPN-F16, MPN-F16-B]}
published:
  - title: MPIF-Net, Table 7 (%)
    columns: ["Inpainter [6]"]
    metrics: [f1, iou]
    rows:
      MPN: [94.45, 89.92]
      MPN-C: [94.58, 90.20]
      MPN-F4: [94.95, 90.78]
      MPN-F16: [95.25, 91.23]
      MPN-F32: [94.97, 90.83]
  - title: MPIF-Net, Table 8 (%)
    columns: ["Inpainter [6]"]
    metrics: [f1, iou]
    rows:
      MPN: [94.45, 89.92]
      MPN-B: [94.97, 91.16]
      MPN-F16: [95.25, 91.23]
      MPN-F16-B: [95.73, 92.17]
