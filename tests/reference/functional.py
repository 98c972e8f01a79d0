"""Functional layers that create their own random tensors, under the keys of an authors' checkpoint."""

import math

import torch
from torch.nn import functional as F


def resize_bilinear(maps, target):
    return F.interpolate(maps, target.shape[2:], mode="bilinear", align_corners=False)


class RandomCheckpoint:
    """Each method applies one evaluation-mode layer, and adds the layer's tensors to `tensors`."""

    def __init__(self):
        self.tensors = {}

    def create_tensor(self, key, shape, low=-0.5, high=0.5):
        assert key not in self.tensors
        self.tensors[key] = torch.empty(shape, dtype=torch.float64).uniform_(low, high)
        return self.tensors[key]

    def create_weights(self, name, shape, bias):
        bound = math.sqrt(4 / math.prod(shape[1:]))
        weight = self.create_tensor(f"{name}.weight", shape, -bound, bound)
        return weight, self.create_tensor(f"{name}.bias", shape[:1]) if bias else None

    def create_affine(self, name, width):
        return self.create_tensor(f"{name}.weight", width, 0.5, 1.5), self.create_tensor(
            f"{name}.bias", width
        )

    def apply_linear(self, name, inputs, width, bias=True):
        return F.linear(inputs, *self.create_weights(name, (width, inputs.shape[-1]), bias))

    def apply_conv(
        self, name, inputs, width, kernel, stride=1, padding=None, bias=True, dilation=1, groups=1
    ):
        weights = self.create_weights(name, (width, inputs.shape[1] // groups, kernel, kernel), bias)
        return F.conv2d(
            inputs, *weights, stride, kernel // 2 if padding is None else padding, dilation, groups
        )

    def apply_layer_norm(self, name, inputs, eps=1e-5):
        return F.layer_norm(inputs, inputs.shape[-1:], *self.create_affine(name, inputs.shape[-1]), eps)

    def apply_batch_norm(self, name, inputs, eps=1e-5):
        width = inputs.shape[1]
        mean = self.create_tensor(f"{name}.running_mean", width)
        variance = self.create_tensor(f"{name}.running_var", width, 0.5, 1.5)
        self.tensors[f"{name}.num_batches_tracked"] = torch.tensor(1)
        return F.batch_norm(inputs, mean, variance, *self.create_affine(name, width), eps=eps)
