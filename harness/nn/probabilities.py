"""Convert another model's probabilities to the logits that a detector returns."""

import torch
from torch import Tensor

from harness.errors import HarnessError

_MAX_OVERSHOOT = 0.25  # bicubic upsampling exceeds the corner of a binary mask by up to 0.23


def convert_probabilities_to_logits(probabilities: Tensor, name: str, hint: str) -> Tensor:
    """Return finite float32 logits, or raise HarnessError with `name` and `hint` for values outside [0, 1].

    Only the ends of float32's range are clamped: `torch.logit` with an `eps` would tie all values below it.
    """
    probabilities, limits = probabilities.float(), torch.finfo(torch.float32)
    minimum, maximum = probabilities.detach().aminmax()
    if not probabilities.is_meta and (minimum < -_MAX_OVERSHOOT or maximum > 1 + _MAX_OVERSHOOT):
        raise HarnessError(f"{name} spans {minimum:.3g} to {maximum:.3g}, so it is not probabilities; {hint}")
    return probabilities.clamp(limits.tiny, 1).log() - (1 - probabilities).clamp(limits.eps / 4, 1).log()
