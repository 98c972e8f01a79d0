"""Subsets of random images of any shape, and loaders for them."""

from pathlib import Path

import numpy as np
import torch

from harness.config.training import TrainingConfig
from harness.data.cache import CacheStore
from harness.data.loader import create_batch_loader
from harness.data.sample import Sample
from harness.data.subset import Subset
from tests.support import save_image

SHAPES = [(40, 56), (12, 20), (57, 33), (24, 24), (20, 70), (31, 9)]


def create_subset(shapes=SHAPES, size=24, suffix="png", **options):
    """In each image a rectangle is forged, and only there is the red channel above 127."""
    rng, samples = np.random.default_rng(0), []
    for index, (height, width) in enumerate(shapes):
        mask = np.zeros((height, width), bool)
        mask[height // 5 : height // 2, width // 3 : width - 2] = True
        pixels = rng.integers(1, 256, (height, width, 3), np.uint8)
        pixels[..., 0] = np.where(mask, 255, 0)
        image_path = save_image(f"images/{index}.{suffix}", pixels, **options)
        samples.append(Sample(str(index), image_path, save_image(f"masks/{index}.png", mask)))
    return load_subset(samples, size)


def load_subset(samples, size=24):
    cached_samples, issues = CacheStore(Path("runs/cache"), size).load_samples("test", samples)
    assert not issues
    return Subset(tuple(cached_samples))


def load_epoch(subset, *, size=24, input_names=("valid_masks",), workers=2, position=(0, 1, 0), **settings):
    """Return the concatenated tensors of an epoch by name. `position` is (seed, epoch, step), or None."""
    config = TrainingConfig.model_validate(settings)
    loader = create_batch_loader(
        torch.device("cpu"), subset, 4, config=config, size=size, input_names=input_names, workers=workers
    )
    iterator = loader.iterate_shuffled(*position[:2], config.augment, position[2]) if position else None
    batches = [
        {"images": images.mul(255).round().byte().permute(0, 2, 3, 1), "masks": masks, **inputs}
        for images, masks, inputs in iterator or loader.iterate_in_order()
    ]
    return {name: torch.cat([batch[name] for batch in batches]).squeeze(1).numpy() for name in batches[0]}


def find_window(window, image):
    """Return the (top, left) offsets at which `image` holds `window`."""
    if any(np.greater(window.shape, image.shape)):
        return []
    views = np.lib.stride_tricks.sliding_window_view(image, window.shape)
    return [tuple(offset[:2]) for offset in np.argwhere((views == window).all(axis=(3, 4, 5)))]
