"""Run the checks on a detector, in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from traceback import format_exc
from typing import Literal

from harness.inference.device import seed_everything
from harness.inference.precision import enforce_float32
from harness.workflows.verification import image_head, inputs, outputs, training
from harness.workflows.verification.subject import CheckSkipped, DetectorUnderTest, UnsupportedSetting

# Each check and its prerequisites. The order matters: the optimizer steps of `gradients` make
# zero-initialized gates and heads nonzero, so that later checks cover the layers before them.
CHECKS: dict[str, tuple[Callable[[DetectorUnderTest], str | None], tuple[str, ...]]] = {
    "build": (outputs.check_build, ()),
    "statements": (outputs.check_statements, ("build",)),
    "signatures": (inputs.check_signatures, ("build",)),
    "shapes": (outputs.check_shapes, ("signatures",)),
    "native": (outputs.check_native, ("shapes",)),
    "loss": (training.check_loss, ("shapes",)),
    "inputs": (inputs.check_inputs, ("loss",)),
    "padding": (inputs.check_padding, ("inputs",)),
    "gradients": (training.check_gradients, ("loss",)),
    "logits": (outputs.check_logits, ("loss",)),
    "image-head": (image_head.check_image_head, ("gradients",)),
    "batch": (outputs.check_batch, ("loss",)),
    "saving": (outputs.check_saving, ("shapes",)),
    "micro-batch": (training.check_micro_batch, ("loss",)),
    "bf16": (training.check_bf16, ("loss",)),
    "learning": (training.check_learning, ("logits",)),
}


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: Literal["passed", "failed", "skipped", "limited"]
    message: str
    traceback: str = ""


def verify_detector(subject: DetectorUnderTest, *, quick: bool = False) -> Iterator[CheckResult]:
    """Yield the result of each check. A check whose prerequisite failed is skipped."""
    root_causes: dict[str, str] = {}
    for name, (check, prerequisites) in CHECKS.items():
        if cause := next(filter(None, map(root_causes.get, prerequisites)), None):
            root_causes[name] = cause
            yield CheckResult(name, "skipped", f"fix {cause} first")
        elif quick and name == "learning":
            yield CheckResult(name, "skipped", "--quick")
        else:
            result = run_check(name, check, subject)
            if result.status == "failed":
                root_causes[name] = name
            yield result
    subject.discard_detector()


@enforce_float32()
def run_check(
    name: str, check: Callable[[DetectorUnderTest], str | None], subject: DetectorUnderTest
) -> CheckResult:
    seed_everything("verify", name)
    try:
        return CheckResult(name, "passed", check(subject) or "")
    except CheckSkipped as reason:
        return CheckResult(name, "skipped", str(reason))
    except UnsupportedSetting as reason:
        return CheckResult(name, "limited", str(reason), format_exc())
    except Exception as error:
        subject.discard_detector()  # its weights may be corrupt
        return CheckResult(name, "failed", subject.file.format_exception(error), format_exc())
