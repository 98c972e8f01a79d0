"""The speed baseline: a straightforward implementation of the papers with standard PyTorch settings."""

import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import f1_score
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.measurement import count_cores
from tests.reference.mpif_net import ReferenceMPIFNet
from tests.reference.tripinet import ReferenceTriPINet

NETWORKS = {"mpif-net": ReferenceMPIFNet, "tripinet": ReferenceTriPINet}
_FLIP_DIMS = {"hflip": 2, "vflip": 1}


class PairDataset(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, directory: Path, augment: list[str]) -> None:
        self.images, self.masks = (sorted((directory / name).iterdir()) for name in ("Tp", "Gt"))
        self.augment = augment

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pixels = np.array(Image.open(self.images[index]).convert("RGB"))
        image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
        mask = (torch.from_numpy(np.array(Image.open(self.masks[index])))[None] > 127).float()
        for name in self.augment:
            if random.random() < 0.5:
                image, mask = image.flip(_FLIP_DIMS[name]), mask.flip(_FLIP_DIMS[name])
        return image, mask


def time_epochs(
    name: str, directory: Path, batch: int, augment: list[str], epochs: int, device: str, *, bf16: bool
) -> list[float]:
    """Train for `epochs`, and return timestamps at the start and after each epoch's validation."""
    torch.backends.cudnn.benchmark = True
    network = NETWORKS[name]().to(device)
    optimizer = torch.optim.Adam(network.parameters())
    on_gpu, device_type = device != "cpu", torch.device(device).type
    workers = min(8, max(1, count_cores() // 2))
    train, val = (
        DataLoader(
            pairs, batch, shuffle=True, num_workers=workers, pin_memory=on_gpu, persistent_workers=True
        )
        for pairs in (PairDataset(directory / "train", augment), PairDataset(directory / "val", []))
    )

    def compute_loss(images: Tensor, masks: Tensor) -> Tensor:
        with torch.autocast(device_type, torch.bfloat16, enabled=bf16):
            loss: Tensor = network.loss(*(tensor.to(device, non_blocking=True) for tensor in (images, masks)))
        return loss

    timestamps = [time.perf_counter()]
    for _ in range(epochs):
        network.train()
        losses, scores = list[float](), list[float]()
        for images, masks in train:
            optimizer.zero_grad()
            loss = compute_loss(images, masks)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        network.eval()
        with torch.no_grad():
            for images, masks in val:
                losses.append(compute_loss(images, masks).item())
                predicted = (network(images.to(device)) > 0).flatten(1).cpu().numpy()
                scores += map(f1_score, masks.bool().flatten(1).numpy(), predicted)
        timestamps.append(time.perf_counter())
    return timestamps
