"""Compute in IEEE float32, whatever precision the caller, a detector or the environment has selected.

torch stores the precision twice: in two legacy flags, and in a hierarchy of `fp32_precision` settings.
The legacy getters, which `torch.backends.cudnn.flags()` calls, raise `RuntimeError` if the two disagree.
So both are set, and both are restored.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# (backend, operation), parents first: a setting whose value is "none" inherits from its parent.
_PRECISION_KEYS = [
    ("generic", "all"),
    *((backend, name) for backend in ("cuda", "mkldnn") for name in ("all", "conv", "rnn", "matmul")),
]
_AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "mps")
_NVIDIA_TF32_VARIABLE = "NVIDIA_TF32_OVERRIDE"
_ONEDNN_MATH_MODE_VARIABLES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


@contextmanager
def enforce_float32() -> Iterator[None]:
    """Disable TF32, oneDNN's bfloat16 math mode and autocast. On exit, restore the caller's settings.

    Changes that the body makes to those settings are undone too. All but autocast are process-wide, so do
    not yield from a generator inside this context.
    """
    with _select_ieee_precision(), _suspend_autocast(), _override_library_variables():
        yield


@contextmanager
def _select_ieee_precision() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_preserve_precision_hierarchy())
        _set_hierarchy_to_ieee()  # first, so that the legacy flags are readable
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        stack.callback(setattr, torch.backends.cudnn, "allow_tf32", _get_legacy_cudnn_flag())
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        yield


def _set_hierarchy_to_ieee() -> None:
    for key in _PRECISION_KEYS:
        torch._C._set_fp32_precision_setter(*key, "ieee")


def _get_legacy_cudnn_flag() -> bool:
    """Return `cudnn.allow_tf32`. The hierarchy must be "ieee": the getter then raises if the flag is set."""
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        return True


@contextmanager
def _preserve_precision_hierarchy() -> Iterator[None]:
    """Restore every `fp32_precision` on exit. A setting that inherited its value still inherits it."""
    # The public attributes cannot do this: `mkldnn.fp32_precision` writes the generic setting.
    get_precision, set_precision = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    if hasattr(torch.backends, "_get_fp32_precision_state"):
        state = torch.backends._get_fp32_precision_state(*map(".".join, _PRECISION_KEYS))
        try:
            yield
        finally:
            torch.backends._set_fp32_precision_state(state)
        return
    # torch 2.11 exposes only the values after inheritance.
    resolved = {key: get_precision(*key) for key in _PRECISION_KEYS}
    try:
        yield
    finally:
        for key, precision in resolved.items():
            set_precision(*key, "none")
            if get_precision(*key) != precision:
                set_precision(*key, precision)


@contextmanager
def _suspend_autocast() -> Iterator[None]:
    """Run the body as if no autocast context were open.

    `torch.autocast(enabled=False)` is not enough. torch clears its cache of cast weights only when the
    outermost context exits, so training steps nested in it would all use the first step's weights.
    """
    with ExitStack() as stack:
        for device_type in _AUTOCAST_DEVICE_TYPES:
            stack.callback(torch.set_autocast_enabled, device_type, torch.is_autocast_enabled(device_type))
            torch.set_autocast_enabled(device_type, False)
        torch.autocast_increment_nesting()  # the depth has no getter
        for _ in range(torch.autocast_decrement_nesting()):
            torch.autocast_decrement_nesting()
            stack.callback(torch.autocast_increment_nesting)
        torch.clear_autocast_cache()
        yield


@contextmanager
def _override_library_variables() -> Iterator[None]:
    """Counter the environment variables that act below torch, and so take precedence over its settings."""
    with ExitStack() as stack:
        if (tf32_override := os.environ.get(_NVIDIA_TF32_VARIABLE, "0")) != "0":
            stack.callback(os.environ.update, {_NVIDIA_TF32_VARIABLE: tf32_override})
            os.environ[_NVIDIA_TF32_VARIABLE] = "0"
        # oneDNN reads its default math mode once per process, so it is bypassed instead.
        if any(
            os.environ.get(name, "").lower() not in ("", "strict") for name in _ONEDNN_MATH_MODE_VARIABLES
        ):
            stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        yield
