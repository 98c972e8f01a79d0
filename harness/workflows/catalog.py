"""The `list` and `new` workflows: describe the catalogs' entries, and add a detector from a template."""

import keyword
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from harness.config.catalog import DATASETS, DETECTORS, PROTOCOLS, get_entry_name, validate_output_directories
from harness.errors import HarnessError

_CATALOGS = {"detectors": DETECTORS, "datasets": DATASETS, "protocols": PROTOCOLS}
_DETECTORS_DIRECTORY = Path("detectors")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_MAX_NAME_LENGTH = 48
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|(com|lpt)[0-9]")
_TEMPLATE = '''\
"""Dilated convolutions on a noise residual."""

from torch import Tensor, nn

from harness import Detector
from harness.nn import NoiseResidual


class {class_name}(Detector):
    title = "{name}"

    def __init__(self, width: int = 32) -> None:  # keyword arguments are options in a protocol
        super().__init__()
        self.layers = nn.Sequential(NoiseResidual())
        for in_channels, dilation in [(3, 1), (width, 2), (width, 4), (width, 8)]:
            conv = nn.Conv2d(in_channels, width, 3, padding="same", dilation=dilation, bias=False)
            self.layers.extend([conv, nn.BatchNorm2d(width), nn.ReLU()])
        self.head = nn.Conv2d(width, 1, 1)
        nn.init.constant_(self.head.bias, -2)  # few pixels are forged

    def forward(self, images: Tensor) -> Tensor:
        """Map RGB in [0, 1], (N, 3, H, W), to forgery logits, (N, 1, H, W)."""
        return self.head(self.layers(images - 0.5))

    # The loss is binary cross-entropy, unless you define loss(self, images, masks), which returns a
    # scalar or a dict of named terms. With an image-level head, forward returns a harness.DetectorOutput.
'''


def _matches_pattern(name: str, pattern: str) -> bool:
    return pattern.lower() in name.lower() or fnmatchcase(name.lower(), pattern.lower())


def list_backbones(pattern: str) -> list[dict[str, Any]]:
    import timm

    rows = []
    for name in timm.list_models(include_tags=True):
        if _matches_pattern(name, pattern):
            config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
            rows.append({"name": name, "pretrained": bool(config.has_weights), "licence": config.license})
    return rows


def list_entries(kind: str, pattern: str) -> list[dict[str, Any]]:
    """Describe the entries of the catalog `kind` whose names contain or match `pattern`."""
    rows = []
    for name, path in _CATALOGS[kind].list_entries().items():
        if not _matches_pattern(name, pattern):
            continue
        try:
            rows.append({"name": name, **_describe_entry(kind, path), "file": str(path)})
        except HarnessError as error:
            rows.append({"name": name, "title": "(cannot be read)", "summary": str(error), "file": str(path)})
    return rows


def _describe_entry(kind: str, path: Path) -> dict[str, str]:
    if kind == "detectors":
        from harness.inference.registry import DetectorFile

        detector = DetectorFile(path)
        return {
            key: getattr(detector, key) for key in ("title", "summary", "paper", "fidelity", "departures")
        }
    if kind == "datasets":
        from harness.data.sources.card_schema import read_card

        card = read_card(path)
        return {"title": card.title, "summary": card.download, **card.model_dump(include={"credit", "terms"})}
    from harness.config.loader import load_protocol

    protocol, _ = load_protocol(path)
    return {"title": protocol.title or "", "summary": f"data: {', '.join(protocol.data)}"}


def _validate_detector_name(requested_name: str) -> str:
    """Return the normalized name, or raise if it is not a valid file name or is already in use."""
    if not _NAME.fullmatch(requested_name) or len(requested_name) > _MAX_NAME_LENGTH:
        raise HarnessError(
            f"invalid detector name {requested_name!r}; start with a letter, and use up to "
            f"{_MAX_NAME_LENGTH} letters, digits and single hyphens, as in my-net"
        )
    name = get_entry_name(requested_name)
    if _WINDOWS_DEVICE.fullmatch(name):
        raise HarnessError(f"Windows allows no file called '{name}'; choose another name")
    if existing_path := DETECTORS.list_entries().get(name):
        if existing_path.parent == _DETECTORS_DIRECTORY:
            raise HarnessError(f"{existing_path} already exists; edit it, or choose another name")
        raise HarnessError(f"'{name}' would shadow the shipped detector of that name; try my-{name}")
    return name


def create_detector_file(name: str) -> Path:
    """Write the template as the detector `name` under detectors/, and return its path."""
    name = _validate_detector_name(name)
    class_name = name.title().replace("-", "")
    if keyword.iskeyword(class_name) or re.search(rf"import .*\b{class_name}\b", _TEMPLATE):
        class_name = f"My{class_name}"
    path = _DETECTORS_DIRECTORY / f"{name.replace('-', '_')}.py"
    if _DETECTORS_DIRECTORY.exists() and not _DETECTORS_DIRECTORY.is_dir():
        raise HarnessError(f"{_DETECTORS_DIRECTORY} is a file, expected a directory; move it")
    validate_output_directories(None, _DETECTORS_DIRECTORY)
    _DETECTORS_DIRECTORY.mkdir(exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(_TEMPLATE.format(name=name, class_name=class_name))
    return path
