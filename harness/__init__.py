"""A benchmark harness for image-forgery localizers."""

from importlib import import_module
from typing import TYPE_CHECKING

from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.api import create_detector, evaluate, load_detector, predict, run
    from harness.detector import Detector, DetectorOutput
    from harness.workflows.scoring.api import score

__all__ = [
    "Detector",
    "DetectorOutput",
    "HarnessError",
    "create_detector",
    "evaluate",
    "load_detector",
    "predict",
    "run",
    "score",
]

# Imported on first use, so that `import harness` imports neither torch nor pandas.
_MODULES = dict.fromkeys(["create_detector", "evaluate", "load_detector", "predict", "run"], "api")
_MODULES |= {"Detector": "detector", "DetectorOutput": "detector", "score": "workflows.scoring.api"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(f"harness.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
