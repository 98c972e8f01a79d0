"""Read checkpoints that other programs wrote, without running code, and load them strictly."""

import argparse
import re
import tarfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any
from zipfile import ZipFile, is_zipfile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from harness.detector import Detector
from harness.errors import HarnessError
from harness.inference.released import describe_failed_download, list_checkpoint_files

type StateDict = dict[str, Tensor]

_MODEL_ENTRIES = {"model", "state_dict", "model_state_dict", "model_state", "net", "network", "weights"}
_AVERAGED_ENTRY = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)
_OTHER_ARCHIVE_HEADERS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!")
_LEGACY_MAGIC_NUMBER = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_MAX_LISTED_TENSORS = 5
NON_FINITE = "NaN or infinite"


def load_checkpoint(detector: Detector, path: Path) -> None:
    """Load the weights at `path` into `detector`, or raise HarnessError and leave it unchanged.

    `path` is a safetensors file, a state dict, a training checkpoint that nests one, a job directory, or a
    directory of several files. Keys other than the detector's pass through its `convert_state_dict`.
    """
    expected_tensors = detector.state_dict()
    expected_names = dict(zip(_strip_wrapper_prefixes(expected_tensors), expected_tensors, strict=True))
    tensors, is_lightning = _read_path(path.expanduser())
    # A LightningModule holds the detector as an attribute, whose name starts every key.
    if is_lightning and (unprefixed := _strip_common_prefix(tensors)).keys() == expected_names.keys():
        tensors = unprefixed
    if tensors.keys() <= expected_names.keys():
        renamed = {expected_names[name]: tensor for name, tensor in tensors.items()}
        is_own_format = _add_implied_tensors(renamed, expected_tensors).keys() == expected_tensors.keys()
    else:
        renamed, is_own_format = tensors, False
    tensors = _add_implied_tensors(
        renamed if is_own_format else _convert(detector, tensors, path), expected_tensors
    )
    if problems := _list_mismatches(tensors, expected_tensors):
        summary = f"{path} does not match {_get_title(detector)}; check the detector and its options"
        raise HarnessError("\n  ".join([summary, *problems]))
    detector.load_state_dict(tensors)


def _get_title(detector: Detector) -> str:
    return detector.title or type(detector).__name__


def _convert(detector: Detector, tensors: StateDict, path: Path) -> StateDict:
    try:
        return detector.convert_state_dict(dict(tensors))
    except KeyError as error:
        raise HarnessError(
            f"{path} does not match {_get_title(detector)}: the tensor {error} is missing or unexpected"
        ) from error
    except (ValueError, IndexError, RuntimeError) as error:
        raise HarnessError(f"{path} cannot be converted for {_get_title(detector)}: {error}") from error


def _add_implied_tensors(tensors: StateDict, expected_tensors: StateDict) -> StateDict:
    """Add what writers may omit: batch-norm step counters, and further names of a tied tensor."""

    def get_identity(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride()

    loaded = {
        get_identity(expected): tensors[name]
        for name, expected in expected_tensors.items()
        if name in tensors
    }
    implied = {
        name: loaded.get(get_identity(expected), expected)
        for name, expected in expected_tensors.items()
        if get_identity(expected) in loaded or name.rpartition(".")[2] == "num_batches_tracked"
    }
    return implied | tensors


def _list_mismatches(tensors: StateDict, expected_tensors: StateDict) -> list[str]:
    problems: dict[str, list[str]] = {
        "missing": [name for name in expected_tensors if name not in tensors],
        "unexpected": [name for name in tensors if name not in expected_tensors],
        "wrong shape": [],
        "wrong type": [],
        NON_FINITE: [],
    }
    for name, expected in expected_tensors.items():
        if (tensor := tensors.get(name)) is None:
            continue
        if tensor.shape != expected.shape:
            problems["wrong shape"].append(
                f"{name} is {tuple(tensor.shape)}, expected {tuple(expected.shape)}"
            )
        elif expected.is_floating_point() and not tensor.is_floating_point():
            problems["wrong type"].append(f"{name} is {tensor.dtype}, expected {expected.dtype}")
        elif not (tensor.is_meta or _is_finite(tensor.to(expected.dtype), expected)):
            problems[NON_FINITE].append(name)
    return [f"{kind}: {_format_names(names)}" for kind, names in problems.items() if names]


def _is_finite(tensor: Tensor, expected: Tensor) -> bool:
    """An infinity that the detector itself holds, as in an attention mask, is accepted."""
    is_finite = tensor.isfinite()
    return bool(is_finite.all() or (not expected.is_meta and (is_finite | (tensor == expected.cpu())).all()))


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_TENSORS
    return "; ".join(names[:_MAX_LISTED_TENSORS]) + (
        f"; and {omitted_count} more" if omitted_count > 0 else ""
    )


def _read_path(path: Path) -> tuple[StateDict, bool]:
    """Return the tensors at `path`, and whether Lightning wrote them."""
    files = list_checkpoint_files(path)
    if len(files) == 1:
        checkpoint = _read_file(files[0])
        return _select_state_dict(checkpoint, files[0]), "pytorch-lightning_version" in checkpoint
    tensors: StateDict = {}
    files_by_keys: dict[frozenset[str], Path] = {}
    files_by_stem: dict[str, Path] = {}
    for file in files:
        state_dict = _select_state_dict(_read_file(file), file)
        for other in (
            files_by_stem.setdefault(file.stem, file),
            files_by_keys.setdefault(frozenset(state_dict), file),
        ):
            if other != file:
                raise HarnessError(f"{path} has several checkpoints, such as {other} and {file}; name one")
        tensors |= {f"{file.stem}/{name}": tensor for name, tensor in state_dict.items()}
    return tensors, False


def _read_file(path: Path) -> Mapping[Any, Any]:
    if description := describe_failed_download(path):
        raise HarnessError(f"{path} {description}; download the checkpoint again")
    with path.open("rb") as file:
        header = file.read(9)
    if header[4:] == b"\0\0\0\0{":  # the 64-bit length of a JSON header, then its first character
        try:
            return load_file(path)
        except SafetensorError as error:
            raise HarnessError(f"{path} is truncated or corrupt ({error}); download it again") from error
    _reject_archive(path, header)
    try:
        with torch.serialization.safe_globals(_list_safe_globals()), warnings.catch_warnings(action="ignore"):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # unpickling arbitrary bytes raises many exception types
        raise HarnessError(f"{path} {_describe_load_error(path, error)}") from error
    if not isinstance(checkpoint, Mapping):
        raise HarnessError(f"{path} holds a {type(checkpoint).__name__}; expected a state dict")
    return checkpoint


def _reject_archive(path: Path, header: bytes) -> None:
    if header.startswith(b"PK") and is_zipfile(path):
        with ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in names:
            raise HarnessError(f"{path} is a TorchScript model; save its state_dict() with torch.save")
        is_archive = "data.pkl" not in names
    else:
        is_archive = header.startswith(_OTHER_ARCHIVE_HEADERS) or tarfile.is_tarfile(path)
    if is_archive:
        raise HarnessError(f"{path} is an archive, not a checkpoint; extract it and name the file inside")


def _list_safe_globals() -> list[Any]:
    """Return the data-only classes that training checkpoints hold, under every name that pickle gave them."""
    array_types = {"scalar": np.float64().__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
    path_types = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}
    return [
        *(argparse.Namespace, SimpleNamespace, torch.torch_version.TorchVersion, np.ndarray, np.dtype),
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"},
        *(
            (function, f"numpy.{module}.multiarray.{name}")
            for name, function in array_types.items()
            for module in ("core", "_core")
        ),
        *(
            (path_type, f"{module}.{prefix}{name}")
            for name, path_type in path_types.items()
            for module in ("pathlib", "pathlib._local")
            for prefix in ("", "Pure")
        ),
    ]


def _describe_load_error(path: Path, error: Exception) -> str:
    if path.suffix.lower() == ".onnx":
        return "is an ONNX graph; pass it as the option 'file' of the detector onnx"
    if "not in the zipfile format" in str(error) and _LEGACY_MAGIC_NUMBER in _read_pickle_start(path)[:32]:
        return (
            "has the format of PyTorch before 1.6, which this PyTorch cannot load without running code. "
            f"If you trust the file, convert it: {_format_conversion(path)}"
        )
    refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, UnpicklingError) else None
    if refused is None:
        return "is truncated, corrupt or not a PyTorch or safetensors checkpoint; download it again"
    is_model = b"_modules" in _read_pickle_start(path)
    content = f"a whole pickled model ({refused[1]})" if is_model else f"a pickled {refused[1]}"
    return (
        f"holds {content}, and unpickling that could run code. If you trust the file, load it in its own "
        "environment and save only the model's state_dict() with torch.save"
    )


def _format_conversion(path: Path, subscript: str = "") -> str:
    return f"torch.save(torch.load({str(path)!r}, 'cpu', weights_only=False){subscript}, 'weights.pth')"


def _read_pickle_start(path: Path) -> bytes:
    byte_count = 1 << 20
    if not is_zipfile(path):
        with path.open("rb") as file:
            return file.read(byte_count)
    with ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return archive.read(name)[:byte_count]


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and bool(value)
        and all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in value.items())
    )


def _iterate_state_dicts(
    value: Any, keys: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], StateDict]]:
    """Yield each state dict in the top two levels of `value`, with the keys that lead to it."""
    if _is_state_dict(value):
        yield keys, _strip_wrapper_prefixes(value)
    elif isinstance(value, Mapping) and len(keys) < 2:
        for key, entry in value.items():
            yield from _iterate_state_dicts(entry, (*keys, key))


def _select_state_dict(checkpoint: Mapping[Any, Any], path: Path) -> StateDict:
    """Return the model's weights in `checkpoint`. Raise if another entry could equally be meant."""
    candidates = dict(_iterate_state_dicts(checkpoint))
    if not candidates:
        entries = _format_names(list(map(str, checkpoint)))
        raise HarnessError(f"{path} holds no state dict; its entries are: {entries or 'none'}")
    model_keys = [keys for keys in candidates if set(keys) <= _MODEL_ENTRIES] or list(candidates)
    selected = candidates[model_keys[0]]
    alternatives = [
        keys
        for keys, tensors in candidates.items()
        if keys in model_keys or tensors.keys() == selected.keys() or _AVERAGED_ENTRY.search(str(keys))
        if not _are_equal(tensors, selected)
    ]
    alternatives += [  # averaged weights that are stored as a list
        (key,)
        for key, entry in checkpoint.items()
        if _AVERAGED_ENTRY.search(str(key)) and isinstance(entry, Mapping) and entry.get("shadow_params")
    ]
    if alternatives:
        subscripts = ["".join(f"[{key!r}]" for key in keys) for keys in (model_keys[0], *alternatives)]
        raise HarnessError(
            f"{path} holds several sets of weights, which would score differently: {', '.join(subscripts)}. "
            f"Save the one to use, and name that file. If you trust the checkpoint: "
            f"{_format_conversion(path, subscripts[0])}"
        )
    return selected


def _are_equal(first: StateDict, second: StateDict) -> bool:
    return first is second or (
        first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
    )


def _strip_wrapper_prefixes(tensors: Mapping[str, Tensor]) -> StateDict:
    """Remove what `torch.compile` and `DistributedDataParallel` add to keys."""
    stripped = {re.sub(r"(?<![^.])_orig_mod\.", "", name): tensor for name, tensor in tensors.items()}
    while stripped and all(name.startswith("module.") for name in stripped):
        stripped = _strip_common_prefix(stripped)
    return stripped


def _strip_common_prefix(tensors: StateDict) -> StateDict:
    if len({name.partition(".")[0] for name in tensors}) > 1:
        return tensors
    return {name.partition(".")[2]: tensor for name, tensor in tensors.items()}
