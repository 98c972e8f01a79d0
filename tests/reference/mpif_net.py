"""A literal implementation of MPIF-Net's equations. It shares the detector's state_dict, but no code."""

import math

import torch
from torch import nn
from torch.nn import functional as F

VERTICAL = [0, 0, 6, 0, 0, 1, 1, 4, 5, 1, 3, 0, 0, 0, 3, 2, 4, 6, 3, 5, 5, 2, 6, 5, 5, 3, 3, 4, 2, 2, 6, 1]
HORIZONTAL = [0, 1, 0, 5, 2, 0, 2, 0, 0, 6, 0, 4, 6, 3, 5, 2, 6, 3, 3, 3, 5, 1, 1, 2, 4, 2, 1, 1, 3, 0, 5, 3]
DCT_SIZE = 56


def compute_dct_vector(frequency):
    scale = math.sqrt((2 if frequency else 1) / DCT_SIZE)
    return torch.tensor(
        [scale * math.cos(math.pi * frequency * (i + 0.5) / DCT_SIZE) for i in range(DCT_SIZE)]
    )


def create_conv_block(in_channels, out_channels, relu=True):
    layers = [nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False), nn.BatchNorm2d(out_channels)]
    return nn.Sequential(*layers, nn.ReLU()) if relu else nn.Sequential(*layers)


def cross_entropy(scores, labels):
    return F.cross_entropy(scores, labels[:, 0].long())


def compute_boundary_label(masks):
    """A pixel is on the boundary if its 3×3 neighbourhood holds both classes."""
    forged = F.avg_pool2d(F.pad(masks, (1, 1, 1, 1), mode="replicate"), 3, stride=1, divisor_override=1)
    return (forged > 0) & (forged < 9)


class FrequencyGate(nn.Module):
    def __init__(self, frequencies):
        super().__init__()
        pairs = zip(VERTICAL[:frequencies], HORIZONTAL[:frequencies], strict=True)
        bases = [
            torch.outer(compute_dct_vector(u * DCT_SIZE // 7), compute_dct_vector(v * DCT_SIZE // 7))
            for u, v in pairs
        ]
        by_channel = torch.stack(bases).repeat_interleave(32 // frequencies, dim=0)
        self.register_buffer("bases", by_channel, persistent=False)
        self.mlp = nn.Sequential(nn.Linear(32, 8, bias=False), nn.ReLU(), nn.Linear(8, 32, bias=False))

    def forward(self, x):
        descriptor = (F.adaptive_avg_pool2d(x, DCT_SIZE) * self.bases).sum(dim=(2, 3))  # eq. 6
        return torch.sigmoid(self.mlp(descriptor))[:, :, None, None] * x  # eq. 7


class ChannelGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 32))

    def forward(self, x):
        mean, maximum = F.adaptive_avg_pool2d(x, 1).flatten(1), F.adaptive_max_pool2d(x, 1).flatten(1)
        return torch.sigmoid(self.mlp(mean) + self.mlp(maximum))[:, :, None, None] * x


class SpatialGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3, bias=False)
        self.norm = nn.BatchNorm2d(1)

    def forward(self, x):
        maps = torch.cat([x.max(dim=1, keepdim=True).values, x.mean(dim=1, keepdim=True)], dim=1)
        return torch.sigmoid(self.norm(self.conv(maps))) * x  # eq. 8


class AARDM(nn.Module):
    def __init__(self, attention, frequencies):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(channels, 16, 3, padding=1) for channels in (32, 48, 64, 80))
        self.fuse = nn.Conv2d(96, 32, 1)
        self.attention = nn.Sequential()
        if attention != "none":
            self.attention.append(FrequencyGate(frequencies) if attention == "fcbam" else ChannelGate())
            self.attention.append(SpatialGate())

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(F.relu(layer(torch.cat(features, dim=1))))  # eq. 3
        return self.attention(self.fuse(torch.cat(features, dim=1))) + x  # eq. 4-5


class Path(nn.Module):
    def __init__(self, fused_channels, attention, frequencies, final_relu):
        super().__init__()
        self.stem = create_conv_block(3, 16)
        self.fuse = nn.Conv2d(fused_channels, 16, 3, padding=1)
        self.down = nn.Conv2d(16, 32, 3, stride=2, padding=1)
        self.dense = AARDM(attention, frequencies)
        self.decode = create_conv_block(32, 16)
        self.classify = create_conv_block(16, 2, final_relu)

    def forward(self, images, previous):
        fused = self.fuse(torch.cat([self.stem(images), *previous], dim=1))  # eq. 1-2
        deep = self.dense(self.down(fused))
        decoded = self.decode(F.interpolate(deep, images.shape[2:], mode="bilinear"))
        return deep, decoded, self.classify(decoded)


class BGM(nn.Module):
    def __init__(self):
        super().__init__()
        self.fuse = nn.Conv2d(96, 32, 3, padding=1)
        self.head = nn.Conv2d(32, 2, 1)

    def forward(self, deep, size):
        restored = [F.interpolate(features, size, mode="bilinear") for features in deep]  # eq. 9
        return self.head(self.fuse(torch.cat(restored, dim=1)))  # eq. 10


class ReferenceMPIFNet(nn.Module):
    def __init__(
        self,
        attention="fcbam",
        frequencies=16,
        boundary_guidance=True,
        final_relu=False,
        alpha=1.0,
        beta=1.0,
        gamma=1.0,
    ):
        super().__init__()
        self.alpha, self.beta, self.gamma = alpha, beta, gamma
        self.paths = nn.ModuleList(Path(fused, attention, frequencies, final_relu) for fused in (16, 32, 32))
        self.boundary = BGM() if boundary_guidance else None

    def compute_scores_and_features(self, images):
        images = (255 * images - 128) / 128
        deep1, decoded1, scores1 = self.paths[0](images, [])
        deep2, decoded2, scores2 = self.paths[1](images, [decoded1])
        deep3, _, scores3 = self.paths[2](images, [decoded2])
        return scores1 + scores2 + scores3, [deep1, deep2, deep3]

    def forward(self, images):
        """The log-odds of the softmax's inpainted class, (N, 1, H, W)."""
        log_probabilities = self.compute_scores_and_features(images)[0].log_softmax(dim=1)
        return log_probabilities[:, 1:] - log_probabilities[:, :1]

    def loss(self, images, masks):
        region, deep = self.compute_scores_and_features(images)
        l1 = cross_entropy(region, masks)  # eq. 11
        if self.boundary is None:
            return self.alpha * l1
        boundary = self.boundary(deep, images.shape[2:])
        l2 = cross_entropy(boundary, compute_boundary_label(masks))  # eq. 12
        l3 = cross_entropy(region + boundary, masks)  # eq. 13
        return self.alpha * l1 + self.beta * l2 + self.gamma * l3  # eq. 14
