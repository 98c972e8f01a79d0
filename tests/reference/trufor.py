"""TruFor's forward pass, equation by equation, with the keys of the authors' checkpoint."""

import torch
from torch.nn import functional as F

from tests.reference.functional import resize_bilinear


def to_tokens(maps):
    return maps.flatten(2).transpose(1, 2)


def to_maps(tokens, template):
    return tokens.transpose(1, 2).reshape(len(tokens), -1, *template.shape[2:])


def to_heads(tokens, head_count):
    return tokens.reshape(*tokens.shape[:2], head_count, -1)


def run_noiseprint(layers, images, width):
    maps = layers.apply_conv("dncnn.0", images, width, 3).relu()
    for j in range(1, 16):
        maps = layers.apply_conv(f"dncnn.{3 * j - 1}", maps, width, 3, bias=False)
        maps = layers.apply_batch_norm(f"dncnn.{3 * j}", maps).relu()
    return layers.apply_conv("dncnn.47", maps, 1, 3)


def run_mit_stage(layers, prefix, stage, maps, width, depth, head_count):
    reduction, (kernel, stride) = 2 ** (4 - stage), (7, 4) if stage == 1 else (3, 2)
    maps = layers.apply_conv(f"{prefix}patch_embed{stage}.proj", maps, width, kernel, stride)
    tokens = layers.apply_layer_norm(f"{prefix}patch_embed{stage}.norm", to_tokens(maps))
    for index in range(depth):
        block = f"{prefix}block{stage}.{index}"
        normed = layers.apply_layer_norm(f"{block}.norm1", tokens, 1e-6)
        queries = to_heads(layers.apply_linear(f"{block}.attn.q", normed, width), head_count)
        if reduction > 1:
            reduced = layers.apply_conv(
                f"{block}.attn.sr", to_maps(normed, maps), width, reduction, reduction, 0
            )
            normed = layers.apply_layer_norm(f"{block}.attn.norm", to_tokens(reduced))
        both = layers.apply_linear(f"{block}.attn.kv", normed, 2 * width)
        keys, values = to_heads(both[..., :width], head_count), to_heads(both[..., width:], head_count)
        scores = torch.einsum("bnhd,bmhd->bhnm", queries, keys) / (width / head_count) ** 0.5
        attended = torch.einsum("bhnm,bmhd->bnhd", scores.softmax(-1), values).flatten(2)
        tokens = tokens + layers.apply_linear(f"{block}.attn.proj", attended, width)
        normed = layers.apply_layer_norm(f"{block}.norm2", tokens, 1e-6)
        hidden = to_maps(layers.apply_linear(f"{block}.mlp.fc1", normed, 4 * width), maps)
        hidden = layers.apply_conv(f"{block}.mlp.dwconv.dwconv", hidden, 4 * width, 3, groups=4 * width)
        tokens = tokens + layers.apply_linear(f"{block}.mlp.fc2", F.gelu(to_tokens(hidden)), width)
    return to_maps(layers.apply_layer_norm(f"{prefix}norm{stage}", tokens, 1e-6), maps)


def rectify_streams(layers, name, a, b):
    width, both = a.shape[1], torch.cat([a, b], 1)
    pooled = torch.cat([F.adaptive_avg_pool2d(both, 1), F.adaptive_max_pool2d(both, 1)], 1).flatten(1)
    hidden = layers.apply_linear(f"{name}.channel_weights.mlp.0", pooled, 4 * width).relu()
    c = layers.apply_linear(f"{name}.channel_weights.mlp.2", hidden, 2 * width).sigmoid()[..., None, None]
    hidden = layers.apply_conv(f"{name}.spatial_weights.mlp.0", both, width, 1).relu()
    s = layers.apply_conv(f"{name}.spatial_weights.mlp.2", hidden, 2, 1).sigmoid()
    return a + 0.5 * c[:, width:] * b + 0.5 * s[:, 1:] * b, b + 0.5 * c[:, :width] * a + 0.5 * s[:, :1] * a


def fuse_streams(layers, name, a, b, head_count):
    width, inputs = a.shape[1], {1: to_tokens(a), 2: to_tokens(b)}
    y, u, contexts, outputs = {}, {}, {}, []
    for n in (1, 2):
        projected = layers.apply_linear(f"{name}.cross.channel_proj{n}", inputs[n], 2 * width).relu()
        y[n], u[n] = projected[..., :width], projected[..., width:]
        both = layers.apply_linear(f"{name}.cross.cross_attn.kv{n}", u[n], 2 * width, bias=False)
        keys, values = to_heads(both[..., :width], head_count), to_heads(both[..., width:], head_count)
        scores = torch.einsum("bnhk,bnhv->bhvk", keys, values) / (width / head_count) ** 0.5
        contexts[n] = scores.softmax(-1)
    for n in (1, 2):
        z = torch.einsum("bnhk,bhvk->bnhv", to_heads(u[n], head_count), contexts[3 - n]).flatten(2)
        update = layers.apply_linear(f"{name}.cross.end_proj{n}", torch.cat([y[n], z], 2), width)
        outputs.append(to_maps(layers.apply_layer_norm(f"{name}.cross.norm{n}", inputs[n] + update), a))
    both, name = torch.cat(outputs, 1), f"{name}.channel_emb"
    maps = layers.apply_conv(f"{name}.channel_embed.0", both, width, 1)
    maps = layers.apply_conv(f"{name}.channel_embed.1", maps, width, 3, groups=width).relu()
    maps = layers.apply_conv(f"{name}.channel_embed.3", maps, width, 1)
    maps = layers.apply_batch_norm(f"{name}.channel_embed.4", maps)
    shortcut = layers.apply_conv(f"{name}.residual", both, width, 1, bias=False)
    return layers.apply_batch_norm(f"{name}.norm", shortcut + maps)


def run_decoder(layers, name, stages, width, out_channels):
    projected = []
    for scale in (4, 3, 2, 1):
        tokens = layers.apply_linear(f"{name}.linear_c{scale}.proj", to_tokens(stages[scale - 1]), width)
        projected.append(resize_bilinear(to_maps(tokens, stages[scale - 1]), stages[0]))
    maps = layers.apply_conv(f"{name}.linear_fuse.0", torch.cat(projected, 1), width, 1)
    maps = layers.apply_batch_norm(f"{name}.linear_fuse.1", maps, 1e-3).relu()
    return layers.apply_conv(f"{name}.linear_pred", maps, out_channels, 1)


def compute_statistics(x, w):
    w = w / w.sum((1, 2), keepdim=True)
    negative, positive, mean, square = ((w * term).sum((1, 2)) for term in ((-x).exp(), x.exp(), x, x * x))
    return [-negative.log(), positive.log(), mean, square]


def run_trufor(layers, pixels, widths, depths, noiseprint_width, decoder_width):
    """Map 8-bit values, (N, 3, H, W), to the mask and the confidence, (N, H, W), and the score, (N,)."""
    images = pixels / 256
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    a, b = (images - mean) / std, run_noiseprint(layers, images, noiseprint_width).repeat(1, 3, 1, 1)
    stages = []
    for index, (width, depth, head_count) in enumerate(zip(widths, depths, (1, 2, 5, 8), strict=True)):
        a = run_mit_stage(layers, "backbone.", index + 1, a, width, depth, head_count)
        b = run_mit_stage(layers, "backbone.extra_", index + 1, b, width, depth, head_count)
        a, b = rectify_streams(layers, f"backbone.FRMs.{index}", a, b)
        stages.append(fuse_streams(layers, f"backbone.FFMs.{index}", a, b, head_count))
    scores = resize_bilinear(run_decoder(layers, "decode_head", stages, decoder_width, 2), images)
    confidence = resize_bilinear(run_decoder(layers, "decode_head_conf", stages, decoder_width, 1), images)[
        :, 0
    ]
    statistics = compute_statistics(confidence, torch.ones_like(confidence))
    statistics += compute_statistics(scores[:, 1] - scores[:, 0], confidence.sigmoid())
    hidden = layers.apply_linear("detection.0", torch.stack(statistics, 1), 128).relu()
    score = layers.apply_linear("detection.3", hidden, 1).sigmoid()[:, 0]
    return scores.softmax(1)[:, 1], confidence.sigmoid(), score
