"""Run a transform from a user's file, and check its result."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random import Generator

from harness.config.transforms import CUSTOM_FUNCTION, CustomTransformConfig
from harness.data.image_io import Rgb
from harness.data.lazy_image import FORGED, PADDING, Labels, Patch
from harness.errors import HarnessError

_IMPORT_LOCK = RLock()
_functions: dict[tuple[Path, str], Callable[..., Any]] = {}  # by the file's path and digest


def apply_custom_transform(
    config: CustomTransformConfig, pixels: Rgb, labels: Labels, rng: Generator
) -> Patch:
    """Call the function of `config` with copies of its arguments, which it may modify."""
    with _IMPORT_LOCK:
        function = _functions.get((config.path, config.digest)) or import_custom_transform(config)
    with _locate_error(config):
        result = function(pixels.copy(), labels.copy(), rng, **deepcopy(config.options))
    if reason := _get_result_error(result, max(int(labels.max()), FORGED)):
        raise HarnessError(f"{config.name}: {CUSTOM_FUNCTION}() returned {reason}")
    return np.ascontiguousarray(result[0]), np.ascontiguousarray(result[1], np.uint8)


def import_custom_transform(config: CustomTransformConfig) -> Callable[..., Any]:
    """Execute the file of `config` again, and return the function that later samples are passed to."""
    module = ModuleType(f"harness_transform_{config.digest}")
    module.__file__ = str(config.path)
    with _IMPORT_LOCK, _locate_error(config):
        sys.modules[module.__name__] = module  # dataclasses look it up there
        exec(compile(config.read_source(), config.path, "exec"), vars(module))
        _functions[config.path, config.digest] = getattr(module, CUSTOM_FUNCTION)
        return _functions[config.path, config.digest]


@contextmanager
def _locate_error(config: CustomTransformConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(config.path)]
        raise HarnessError(f"{config.name}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error


def _get_result_error(result: Any, max_label: int) -> str | None:
    if (
        not isinstance(result, tuple | list)
        or [isinstance(part, np.ndarray) for part in result] != [True] * 2
    ):
        return f"{type(result).__name__}; expected (image, mask), two NumPy arrays"
    pixels, labels = result
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        return f"a {pixels.dtype} image of shape {pixels.shape}; expected uint8 of shape (H, W, 3)"
    if labels.shape != pixels.shape[:2]:
        return f"a mask of shape {labels.shape}; expected its image's {pixels.shape[:2]}"
    if labels.dtype.kind not in "biu" or labels.min() < 0 or labels.max() > max_label:
        return (
            f"a {labels.dtype} mask with values from {labels.min()} to {labels.max()}; expected the integers "
            f"0 (authentic) and {FORGED} (forged), and {PADDING} (padding) only if it received that value"
        )
    return None
