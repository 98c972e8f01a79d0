"""Compile the training loss, and fall back where torch cannot compile it or be deterministic."""

import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.config.runtime import RuntimeConfig
from harness.data.batch import Inputs
from harness.detector import Detector, to_loss_terms
from harness.inference.device import describe_nondeterminism, enable_deterministic_algorithms
from harness.inference.memory import is_out_of_memory
from harness.training.checkpoint import ExecutionMode
from harness.utils.logging import logger

_BREAK_EVEN_PASSES = 2000  # an estimate: 60 s of compilation, against 30 ms saved per pass

Loss = tuple[Tensor, dict[str, Tensor]]  # the total and its named terms


class CompilationError(Exception):
    """A compiled step raised. Only an eager step can show whether the detector is the cause."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {str(cause).strip()}")


def should_compile(runtime: RuntimeConfig, device: torch.device, pass_count: int) -> bool:
    """Decide by the whole job's `pass_count`, so that resuming does not change the decision."""
    if runtime.compile != "auto":
        return runtime.compile == "always"
    return device.type == "cuda" and pass_count >= _BREAK_EVEN_PASSES


def compute_loss_terms(detector: Detector, images: Tensor, masks: Tensor, inputs: Inputs) -> Loss:
    """Return the total loss, and its terms detached, so that a compiled backward pass has one input."""
    total, terms = to_loss_terms(detector.loss(images, masks, **inputs))
    return total, {name: term.detach().clone() for name, term in terms.items()}


class CompiledLoss:
    """`detector.loss` under `torch.compile`. The detector is not wrapped, so its `state_dict` keys stay."""

    def __init__(self, detector: Detector, device: torch.device) -> None:
        def compute_loss(images: Tensor, masks: Tensor, inputs: Inputs) -> Loss:
            return compute_loss_terms(detector, images, masks, inputs)

        # `fallback_random` reproduces eager mode's dropout. Without `fullgraph`, torch would silently run
        # parts eagerly, or everything after too many recompilations.
        options: dict[str, Any] = {"triton.cudagraphs": device.type == "cuda", "fallback_random": True}
        with self.guard_step():
            self._function = torch.compile(compute_loss, fullgraph=True, dynamic=False, options=options)

    def __call__(self, images: Tensor, masks: Tensor, inputs: Inputs) -> Loss:
        if images.is_cuda:
            torch.compiler.cudagraph_mark_step_begin()
        return self._function(images, masks, inputs)

    @contextmanager
    def guard_step(self) -> Iterator[None]:
        """Convert errors to CompilationError. Enclose the backward pass too, which is compiled lazily."""
        from torch._functorch import config

        try:
            # Otherwise the backward pass of a detector's float32 layers is traced under autocast.
            with config.patch(backward_pass_autocast="off"):
                yield
        except Exception as error:
            raise CompilationError(error) from error


def clone_new_gradients(detector: nn.Module, cloned_parameters: set[Tensor]) -> None:
    """Move new gradients out of a CUDA graph's memory, which its next replay overwrites."""
    for parameter in detector.parameters():
        if parameter.grad is not None and parameter not in cloned_parameters:
            parameter.grad = parameter.grad.clone()
            cloned_parameters.add(parameter)


@contextmanager
def scope_compilation(compiled: bool) -> Iterator[None]:
    """On exit, free the graphs and reset torch's recompilation limit. The on-disk cache is kept."""
    try:
        yield
    except RuntimeError as error:
        if compiled and is_out_of_memory(error):  # graphs reserve memory that eager steps would reuse
            raise CompilationError(error) from error
        raise
    finally:
        if compiled:
            torch.compiler.reset()


@dataclass
class FallbackPolicy:
    """Retries training without `torch.compile`, or without deterministic algorithms, if they fail."""

    device: torch.device
    compiled: bool
    deterministic: bool
    nondeterminism_reason: str | None = None

    @contextmanager
    def catch_unsupported(self) -> Iterator[None]:
        """Wrap one attempt. If an error has a fallback, apply it and suppress the error, for a retry.

        Each attempt must rebuild the detector and resume from the checkpoint, which discards a partial step.
        """
        strict = self.deterministic and not self.nondeterminism_reason
        try:
            with enable_deterministic_algorithms(strict=True) if strict else nullcontext():
                yield
        except (CompilationError, RuntimeError) as error:
            if strict and (reason := describe_nondeterminism(error)):
                self.nondeterminism_reason = reason
                logger.info(f"continues, but is not exactly repeatable: {reason}")
            elif isinstance(error, CompilationError):
                self.compiled = False
                logger.debug(traceback.format_exc())
                reason = textwrap.shorten(" ".join(str(error).splitlines()[:2]), 200)
                logger.info(f"runs eagerly, as it failed when compiled: {reason}")
            else:
                raise

    def describe_execution(self, mode: ExecutionMode) -> dict[str, Any]:
        """Return the `compiled`, `deterministic` and `inexact` fields of job.json."""
        reason = self.deterministic and (self.nondeterminism_reason or self._find_inexact_reason(mode))
        if not reason:
            return {"compiled": mode.compiled, "deterministic": self.deterministic}
        if not self.nondeterminism_reason:
            logger.info(f"is not exactly repeatable: {reason}")
        return {"compiled": mode.compiled, "deterministic": False, "inexact": reason}

    def _find_inexact_reason(self, mode: ExecutionMode) -> str | None:
        if not mode.deterministic:
            return "it was begun without deterministic algorithms"
        if mode.compiled and mode.eager:
            return "it was compiled for only a part of its training"
        return "torch does not guarantee determinism on MPS" if self.device.type == "mps" else None
