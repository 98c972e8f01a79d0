"""A multi-scale feature extractor built from any timm model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.detector import Detector
from harness.errors import HarnessError
from harness.nn.backbone_spec import check_resized_weights, get_backbone_spec, supports_input_channels
from harness.nn.layers import at_least_float32
from harness.nn.timm_weights import create_feature_extractor, format_error_summary


class Backbone(nn.Module):
    """The first `max_stages` stages of a timm model. `widths` and `strides` list them, shallowest first.

    A single-stride model, such as a plain ViT, yields four evenly spaced blocks. `weights` is a checkpoint
    path and overrides `pretrained`. `fixed_size` is the input size of a fixed-size model; others ignore it.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        *,
        pretrained: bool,
        in_channels: int = 3,
        max_stages: int = 5,
        weights: Path | str | None = None,
        fixed_size: int | None = None,
    ) -> None:
        super().__init__()
        self.name, self.frozen = name, False
        self.has_random_weights = not pretrained and weights is None
        self.spec = get_backbone_spec(name, max_stages, fixed_size)
        self.widths, self.strides = list(self.spec.widths), list(self.spec.strides)
        if pretrained and weights is None and "img_size" in self.spec.options:
            check_resized_weights(name, self.spec.options)
        has_stem = in_channels == 3 or supports_input_channels(name, max_stages, fixed_size, in_channels)
        self.entry = nn.Identity() if has_stem else nn.Conv2d(in_channels, 3, 1, bias=False)
        self.body = create_feature_extractor(
            name,
            pretrained=pretrained,
            weights=None if weights is None else Path(weights),
            unused=self.spec.unused,
            in_chans=in_channels if has_stem else 3,
            **self.spec.options,
        )
        for key in self.spec.unused:
            self.body.get_parameter(key).requires_grad_(False)
        for statistic, values in (("mean", self.spec.mean), ("std", self.spec.std)):
            column = torch.tensor(values, dtype=torch.get_default_dtype())[:, None, None]
            self.register_buffer(statistic, column, persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        """Standardise RGB `images` in [0, 1], (N, 3, H, W), with the model's pretraining mean and std."""
        return (images - self.mean) / self.std

    def pad(self, images: Tensor, multiple: int = 1) -> Tensor:
        """Replicate-pad `images` at the bottom and right to a supported size divisible by `multiple`.

        This avoids resampling in `forward`, which blurs forensic traces. The caller crops the output. Inputs
        of a fixed-size model are not padded.
        """
        height, width = images.shape[2:]
        padded_height, padded_width = self.spec.sizes.fit_size(height, width, multiple)
        if self.spec.sizes.fixed or (padded_height, padded_width) == (height, width):
            return images
        return F.pad(images, (0, padded_width - width, 0, padded_height - height), mode="replicate")

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """Return one (N, width, H / stride, W / stride) feature map per stage. `inputs` are not normalised.

        Inputs of an unsupported size are resized first, so each feature map covers the whole input.
        """
        inputs = self.entry(inputs)
        size = self.spec.sizes.fit_size(*inputs.shape[2:])
        if size != inputs.shape[2:]:
            inputs = F.interpolate(at_least_float32(inputs), size, mode="bilinear", antialias=True)
        stages = self.body(inputs)
        return [stage.permute(0, 3, 1, 2) if self.spec.channels_last else stage for stage in stages]

    def freeze(self) -> None:
        """Freeze the timm model's parameters and batch-norm statistics."""
        self.frozen = True
        self.body.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)  # Also when frozen: some models clear their evaluation-mode caches here.
        if self.frozen:
            self.body.eval()
        return self

    @property
    def has_full_size_stage(self) -> bool:
        """Whether the first stage has stride 1, as in VGG, and supports `replace_first_stage`."""
        return self.strides[0] == 1 and hasattr(self.body, "return_layers")

    def replace_first_stage(self, stage: nn.Module) -> None:
        """Replace the layers of the first stage with `stage`. Requires `has_full_size_stage`."""
        layers = list(self.body)
        output_layer = next(iter(self.body.return_layers))
        for layer in layers[: layers.index(output_layer)]:
            del self.body[layer]
        self.body[output_layer] = stage


def rehearse(build: Callable[..., Detector], size: int, **options: Any) -> None:
    """Implement `Detector.check`: run `build(**options).loss` on `size`×`size` meta-device images."""
    with torch.device("meta"):
        detector = build(**options)
        try:
            detector.loss(torch.empty(2, 3, size, size), torch.empty(2, 1, size, size))
        except Exception as error:  # The exception type for an unsupported size varies by model.
            name = next(module.name for module in detector.modules() if isinstance(module, Backbone))
            raise HarnessError(
                f"cannot use backbone '{name}' on {size}×{size} images ({format_error_summary(error)}); "
                "choose another backbone or another size"
            ) from error
