"""Resolve the names of detectors, dataset cards and protocols to files, and protect the data root."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.errors import HarnessError, describe_non_file, format_suggestion

_PACKAGE = Path(__file__).parents[1]
# A wheel has the catalogs inside the package; a checkout has them beside it.
IS_CHECKOUT = not (_PACKAGE / "shipped").is_dir()
_SHIPPED = _PACKAGE.parent if IS_CHECKOUT else _PACKAGE / "shipped"

# Listed by name, because the directory of a checkout also holds the detectors that its user adds.
SHIPPED_DETECTORS = (
    "busternet", "cat-net", "cmsdnet", "dense-fcn", "dino-lora", "dq", "ela", "fcn", "h-lstm", "hp-fcn",
    "iid-net", "iml-vit", "j-lstm", "mantra-net", "mesorch", "mfcn", "mpif-net", "mtse-net", "mvss-net",
    "pscc-net", "rru-net", "sg-crf", "sparse-vit", "splicebuster", "timm-seg", "tripinet", "trufor", "zero",
)  # fmt: skip
# These run the model that their option `file` names, so they are traced and keyed as a user's detector is.
ONNX_DETECTOR = "onnx"
WRAPPER_DETECTORS = ("imdlbenco", ONNX_DETECTOR)


def is_shipped_detector(path: Path) -> bool:
    return get_entry_name(path) in SHIPPED_DETECTORS and _is_in_shipped_directory(path)


def is_wrapper_detector(path: Path) -> bool:
    return get_entry_name(path) in WRAPPER_DETECTORS and _is_in_shipped_directory(path)


def _is_in_shipped_directory(path: Path) -> bool:
    return path.resolve().parent == (_SHIPPED / "detectors").resolve()


def list_standalone_detectors() -> dict[str, Path]:
    """Return the catalog's detectors, except the wrappers, which cannot be built without a model."""
    return {name: path for name, path in DETECTORS.list_entries().items() if not is_wrapper_detector(path)}


def resolve_data_root(path: str | os.PathLike[str] | None) -> Path:
    """Return `path`, else $HARNESS_DATA, else ./data."""
    return Path(path or os.environ.get("HARNESS_DATA") or "data").expanduser()


def get_entry_name(path: Path | str) -> str:
    return normalize_name(Path(path).stem)


def normalize_name(name: str) -> str:
    return name.replace("_", "-").lower()


@dataclass(frozen=True)
class Catalog:
    kind: str
    suffixes: tuple[str, ...]

    def list_entries(self, skip: Path | None = None) -> dict[str, Path]:
        """Return each entry's file by name, except `skip`. The working directory shadows shipped entries."""
        entries: dict[str, Path] = {}
        for directory in (_SHIPPED / f"{self.kind}s", Path(f"{self.kind}s")):
            local_entries: dict[str, Path] = {}
            for path in sorted(directory.glob("[!._]*")):
                if not (self.is_path(path.name) and path.is_file()) or (skip and path.samefile(skip)):
                    continue
                if (duplicate := local_entries.setdefault(get_entry_name(path), path)) != path:
                    raise HarnessError(f"{duplicate} and {path} have the same name; rename one")
            entries |= local_entries
        return dict(sorted(entries.items()))

    def is_path(self, name: str) -> bool:
        return name.lower().endswith(self.suffixes)

    def find_path(self, name: str, skip: Path | None = None) -> Path:
        """Return the file of the entry `name`, which may also be a path."""
        name = name.replace("\\", "/")
        if self.is_path(name) and Path(name).is_file():
            return Path(name)
        entries = self.list_entries(skip)
        if self.is_path(name):
            if os.path.lexists(name):
                raise HarnessError(f"{name}: {describe_non_file(Path(name))}")
            raise HarnessError(f"no such file: {name}; {format_suggestion(get_entry_name(name), entries)}")
        if (key := normalize_name(name)) not in entries:
            raise HarnessError(f"unknown {self.kind} '{name}'; {format_suggestion(name, entries)}")
        return entries[key]


DETECTORS = Catalog("detector", (".py",))
DATASETS = Catalog("dataset", (".yaml", ".yml"))
PROTOCOLS = Catalog("protocol", (".yaml", ".yml"))


def validate_output_directories(data_root: Path | None, *directories: Path) -> None:
    """Raise if one of the built-in output `directories`, such as `runs/`, is inside the data root."""
    for directory in directories:
        _reject_data_root(
            directory,
            resolve_data_root(data_root),
            "work in a directory outside it, or use a dedicated data root",
        )


def validate_output_path(data_root: Path | None, path: Path) -> None:
    """Raise if the user-specified output `path` is inside the data root (None means the default root)."""
    _reject_data_root(path.expanduser(), resolve_data_root(data_root), "choose a path outside it")


def list_data_directories(data_root: Path) -> list[Path]:
    """Return the resolved directories that hold data, including the targets of symlinks in `data_root`.

    If the working directory is inside the root, as with `--data-root .`, return only dataset directories.
    """
    if data_root.is_dir() and Path.cwd().is_relative_to(data_root.resolve()):
        cards = DATASETS.list_entries()
        return [path.resolve() for path in data_root.iterdir() if normalize_name(path.name) in cards]
    links: list[Path] = []
    with suppress(OSError):
        links += [path for path in data_root.iterdir() if path.is_symlink() and path.is_dir()]
    return [path.resolve() for path in (data_root, *links)]


def _reject_data_root(path: Path, data_root: Path, hint: str) -> None:
    if any(map(path.resolve().is_relative_to, list_data_directories(data_root))):
        raise HarnessError(
            f"{path.absolute()} is inside the data root ({data_root}), where nothing is written; {hint}"
        )
