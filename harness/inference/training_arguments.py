"""Read the input settings that an IMDLBenCo training checkpoint states. It imports no torch."""

import pickle
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from zipfile import ZipFile

from harness.config.inference import Inference

_CONTAINERS = {("argparse", "Namespace"): SimpleNamespace, ("collections", "OrderedDict"): OrderedDict}


class _Placeholder:
    """Replaces a pickled class or function, and its result."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...

    def __setitem__(self, key: object, value: object) -> None: ...


class _MetadataUnpickler(pickle.Unpickler):
    """Restores only containers and literals, so it imports no module and reads no tensor."""

    def find_class(self, module: str, name: str) -> Any:
        return _CONTAINERS.get((module, name), _Placeholder)

    def persistent_load(self, pid: Any) -> None:
        return None


def read_training_inference(checkpoint: Path) -> Inference | None:
    """Return the size and the mode in the `args` of the file `checkpoint`; None if it states none."""
    try:
        with ZipFile(checkpoint) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as file:
                arguments = _MetadataUnpickler(file).load()["args"]
        settings = arguments if isinstance(arguments, dict) else vars(arguments)
        size, is_padded = settings["image_size"], settings["if_padding"]
    except Exception:  # another format, or a defect that `load_checkpoint` describes
        return None
    if not isinstance(size, int):
        return None
    return Inference(size, "pad") if is_padded else Inference(size, "resize", antialias=False)
