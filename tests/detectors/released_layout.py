"""Build checkpoints in the authors' key layout, and evaluate their tensors without the detector's modules."""

import math

import torch
from torch.nn import functional as F

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406], dtype=torch.float64)[:, None, None]
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225], dtype=torch.float64)[:, None, None]


class Checkpoint(dict):
    """A state dict of random float64 tensors. The `apply_` methods compute a layer from its key prefix."""

    def add_tensor(self, key, *shape, std=1.0, mean=0.0):
        self[key] = mean + std * torch.randn(shape, dtype=torch.float64)

    def add_layer(self, prefix, *shape, bias=True, transposed=False):
        self.add_tensor(f"{prefix}.weight", *shape, std=math.prod(shape[1:]) ** -0.5)
        if bias:
            self.add_tensor(f"{prefix}.bias", shape[1 if transposed else 0], std=0.3)

    def add_norm(self, prefix, width, *, running_statistics=False):
        self.add_tensor(f"{prefix}.weight", width, std=0.3, mean=1)
        self.add_tensor(f"{prefix}.bias", width, std=0.3)
        if running_statistics:
            self.add_tensor(f"{prefix}.running_mean", width, std=0.3)
            self.add_tensor(f"{prefix}.running_var", width, std=0.1, mean=1)
            self[f"{prefix}.num_batches_tracked"] = torch.tensor(7)

    def count_parameters(self, buffers=("running_mean", "running_var", "tracked", "bias_mask", "periods")):
        return sum(tensor.numel() for key, tensor in self.items() if not key.endswith(buffers))

    def get_affine(self, prefix):
        return self[f"{prefix}.weight"], self.get(f"{prefix}.bias")

    def apply_linear(self, prefix, tokens):
        return F.linear(tokens, *self.get_affine(prefix))

    def apply_conv(self, prefix, maps, stride=1, padding=0):
        weight, bias = self.get_affine(prefix)
        return F.conv2d(maps, weight, bias, stride, padding, groups=maps.shape[1] // weight.shape[1])

    def apply_transposed_conv(self, prefix, maps, padding=0):
        return F.conv_transpose2d(maps, *self.get_affine(prefix), stride=2, padding=padding)

    def apply_layer_norm(self, prefix, values, eps=1e-6, dim=-1):
        values = values.movedim(dim, -1)
        return F.layer_norm(values, values.shape[-1:], *self.get_affine(prefix), eps).movedim(-1, dim)

    def apply_batch_norm(self, prefix, maps):
        statistics = self[f"{prefix}.running_mean"], self[f"{prefix}.running_var"]
        return F.batch_norm(maps, *statistics, *self.get_affine(prefix), eps=1e-5)

    def apply_mlp(self, prefix, tokens):
        return self.apply_linear(f"{prefix}.fc2", F.gelu(self.apply_linear(f"{prefix}.fc1", tokens)))

    def apply_mlp_with_depthwise_conv(self, prefix, tokens):
        """`tokens` is (N, H, W, C)."""
        maps = self.apply_linear(f"{prefix}.fc1", tokens).movedim(-1, 1)
        maps = self.apply_conv(f"{prefix}.dwconv.dwconv", maps, padding=1)
        return self.apply_linear(f"{prefix}.fc2", F.gelu(maps).movedim(1, -1))


def normalise_images(images):
    return (images - IMAGENET_MEAN) / IMAGENET_STD


def split_heads(tokens, head_count):
    """Reshape (N, L, C) to (N, heads, L, C / heads)."""
    return tokens.unflatten(-1, (head_count, -1)).transpose(1, 2)


def compute_attention(query, key, value, bias=0):
    """Return softmax(QKᵀ / √d + bias) V, with the heads concatenated: (N, L, C)."""
    weights = (query @ key.mT / math.sqrt(query.shape[-1]) + bias).softmax(dim=-1)
    return (weights @ value).transpose(1, 2).flatten(2)


def load_checkpoint(detector, checkpoint):
    detector.double().eval().load_state_dict(detector.convert_state_dict(dict(checkpoint)))
    return detector.requires_grad_(False)


def assert_shapes_match(detector, checkpoint):
    converted = detector.convert_state_dict(dict(checkpoint))
    expected = {key: tensor.shape for key, tensor in detector.state_dict().items()}
    assert {key: tensor.shape for key, tensor in converted.items()} == expected


def assert_logits_match(actual, expected):
    """The tolerance is tight enough to fail on a LayerNorm epsilon of 1e-5 in place of 1e-6."""
    assert expected.std() > 0.01
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
