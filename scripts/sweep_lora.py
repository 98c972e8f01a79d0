"""Check that every LoRA adapter changes the feature maps, on the smallest model of each timm family.

    nice python scripts/sweep_lora.py [MODEL...]

The weights are random, so nothing is downloaded. The exit status is 1 if an adapter has no effect,
other than in `INACTIVE_LAYERS`.
"""

import re
import sys

import click
import timm
import torch

from harness import HarnessError
from harness.nn import Backbone, add_lora

IMAGE_SIZE = 64
# Layers whose own weights have no gradient either. CrossViT's last fusion updates only the class tokens.
# CSATv2's spatial attention takes a one-channel LayerNorm's output, which is its bias: zero if untrained.
INACTIVE_LAYERS = {"crossvit": r"\.blocks\.2\.(projs|fusion|revert_projs)\.", "csatv2": r"\.attn\.attn\."}


def find_dead_adapters(backbone: Backbone) -> list[str]:
    """Return the adapter weights on which the maps have a zero gradient, once all adapters are non-zero."""
    images = torch.rand(1, 3, IMAGE_SIZE, IMAGE_SIZE)
    adapters = {name: weight for name, weight in backbone.named_parameters() if ".lora_" in name}
    with torch.no_grad():
        initial_maps = backbone.eval()(images)
        for name, weight in adapters.items():
            if ".lora_B." in name:
                weight.normal_(std=0.01)
    maps = backbone.train()(images)
    if all(map(torch.equal, maps, initial_maps)):
        return list(adapters)
    # A random projection, because the plain sum of a normalised map is constant.
    projection = torch.stack([(stage * torch.randn_like(stage)).sum() for stage in maps]).sum()
    gradients = torch.autograd.grad(projection, list(adapters.values()), materialize_grads=True)
    return [name for name, gradient in zip(adapters, gradients, strict=True) if not gradient.abs().max() > 0]


@click.command(help=__doc__)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
def main(models: tuple[str, ...]) -> None:
    from sweep_backbones import find_smallest_model

    failure_count = 0
    for model in models or map(find_smallest_model, timm.list_modules()):
        torch.manual_seed(0)
        try:
            add_lora(backbone := Backbone(model, pretrained=False, max_stages=6), rank=4)
        except HarnessError as error:
            click.echo(f"{model:44}refused: {error}")
            continue
        dead_adapters = find_dead_adapters(backbone)
        if pattern := INACTIVE_LAYERS.get(model.partition("_")[0]):
            dead_adapters = [name for name in dead_adapters if not re.search(pattern, name)]
        failure_count += bool(dead_adapters)
        outcome = f"{len(dead_adapters)} dead, such as {dead_adapters[0]}" if dead_adapters else "works"
        click.echo(f"{model:44}{outcome}")
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
