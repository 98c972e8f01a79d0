"""Small layers, precision helpers, resizing and weight initialisers."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_TRUNCATED_STD = 0.8796  # Of a standard normal distribution truncated at ±2.


def at_least_float32(values: Tensor) -> Tensor:
    """Cast half-precision `values` to float32; leave float64 unchanged."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context manager that disables autocast on `device`."""
    if device.type == "meta":  # The meta device does not support autocast.
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def pad_to_multiple(images: Tensor, multiple: int) -> Tensor:
    """Zero-pad `images` at the bottom and right until height and width are divisible by `multiple`."""
    height, width = images.shape[-2:]
    return F.pad(images, (0, -width % multiple, 0, -height % multiple))


def two_class_logit(scores: Tensor) -> Tensor:
    """Reduce class scores, (N, 2, H, W), to the logit whose sigmoid is class 1's softmax, (N, 1, H, W)."""
    authentic, forged = at_least_float32(scores).chunk(2, dim=1)
    return forged - authentic


def conv_norm_relu(
    in_channels: int,
    out_channels: int,
    kernel: int = 3,
    *,
    stride: int = 1,
    dilation: int = 1,
    bias: bool = True,
    eps: float = 1e-5,
) -> nn.Sequential:
    """Create Conv2d, BatchNorm2d and ReLU layers, padded so that the output size is input size / `stride`."""
    padding = dilation * ((kernel - 1) // 2)
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, dilation, bias=bias)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels, eps), nn.ReLU(inplace=True))


class BilinearConvTranspose2d(nn.ConvTranspose2d):
    """A learnable upsampler whose kernels start as bilinear interpolation by an even `factor`.

    Input channel i is initially connected to output channel i only or, with `all_pairs`, to all of them.
    """

    def __init__(self, in_channels: int, out_channels: int, factor: int, *, all_pairs: bool = False) -> None:
        if factor < 2 or factor % 2:
            raise ValueError(f"factor must be even and positive, got {factor}")
        super().__init__(in_channels, out_channels, 2 * factor, factor, padding=factor // 2, bias=False)
        ramp = 1 - (torch.arange(2 * factor) + 0.5 - factor).abs() / factor
        connections = (torch.ones if all_pairs else torch.eye)(in_channels, out_channels)
        with torch.no_grad():
            self.weight.copy_(connections[:, :, None, None] * torch.outer(ramp, ramp))


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `maps`, (N, C, H, W), bilinearly to `size`, unless they already have that size."""
    return maps if maps.shape[2:] == tuple(size) else F.interpolate(maps, tuple(size), mode="bilinear")


def resize_aligned(maps: Tensor, size: int | Sequence[int]) -> Tensor:
    """Resize `maps`, (N, C, H, W), bilinearly to `size` with `align_corners=True`."""
    return F.interpolate(maps, size, mode="bilinear", align_corners=True)


def resize_antialiased(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `maps`, (N, C, H, W), bilinearly to `size` with antialiasing, in at least float32."""
    return F.interpolate(at_least_float32(maps), tuple(size), mode="bilinear", antialias=True)


def with_he_weights[Module: nn.Module](module: Module) -> Module:
    """Initialise the Conv2d and Linear layers of `module`: He-normal weights and zero biases."""
    return _init_layers(module, nn.init.kaiming_normal_)


def with_truncated_he_weights[Module: nn.Module](module: Module) -> Module:
    """Initialise like `with_he_weights`, but truncated at ±2 std, as TensorFlow's `he_normal` is."""

    def init_weight(weight: Tensor) -> Tensor:
        std = math.sqrt(2 / weight[0].numel()) / _TRUNCATED_STD
        return nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)

    return _init_layers(module, init_weight)


def with_glorot_weights[Module: nn.Module](module: Module) -> Module:
    """Initialise like `with_he_weights`, but Glorot-uniform, which is the Keras default."""
    return _init_layers(module, nn.init.xavier_uniform_)


def _init_layers[Module: nn.Module](module: Module, init_weight: Callable[[Tensor], Tensor]) -> Module:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            init_weight(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module
