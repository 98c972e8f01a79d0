"""Time IMDLBenCo for benchmarks.imdlbenco. It runs in a separate environment, without the harness."""

import json
import sys
import timeit
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import Any

import albumentations
import numpy as np
import torch
from IMDLBenCo.datasets import ManiDataset
from IMDLBenCo.evaluation import PixelAUC, PixelF1, PixelIOU
from torch.utils.data import DataLoader


def time_function(function: Callable[[], object], repeats: int) -> float:
    return median(timeit.repeat(function, "gc.enable()", repeat=repeats + 1, number=1)[1:])


def time_scoring(file: str, batch_size: int, repeats: int) -> dict[str, float]:
    stored = np.load(file)
    maps = torch.from_numpy(stored["maps"]).float()[:, None].split(batch_size)
    masks = torch.from_numpy(stored["masks"]).float()[:, None].split(batch_size)
    metrics = {"f1": PixelF1(), "iou": PixelIOU(), "auc": PixelAUC()}
    means: dict[str, float] = {}

    def compute_scores() -> None:
        for name, metric in metrics.items():
            scores = [metric.batch_update(predict=a, mask=b) for a, b in zip(maps, masks, strict=True)]
            means[name] = torch.cat(scores).mean().item()

    return {"seconds": time_function(compute_scores, repeats)} | means


def time_loading(root: str, size: int, batch: int, augment: list[str], workers: int, repeats: int) -> Any:
    augmentations = {
        "hflip": albumentations.HorizontalFlip(p=0.5),
        "vflip": albumentations.VerticalFlip(p=0.5),
        "jpeg 70-100": albumentations.ImageCompression(quality_lower=70, quality_upper=100, p=0.5),
        "blur 3-7": albumentations.GaussianBlur(blur_limit=(3, 7), p=0.5),
    }
    transforms = albumentations.Compose([augmentations[name] for name in augment])
    dataset = ManiDataset(root, is_resizing=True, output_size=(size, size), common_transforms=transforms)
    loader = DataLoader(dataset, batch, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    return {"seconds": time_function(lambda: deque(loader, maxlen=0), repeats)}


if __name__ == "__main__":
    tasks: dict[str, Callable[..., Any]] = {"scoring": time_scoring, "batches": time_loading}
    print(json.dumps(tasks[sys.argv[1]](**json.loads(sys.argv[2]))))
