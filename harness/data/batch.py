"""A batch of tensors, and the further inputs that a detector can request."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.data.jpeg import JpegData, read_jpeg_data
from harness.detector import JPEG_INPUTS

Inputs = dict[str, Tensor]


class Batch(NamedTuple):
    """Float32 `images`, (N, 3, H, W) in [0, 1], `masks`, (N, 1, H, W), and keyword `inputs` of `loss`."""

    images: Tensor
    masks: Tensor
    inputs: Inputs

    def split(self, sizes: list[int]) -> Iterator["Batch"]:
        parts = (tensor.split(sizes) for tensor in (self.images, self.masks, *self.inputs.values()))
        for images, masks, *inputs in zip(*parts, strict=True):
            yield Batch(images, masks, dict(zip(self.inputs, inputs, strict=True)))


def needs_jpeg_data(input_names: Collection[str]) -> bool:
    return any(name in input_names for name in JPEG_INPUTS)


def stack_jpeg_inputs(rows: Sequence[JpegData], input_names: Collection[str], device: torch.device) -> Inputs:
    """Return those of the JPEG inputs that `input_names` lists."""
    arrays: tuple[list[NDArray[Any]], ...] = (
        [row.coefficients[None] for row in rows],
        [row.table for row in rows],
    )
    return {
        name: torch.from_numpy(np.stack(values).astype(np.float32)).to(device)
        for name, values in zip(JPEG_INPUTS, arrays, strict=True)
        if name in input_names
    }


def derive_inputs(images: Tensor, input_names: Collection[str]) -> Inputs:
    """Return the inputs in `input_names` for `images` that have neither padding nor a JPEG stream."""
    inputs = {"valid_masks": torch.ones_like(images[:, :1])} if "valid_masks" in input_names else {}
    if needs_jpeg_data(input_names):
        pixels = (images.detach() * 255).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()
        inputs |= stack_jpeg_inputs([read_jpeg_data(row, None) for row in pixels], input_names, images.device)
    return {name: tensor.to(images.dtype) for name, tensor in inputs.items()}
