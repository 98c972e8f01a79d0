title: Inpainting localization (MPIF-Net, Tables 1 to 6)
description: >
  One model is trained for each inpainter, on photos of Places2 with holes of three shapes and three sizes.
  The paper's four deep inpainters are not identified. LaMa, MI-GAN, an exemplar-based method and Telea's
  are substitutes for them, so these figures do not compare with the paper's. It gives the split's sizes but
  not its photos; here a photo has the same hole, and the same place in the split, under every inpainter.
size: 256  # section 6.1
data:  # section 6.1
  lama:
    title: LaMa
    generate: &holes
      photos: places2
      count: 19350
      kinds: inpainting
      shapes: [circle, rectangle, irregular]
      areas: [1, 5, 10]
      inpainter: lama
    split: &split {train: 18000, val: 450, test: 900, by: image}
  mi-gan: {title: MI-GAN, generate: {<<: *holes, inpainter: mi-gan}, split: *split}
  exemplar: {title: Exemplar, generate: {<<: *holes, inpainter: exemplar}, split: *split}
  telea: {title: Telea, generate: {<<: *holes, inpainter: telea}, split: *split}
detectors:  # section 6.2
  - mpif-net
  - {name: fcn, options: {batch_norm: true}}  # Ref. [17]; we add batch norm, for this high learning rate
  - hp-fcn  # Ref. [22]
  - name: iid-net  # Ref. [26]; its authors' code, with 100 epochs for 1,000. For its validation AUC,
    # F1 picks the epoch and the loss drives the schedule, whose patience is PyTorch's 10
    train:
      select: f1
      optimizer: {lr: 1e-4}
      schedule: {name: plateau, factor: 0.5, patience: 11}
      augment: [hflip, vflip]
  # Probably Ref. [36]
  - name: mvss-net  # a third party's configuration (the authors' is incomplete), with flips, no early stop
    train:
      epochs: 200
      batch: 12
      optimizer: {lr: 1e-4}
      schedule: {name: plateau, factor: 0.1, patience: 5}
      augment: [hflip, vflip]
  # Ref. [24], which the paper cites and does not measure
  - name: pscc-net  # its authors' code, whose epochs have 100,000 images
    options: {image_head: false}  # it would see no authentic image
    train:
      epochs: 25
      batch: 10
      optimizer: {lr: 2e-4}
      schedule: {name: step, factor: 0.5, every: 5}
      augment: [hflip, vflip, transpose]
train:  # section 6.2
  epochs: 100
  batch: 24
  optimizer: {name: adam, lr: 3e-3, betas: [0.9, 0.999]}
  schedule: {name: step, factor: 0.5, every: 10}
stages:
  lama: {train_on: lama, test_on: &all [lama, mi-gan, exemplar, telea]}
  mi-gan: {train_on: mi-gan, test_on: *all}
  exemplar: {train_on: exemplar, test_on: *all}
  telea: {train_on: telea, test_on: *all}
  robustness:  # section 6.4
    from: lama
    test_on: lama
    attacks: [jpeg 95, jpeg 75, jpeg 75 + noise 50, jpeg 75 + noise 40, jpeg 75 + noise 30]
# Inferred: the paper reports average scores, and names no threshold.
score: {metrics: [f1, iou], average: image, threshold: fixed}
tables:
  - &by-hole
    title: "Table 1: by hole shape and size (LaMa substitutes for inpainter [6])"
    stages: lama
    datasets: lama
    by: [shape, area]
    where: {shape: [circle, rectangle, irregular]}
  - {<<: *by-hole, title: "Table 2: the same, as rates", metrics: [tpr, fpr]}
  - title: "Table 3: after post-processing"
    stages: robustness
    attacks: true
    where: {area: [5%, 10%]}  # section 6.4
  - title: "Table 4: MI-GAN, a substitute for inpainter [5]"
    stages: mi-gan
    datasets: mi-gan
    metrics: [f1, iou, tpr, fpr]
  - title: "Table 5: Exemplar, a substitute for inpainter [7]"
    stages: exemplar
    datasets: exemplar
    metrics: [f1, iou, tpr, fpr]
  - title: "Table 6: Telea, a substitute for inpainter [8]"
    stages: telea
    datasets: telea
    metrics: [f1, iou, tpr, fpr]
  - title: Trained on one inpainter, tested on each
    stages: [lama, mi-gan, exemplar, telea]
    metrics: f1
    matrix: true
published:
  - title: MPIF-Net, Table 1 (%)
    note: >
      The paper names its baselines by reference number. We read [17] as FCN, [22] as HP-FCN, [26] as IID-Net
      and, less surely, [36] as MVSS-Net.
    columns: &holes-printed
      [circle 1%, circle 5%, circle 10%, rectangle 1%, rectangle 5%, rectangle 10%,
       irregular 1%, irregular 5%, irregular 10%, Mean]
    metrics: [f1, iou]
    rows:
      FCN: [43.14, 34.71, 82.62, 73.39, 90.33, 83.45, 44.93, 35.26, 78.94, 68.78, 88.52, 80.60,
            50.41, 40.00, 78.43, 66.93, 86.37, 77.63, 71.52, 62.30]
      MVSS-Net: [76.71, 66.76, 94.24, 90.58, 97.59, 95.37, 73.47, 62.91, 93.58, 88.68, 94.72, 90.79,
                 72.79, 61.83, 87.45, 78.84, 89.46, 81.71, 87.02, 80.27]
      HP-FCN: [55.30, 46.16, 91.15, 84.26, 94.46, 89.64, 56.08, 46.32, 90.02, 82.74, 92.78, 87.05,
               61.09, 50.18, 86.09, 76.85, 90.37, 83.20, 79.71, 71.83]
      IID-Net: [78.48, 68.84, 95.50, 91.54, 97.12, 94.66, 75.39, 64.55, 94.18, 89.19, 96.42, 93.16,
                76.42, 64.55, 87.59, 78.72, 91.35, 84.79, 88.05, 81.11]
      MPIF-Net: [93.39, 88.08, 97.10, 94.78, 98.49, 97.03, 93.96, 88.95, 98.13, 96.36, 98.34, 96.83,
                 90.12, 82.71, 95.30, 91.07, 96.68, 93.59, 95.73, 92.17]
  - title: MPIF-Net, Table 2 (%)
    columns: *holes-printed
    metrics: [tpr, fpr]
    rows:
      FCN: [39.85, 0.10, 80.71, 0.48, 89.45, 0.81, 44.56, 0.21, 76.85, 0.60, 87.06, 0.89,
            47.97, 0.16, 75.70, 0.66, 86.29, 1.21, 69.82, 0.57]
      MVSS-Net: [77.58, 0.16, 93.99, 0.20, 97.08, 0.20, 71.86, 0.17, 93.63, 0.31, 94.64, 0.32,
                 71.41, 0.16, 87.93, 0.65, 89.73, 0.78, 86.74, 0.35]
      HP-FCN: [50.51, 0.07, 93.66, 0.62, 97.56, 1.02, 52.53, 0.14, 92.40, 0.63, 94.78, 0.99,
               57.08, 0.12, 87.89, 0.75, 93.39, 1.37, 79.98, 0.63]
      IID-Net: [77.12, 0.19, 94.56, 0.18, 96.14, 0.18, 70.80, 0.12, 92.51, 0.21, 95.62, 0.30,
                71.53, 0.12, 84.92, 0.41, 89.40, 0.60, 85.85, 0.26]
      MPIF-Net: [93.25, 0.05, 97.74, 0.12, 98.43, 0.16, 93.70, 0.06, 98.05, 0.09, 98.10, 0.15,
                 88.61, 0.07, 95.20, 0.24, 96.65, 0.36, 95.53, 0.16]
  - title: MPIF-Net, Table 3 (%)
    columns: [no attack, JPEG 95, JPEG 75, 50 dB, 40 dB, 30 dB]
    metrics: [f1, iou]
    rows:
      FCN: [84.20, 75.13, 63.94, 52.78, 58.71, 45.89, 58.86, 46.09, 59.05, 46.22, 58.34, 44.54]
      MVSS-Net: [92.84, 87.66, 86.09, 77.02, 65.47, 54.85, 65.69, 55.15, 65.78, 55.21, 63.70, 53.11]
      HP-FCN: [90.81, 83.92, 85.84, 76.29, 65.49, 53.32, 64.68, 52.77, 65.05, 53.06, 64.60, 51.81]
      IID-Net: [93.69, 88.68, 81.13, 71.23, 66.55, 55.98, 67.07, 56.38, 66.95, 56.30, 64.13, 53.51]
      MPIF-Net: [97.34, 94.94, 89.81, 81.72, 74.32, 62.13, 74.27, 62.15, 74.29, 62.24, 69.74, 57.36]
  - title: MPIF-Net, Table 4 (%)
    columns: ["Inpainter [5]"]
    metrics: [tpr, fpr, f1, iou]
    rows:
      FCN: [88.95, 0.23, 90.93, 84.53]
      MVSS-Net: [94.88, 0.17, 94.83, 90.73]
      HP-FCN: [94.93, 0.08, 95.52, 92.42]
      IID-Net: [95.18, 0.11, 95.99, 92.53]
      MPIF-Net: [97.58, 0.04, 98.22, 96.59]
  - title: MPIF-Net, Table 5 (%)
    columns: ["Inpainter [7]"]
    metrics: [tpr, fpr, f1, iou]
    rows:
      FCN: [86.53, 0.69, 83.78, 74.64]
      MVSS-Net: [82.69, 0.34, 84.13, 76.45]
      HP-FCN: [71.52, 0.29, 75.12, 66.61]
      IID-Net: [86.70, 0.27, 88.70, 81.46]
      MPIF-Net: [90.08, 0.34, 89.89, 82.80]
  - title: MPIF-Net, Table 6 (%)
    columns: ["Inpainter [8]"]
    metrics: [tpr, fpr, f1, iou]
    rows:
      FCN: [81.53, 0.36, 83.12, 75.40]
      MVSS-Net: [89.98, 0.23, 90.26, 85.39]
      HP-FCN: [96.23, 0.13, 94.70, 90.77]
      IID-Net: [90.32, 0.20, 91.60, 86.28]
      MPIF-Net: [98.18, 0.03, 98.57, 97.28]
