"""CAT-Net's forward pass, layer by layer, with the keys of the authors' checkpoint."""

import torch
from torch.nn import functional as F

from tests.reference.functional import resize_bilinear


def run_conv_norm(layers, name, maps, width, kernel=3, stride=1, **options):
    maps = layers.apply_conv(f"{name}.0", maps, width, kernel, stride, **{"bias": False} | options)
    return layers.apply_batch_norm(f"{name}.1", maps)


def run_blocks(layers, name, maps, convs, block_count):
    """Apply residual blocks whose convolutions have the (width, kernel) pairs of `convs`."""
    for block in (f"{name}.{index}" for index in range(block_count)):
        shortcut, out_channels = maps, convs[-1][0]
        if maps.shape[1] != out_channels:
            shortcut = run_conv_norm(layers, f"{block}.downsample", maps, out_channels, 1)
        for n, (width, kernel) in enumerate(convs, 1):
            maps = layers.apply_conv(f"{block}.conv{n}", maps, width, kernel, bias=False)
            maps = layers.apply_batch_norm(f"{block}.bn{n}", maps)
            maps = (maps + shortcut if n == len(convs) else maps).relu()
    return maps


def convert_branch(layers, name, branches, source, target):
    maps, name, width = branches[source], f"{name}.fuse_layers.{target}.{source}", branches[target].shape[1]
    if source > target:
        return resize_bilinear(run_conv_norm(layers, name, maps, width, 1), branches[target])
    for step in range(target - source - 1):
        maps = run_conv_norm(layers, f"{name}.{step}", maps, maps.shape[1], stride=2).relu()
    if source < target:
        maps = run_conv_norm(layers, f"{name}.{target - source - 1}", maps, width, stride=2)
    return maps


def run_stage(layers, name, branches, module_count, block_count):
    indices = range(len(branches))
    for module in (f"{name}.{index}" for index in range(module_count)):
        branches = [
            run_blocks(layers, f"{module}.branches.{index}", maps, [(maps.shape[1], 3)] * 2, block_count)
            for index, maps in enumerate(branches)
        ]
        branches = [
            sum(convert_branch(layers, module, branches, source, target) for source in indices).relu()
            for target in indices
        ]
    return branches


def add_branch(layers, name, branches, width):
    return [
        *branches,
        run_conv_norm(layers, f"{name}.{len(branches)}.0", branches[-1], width, stride=2).relu(),
    ]


def run_cat_net(layers, pixels, coefficients, tables, stem_width, widths, block_count, module_counts):
    """Map 8-bit values, (N, 3, H, W), and their JPEG data to forgery probabilities, (N, H, W)."""
    image_height, image_width = pixels.shape[2:]
    padded = F.pad(pixels, (0, -image_width % 8, 0, -image_height % 8), value=127.5)
    maps = (padded - 127.5) / 127.5
    for n in (1, 2):
        maps = layers.apply_conv(f"conv{n}", maps, stem_width, 3, 2, bias=False)
        maps = layers.apply_batch_norm(f"bn{n}", maps).relu()
    maps = run_blocks(
        layers, "layer1", maps, [(stem_width, 1), (stem_width, 3), (4 * stem_width, 1)], block_count
    )
    colour = [
        run_conv_norm(layers, "transition1.0", maps, widths[0]).relu(),
        run_conv_norm(layers, "transition1.1.0", maps, widths[1], stride=2).relu(),
    ]
    colour = run_stage(layers, "stage2", colour, module_counts["stage2"], block_count)

    volume = F.one_hot(coefficients[:, 0].abs().clamp(max=20).long(), 21).permute(0, 3, 1, 2).double()
    maps = run_conv_norm(layers, "dc_layer0_dil", volume, stem_width, bias=True, padding=8, dilation=8).relu()
    maps = run_conv_norm(layers, "dc_layer1_tail", maps, 4, 1).relu()
    frequencies = [(channel, row, column) for channel in range(4) for row in range(8) for column in range(8)]
    plain = [maps[:, channel, row::8, column::8] for channel, row, column in frequencies]
    steps = torch.stack([tables[:, row, column] for _, row, column in frequencies], 1)[..., None, None]
    maps = torch.cat([torch.stack(plain, 1), torch.stack(plain, 1) * steps], 1)
    dct = [run_blocks(layers, "dc_layer2", maps, [(widths[1], 3)] * 2, block_count)]

    streams = {"": colour, "dc_": dct}
    for prefix in streams:
        for n in (3, 4):
            branches = add_branch(layers, f"{prefix}transition{n - 1}", streams[prefix], widths[n - 1])
            name = f"{prefix}stage{n}"
            streams[prefix] = run_stage(layers, name, branches, module_counts[name], block_count)
    finest, *coarser = streams[""]
    joined = [finest, *(torch.cat(pair, 1) for pair in zip(coarser, streams["dc_"], strict=True))]
    reduced = [run_conv_norm(layers, f"transition4.{n}", joined[n], widths[n] // 2).relu() for n in range(4)]
    maps = torch.cat(
        [resize_bilinear(maps, finest) for maps in run_stage(layers, "stage5", reduced, 1, block_count)], 1
    )
    maps = run_conv_norm(layers, "last_layer", maps, maps.shape[1], 1, bias=True).relu()
    scores = resize_bilinear(layers.apply_conv("last_layer.3", maps, 2, 1), padded)
    return scores.softmax(1)[:, 1, :image_height, :image_width]
