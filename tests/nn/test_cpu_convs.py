"""The CPU convolution fast paths, compared with torch's convolution."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from harness.inference.profiling import count_flops
from harness.nn import with_cpu_convs
from harness.nn.cpu_convs import row_wise_conv, winograd_conv


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def compute_gradients(outputs, *leaves):
    upstream = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1)).to(outputs.dtype)
    return [outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def measure_flops(layer, maps):
    with FlopCounterMode(display=False) as counter:
        layer(maps)
    return counter.get_total_flops()


@pytest.mark.parametrize("size", [(1, 1), (8, 5), (13, 2)])
@pytest.mark.parametrize("dilation", [1, 2, 4])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_winograd_conv_matches_conv2d(size, dilation, mode):
    conv = nn.Conv2d(3, 5, 3, padding=dilation, dilation=dilation, padding_mode=mode, bias=False).double()
    maps = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)
    outputs = (winograd_conv(maps, conv.weight, dilation, mode), conv(maps))
    torch.testing.assert_close(
        *(compute_gradients(output, maps, conv.weight) for output in outputs), rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("size", [(1, 1), (4, 13), (12, 3)])
@pytest.mark.parametrize("kernel_size", [3, 11])
def test_row_wise_conv_matches_conv2d(size, kernel_size):
    maps = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(2, 3, kernel_size, kernel_size, dtype=torch.float64, requires_grad=True)
    outputs = (row_wise_conv(maps, weight), F.conv2d(maps, weight, padding="same"))
    torch.testing.assert_close(
        *(compute_gradients(output, maps, weight) for output in outputs), rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ((128, 130), {"kernel_size": 3, "padding": 1, "padding_mode": "replicate"}),
        ((128, 128), {"kernel_size": 3, "padding": 2, "dilation": 2, "bias": False}),
        ((30, 2), {"kernel_size": 7, "padding": 3}),
    ],
)
def test_converted_layer_differs_by_rounding_alone(widths, options, layout):
    reference = nn.Conv2d(*widths, **options)
    fast = with_cpu_convs(copy.deepcopy(reference)).to(memory_format=layout)
    maps = torch.rand(2, widths[0], 35, 30).contiguous(memory_format=layout).requires_grad_()
    assert fast.state_dict().keys() == reference.state_dict().keys()
    assert not torch.equal(fast(maps), reference(maps))
    results = (compute_gradients(layer(maps), maps, *layer.parameters()) for layer in (fast, reference))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 5e-6 * expected.norm()  # Up to 1e-6 is seen.


@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ((128, 128), {"stride": 2}),
        ((128, 128), {"groups": 2}),
        ((128, 128), {"padding": 0}),
        ((128, 128), {"padding_mode": "circular"}),
        ((128, 128), {"kernel_size": 5, "padding": 2}),
        ((128, 128), {"padding": (1, 2), "dilation": (1, 2)}),
        ((64, 128), {}),
        ((32, 2), {"padding": 2, "dilation": 2}),
        ((32, 2), {"kernel_size": 4, "padding": 2}),
        ((32, 2), {"kernel_size": (3, 5)}),
        ((32, 2), {"padding_mode": "replicate"}),
    ],
)
def test_unsupported_convolutions_are_not_converted(widths, options):
    layer = nn.Conv2d(*widths, **{"kernel_size": 3, "padding": 1} | options)
    assert type(with_cpu_convs(layer)) is nn.Conv2d


@torch.no_grad()
def test_winograd_halves_flops_but_profiling_reports_direct_flops():
    layer, maps = with_cpu_convs(nn.Conv2d(128, 128, 3, padding=1)), torch.rand(1, 128, 64, 32)
    direct_flops = 2 * 9 * 128 * maps.numel()
    assert measure_flops(layer, maps) == pytest.approx(direct_flops / 2, rel=0.05)
    assert count_flops(layer, maps) == direct_flops
    with torch.autocast("cpu", torch.bfloat16):
        assert measure_flops(layer, maps) == direct_flops
    assert measure_flops(layer.to("meta"), maps.to("meta")) == direct_flops
