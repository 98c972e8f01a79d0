"""Rename the keys of another implementation's checkpoint, for `Detector.convert_state_dict`."""

import re
from collections.abc import Callable, Mapping

from torch import Tensor, nn

KeyRenames = Mapping[str, str | Callable[[re.Match[str]], str]]


def map_state_dict_keys(
    state_dict: Mapping[str, Tensor], model: nn.Module, renames: KeyRenames, *, unused: str | None = None
) -> dict[str, Tensor]:
    """Apply `renames`, from pattern to replacement, in order, and drop the keys that fully match `unused`.

    A key is kept unchanged if its new name is not in `model` or is already taken, so that a strict load
    reports it under the name that it has in the file.
    """
    available_keys = model.state_dict().keys() - state_dict.keys()
    converted = {}
    for key, tensor in state_dict.items():
        if unused is not None and re.fullmatch(unused, key):
            continue
        new_key = key
        for pattern, replacement in renames.items():
            new_key = re.sub(pattern, replacement, new_key)
        converted[new_key if new_key in available_keys else key] = tensor
        available_keys.discard(new_key)
    return converted
