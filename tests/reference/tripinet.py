"""A literal implementation of TriPINet's equations. Loads the detector's state_dict."""

import math
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional as F

from harness import Detector
from harness.nn.backbone import Backbone

SRM = [
    (12, "-1 2 -2 2 -1 / 2 -6 8 -6 2 / -2 8 -12 8 -2 / 2 -6 8 -6 2 / -1 2 -2 2 -1"),
    (4, "0 0 0 0 0 / 0 -1 2 -1 0 / 0 2 -4 2 0 / 0 -1 2 -1 0 / 0 0 0 0 0"),
    (2, "0 0 0 0 0 / 0 0 0 0 0 / 0 1 -2 1 0 / 0 0 0 0 0 / 0 0 0 0 0"),
]


def upsample_maps(maps, size):
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


def global_average_pool(maps):
    return maps.mean((2, 3), keepdim=True)


def global_max_pool(maps):
    return maps.amax((2, 3), keepdim=True)


class Conv1x1(nn.Linear):
    """A 1×1 convolution whose weight is stored as a matrix."""

    def forward(self, maps):
        return F.conv2d(maps, self.weight[..., None, None], self.bias)


class BlockDCT(nn.Module):
    """Fig. 2 and 3, up to the normalisation."""

    def __init__(self):
        super().__init__()
        basis = [
            [math.sqrt((2 if f else 1) / 4) * math.cos(math.pi * f * (i + 0.5) / 4) for i in range(4)]
            for f in range(4)
        ]
        self.register_buffer("basis", torch.tensor(basis), persistent=False)

    def forward(self, pixels):
        n, _, height, width = pixels.shape
        red, green, blue = pixels.unbind(1)
        luma = 0.299 * red + 0.587 * green + 0.114 * blue
        ycbcr = torch.stack([luma, (blue - luma) / 1.772, (red - luma) / 1.402], 1)
        blocks = upsample_maps(ycbcr, (4 * height, 4 * width)).unfold(2, 4, 4).unfold(3, 4, 4)
        coefficients = self.basis @ blocks @ self.basis.T
        return coefficients.permute(0, 1, 4, 5, 2, 3).reshape(n, 48, height, width)


class NormalisedDCT(nn.Module):
    def __init__(self):
        super().__init__()
        self.transform = BlockDCT()
        impulse_responses = self.transform(torch.eye(27).view(27, 3, 3, 3))[..., 1:2, 1:2]
        self.register_buffer("unit", 4 * impulse_responses.norm(dim=0), persistent=False)
        self.norm = nn.BatchNorm2d(48, affine=False)

    def forward(self, images):
        with torch.autocast(images.device.type, enabled=False):
            return self.norm(self.transform(images * 255 - 128) / self.unit)


class NoiseResidual(nn.Module):
    """Fig. 4 and eq. 1."""

    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.full((3, 3, 24), 1 / 24))
        srm = [[int(tap) / divisor for tap in rows.replace("/", "").split()] for divisor, rows in SRM]
        self.register_buffer("srm", torch.tensor(srm).view(3, 1, 5, 5).repeat(1, 3, 1, 1), persistent=False)

    def forward(self, images):
        with torch.autocast(images.device.type, enabled=False):
            ring = self.taps - self.taps.mean(-1, keepdim=True) + 1 / 24
            bayar = torch.cat([F.pad(ring[..., :12], (0, 1), value=-1), ring[..., 12:]], -1).view(3, 3, 5, 5)
            return F.conv2d(images, bayar, padding=2) + F.conv2d(images, self.srm, padding=2)


class SqueezeExcite(nn.Module):
    """Eq. 13 and 14."""

    def __init__(self, width, pool=global_average_pool, shortcut=True):
        super().__init__()
        self.pool, self.shortcut = pool, shortcut
        self.reduce = Conv1x1(width, max(width // 16, 8))
        self.expand = Conv1x1(max(width // 16, 8), width)

    def forward(self, maps):
        gated = torch.sigmoid(self.expand(F.relu(self.reduce(self.pool(maps))))) * maps
        return gated + maps if self.shortcut else gated


class SpatialScore(nn.Module):
    """Eq. 3 or 4."""

    def __init__(self, width):
        super().__init__()
        self.reduce = Conv1x1(2 * width, width)
        self.score = Conv1x1(width, 1)

    def forward(self, stacked):
        return self.score(self.reduce(stacked))


class DualAttention(nn.Module):
    """Eq. 2 to 11."""

    def __init__(self, width):
        super().__init__()
        self.intermediate = nn.Conv2d(2 * width, width, 1)
        self.spatial_freq = SpatialScore(width)
        self.spatial_noise = SpatialScore(width)
        self.channel_freq = Conv1x1(2 * width, width)
        self.channel_noise = Conv1x1(2 * width, width)

    def forward(self, freq, noise):
        stacked = torch.cat([freq, noise], 1)
        intermediate = self.intermediate(stacked)
        sa_freq, sa_noise = torch.stack([self.spatial_freq(stacked), self.spatial_noise(stacked)]).softmax(0)
        spatial = sa_freq * freq + sa_noise * noise + intermediate
        scores = [
            global_average_pool(self.channel_freq(stacked)),
            global_average_pool(self.channel_noise(stacked)),
        ]
        ca_freq, ca_noise = torch.stack(scores).softmax(0)
        channel = ca_freq * freq + ca_noise * noise + intermediate
        return spatial + channel


class SimpleFusion(nn.Module):
    """Eq. 12, or Table VII's "Add" or "Cat"."""

    def __init__(self, method, width):
        super().__init__()
        self.method = method
        if method == "cat":
            self.reduce = nn.Conv2d(2 * width, width, 1)

    def forward(self, first, second):
        if self.method == "ga":
            return first * second + first
        if self.method == "add":
            return first + second
        return self.reduce(torch.cat([first, second], 1))


def create_conv_bn(in_width, out_width):
    return nn.Sequential(nn.Conv2d(in_width, out_width, 1, bias=False), nn.BatchNorm2d(out_width))


class DecoderStage(nn.Module):
    """Eq. 17."""

    def __init__(self, width, out_width, pool, shortcut):
        super().__init__()
        self.attention = SqueezeExcite(width, pool, shortcut)
        self.block = create_conv_bn(width, out_width)

    def forward(self, maps, size):
        return upsample_maps(F.relu(self.block(self.attention(maps))), size)


class HybridLoss(nn.Module):
    """Eq. 18 to 21 for one output, with BASNet's reductions."""

    def __init__(self, ssim=True, iou=True):
        super().__init__()
        self.ssim, self.iou = ssim, iou
        offsets = torch.arange(-5.0, 6.0)
        window = torch.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * 1.5**2))
        self.register_buffer("window", (window / window.sum())[None, None], persistent=False)

    def blur_maps(self, maps):
        return F.conv2d(maps, self.window, padding=5)

    def forward(self, logits, g):
        with torch.autocast(logits.device.type, enabled=False):
            logits = logits.to(g.dtype)
            p = logits.sigmoid()
            loss = -(g * F.logsigmoid(logits) + (1 - g) * F.logsigmoid(-logits)).mean()
            if self.ssim:
                mu_p, mu_g = self.blur_maps(p), self.blur_maps(g)
                var_p, var_g = self.blur_maps(p * p) - mu_p**2, self.blur_maps(g * g) - mu_g**2
                covariance = self.blur_maps(p * g) - mu_p * mu_g
                numerator = (2 * mu_p * mu_g + 1e-4) * (2 * covariance + 9e-4)
                denominator = (mu_p**2 + mu_g**2 + 1e-4) * (var_p + var_g + 9e-4)
                loss = loss + (1 - numerator / denominator).mean()
            if self.iou:
                union = (p + g - p * g).sum((1, 2, 3))
                loss = loss + (1 - (p * g).sum((1, 2, 3)) / (union + 1e-6)).mean()
            return loss


GAP, GMP = global_average_pool, global_max_pool
# Table VIII, from stage 5 to stage 1.
POOLS = {
    "5gap": (GAP, GAP, GAP, GAP, GAP),
    "4gap+1gmp": (GAP, GAP, GAP, GAP, GMP),
    "3gap+2gmp": (GAP, GAP, GAP, GMP, GMP),
    "2gap+3gmp": (GAP, GAP, GMP, GMP, GMP),
    "1gap+4gmp": (GAP, GMP, GMP, GMP, GMP),
    "5gmp": (GMP, GMP, GMP, GMP, GMP),
    "4gmp+1gap": (GMP, GMP, GMP, GMP, GAP),
    "3gmp+2gap": (GMP, GMP, GMP, GAP, GAP),
    "2gmp+3gap": (GMP, GMP, GAP, GAP, GAP),
    "1gmp+4gap": (GMP, GAP, GAP, GAP, GAP),
}


class ReferenceTriPINet(Detector):
    def __init__(
        self,
        backbone="vgg16.tv_in1k",
        pretrained=False,
        freq_noise="cmda",
        rgb="ga",
        pi_se="3gap+2gmp",
        loss="bce+iou+ssim",
    ):
        super().__init__()
        self.dct = NormalisedDCT()
        self.dct_attention = SqueezeExcite(48)
        self.residual = NoiseResidual()
        self.rgb_stream = Backbone(backbone, pretrained=pretrained)
        self.noise_stream = deepcopy(self.rgb_stream)
        widths = self.rgb_stream.widths
        if self.rgb_stream.strides[0] == 1:
            self.freq_stream = deepcopy(self.rgb_stream)
            self.freq_stream.replace_first_stage(create_conv_bn(48, widths[0]))
        else:
            self.freq_stream = Backbone(backbone, pretrained=pretrained, in_channels=48)

        self.fuse_traces, self.fuse_rgb = nn.ModuleList(), nn.ModuleList()
        self.decoder, self.side_heads = nn.ModuleList(), nn.ModuleList()
        for i, width in enumerate(widths):
            out_width, pool = widths[max(i - 1, 0)], POOLS[pi_se][len(widths) - 1 - i]
            traces = DualAttention(width) if freq_noise == "cmda" else SimpleFusion(freq_noise, width)
            self.fuse_traces.append(traces)
            self.fuse_rgb.append(SimpleFusion(rgb, width))
            self.decoder.append(DecoderStage(width, out_width, pool, shortcut=pi_se != "5gap"))
            self.side_heads.append(nn.Conv2d(out_width, 1, 1))
        self.head = nn.Conv2d(widths[0], 1, 1)
        self.hybrid_loss = HybridLoss(ssim="ssim" in loss, iou="iou" in loss)

    def decode_stages(self, images):
        normalised = self.rgb_stream.normalise(images)
        rgb = self.rgb_stream(normalised)
        freq = self.freq_stream(self.dct_attention(self.dct(images)))
        noise = self.noise_stream(self.residual(normalised))
        decoded = {}
        for i in reversed(range(len(rgb))):
            encoded = self.fuse_rgb[i](rgb[i], self.fuse_traces[i](freq[i], noise[i]))
            fused = encoded + decoded[i + 1] if i + 1 in decoded else encoded
            decoded[i] = self.decoder[i](fused, (rgb[i - 1] if i else images).shape[2:])
        return decoded

    def forward(self, images):
        return self.head(self.decode_stages(images)[0])

    def loss(self, images, masks):
        """Eq. 22."""
        decoded = self.decode_stages(images)
        outputs = [self.head(decoded[0])] + [self.side_heads[i](maps) for i, maps in decoded.items()]
        return sum(self.hybrid_loss(upsample_maps(logits, masks.shape[2:]), masks) for logits in outputs)


def assert_same_function(optimised, reference, *inputs):
    """Load the state of `optimised` into `reference`, then compare their float64 outputs and gradients."""
    reference.load_state_dict(optimised.state_dict())
    results = []
    for module in (optimised, reference):
        leaves = {f"input {i}": tensor.clone().requires_grad_() for i, tensor in enumerate(inputs)}
        output = module(*leaves.values())
        leaves |= dict(module.named_parameters())
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        gradients = torch.autograd.grad(output, list(leaves.values()), direction)
        results.append({"output": output, **dict(zip(leaves, gradients, strict=True))})
    assert results[0]["output"].dtype == torch.float64
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@contextmanager
def use_float64():
    """Seed, and default to float64: casting afterwards would keep the float32 rounding of constants."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
