"""Device selection, memory layout, autocast, deterministic algorithms and seeding."""

import ctypes
import os
import platform
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np
import torch

from harness.config.training import Precision
from harness.detector import Detector
from harness.errors import HarnessError
from harness.utils.hashing import hash_json

_WORKSPACE_VARIABLE, _DETERMINISTIC_WORKSPACES = "CUBLAS_WORKSPACE_CONFIG", (":4096:8", ":16:8")
_NO_ALGORITHM = r"([^:\n]+?) does not have a deterministic implementation"
_LATE_WORKSPACE = "is not deterministic because it uses CuBLAS"
_WARNING_PATTERN = f".*({_NO_ALGORITHM}|{_LATE_WORKSPACE}|defaults to a non-deterministic algorithm)"


def choose_device(name: str | None = None) -> torch.device:
    """Return the device called `name`. The default is the first available of CUDA, MPS and the CPU."""
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    requested = {None: available[0], "cuda": "cuda:0"}.get(name, name)
    if requested not in available:
        raise HarnessError(f"there is no device '{name}'; expected one of {', '.join(available)}")
    return torch.device(requested)


def configure_process(device: torch.device) -> None:
    """Apply the process-wide performance settings for `device`."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
    elif platform.libc_ver()[0] == "glibc":
        # glibc returns large blocks to the kernel, so each step would page-fault on its activations.
        mmap_max, trim_threshold = -4, -1
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def describe_device(device: torch.device, precision: Precision = "auto") -> str:
    """Name `device` and the floating-point type that `precision` resolves to on it."""
    type_name = resolve_precision(device, precision).replace("fp32", "float32")
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, {type_name}"
    if device.type == "cpu":
        return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads), {type_name}"
    return f"{device.type.upper()}, {type_name}"


def move_to_device(detector: Detector, device: torch.device) -> Detector:
    detector.to(device)
    if device.type == "cuda":
        convert_to_channels_last(detector)
    return detector


def convert_to_channels_last(detector: Detector) -> None:
    for parameter in detector.parameters():
        if parameter.dim() == 4:  # Module.to would raise for a 5-D parameter
            parameter.data = parameter.data.to(memory_format=torch.channels_last)


def resolve_precision(device: torch.device, precision: Precision) -> Precision:
    if precision != "auto":
        return precision
    return "bf16" if _has_bf16(device) else "fp32"


def autocast(device: torch.device, precision: Precision = "auto") -> AbstractContextManager[object]:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(resolve_precision(device, precision))
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


def _has_bf16(device: torch.device) -> bool:
    # Older GPUs emulate bfloat16, more slowly than they run float32.
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def enable_deterministic_algorithms(*, strict: bool) -> Iterator[None]:
    """Enable deterministic algorithms. With `strict`, an operation that has none raises.

    `strict` also affects results: only then does attention use its deterministic backward pass.
    """
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", _WARNING_PATTERN)
        if (workspace := os.environ.get(_WORKSPACE_VARIABLE)) not in _DETERMINISTIC_WORKSPACES:
            os.environ[_WORKSPACE_VARIABLE] = _DETERMINISTIC_WORKSPACES[0]
            stack.callback(os.environ.update, {} if workspace is None else {_WORKSPACE_VARIABLE: workspace})
            stack.callback(os.environ.pop, _WORKSPACE_VARIABLE)
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = False
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True, warn_only=not strict)
        yield


def is_strictly_deterministic() -> bool:
    return torch.get_deterministic_debug_mode() == 2  # enabled, and not warn-only


def describe_nondeterminism(error: Exception) -> str | None:
    """Return why torch cannot be deterministic; None if `error` has another cause."""
    if match := re.search(_NO_ALGORITHM, str(error)):
        return f"torch has no deterministic {match[1].strip()}"
    return f"CUDA had started before {_WORKSPACE_VARIABLE} was set" if _LATE_WORKSPACE in str(error) else None


@contextmanager
def preserve_rng_states() -> Iterator[None]:
    """Restore the Python, NumPy and torch generators on exit. Of the GPUs, only the current one's."""
    gpu_indices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(gpu_indices, device_type="cuda"))
        yield


def seed_everything(*key: object) -> None:
    """Seed the Python, NumPy and torch generators from a hash of `key`, such as (seed, epoch, step)."""
    seed = int(hash_json(key)[:8], 16)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
