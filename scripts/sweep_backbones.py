"""Take a training step with tripinet and timm-seg on the smallest model of each timm family.

    nice python scripts/sweep_backbones.py [FAMILY...]

Nothing is downloaded. Results are saved after each family, and a second run resumes from them.
The exit status is 1 if a family passes `check` and then fails, or fewer than 90% work.
"""

import json
import multiprocessing
import resource
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import click
import timm
import torch

from harness import HarnessError
from harness.config.catalog import DETECTORS
from harness.inference.predictor import compute_loss
from harness.inference.registry import DetectorFile
from harness.utils.filesystem import write_text

DETECTOR_NAMES = ("tripinet", "timm-seg")
IMAGE_SIZE = 40  # small, and a multiple of few strides
WORKS, REFUSED, FAILED = "works", "refused", "failed"


def find_smallest_model(family: str) -> str:
    """Return the model of `family` with the fewest parameters, excluding timm's test models."""

    def count_parameters(name: str) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name).parameters())

    return min(timm.list_models(module=family, exclude_filters="test_*"), key=count_parameters)


def run_training_step(detector_name: str, backbone: str) -> None:
    """Train for one step, and predict. Only `check` may raise HarnessError."""
    detector_class = DetectorFile(DETECTORS.find_path(detector_name)).load_class()
    options = {"backbone": backbone, "pretrained": False}
    detector_class.check(IMAGE_SIZE, **options)
    torch.manual_seed(0)
    try:
        detector = detector_class(**options)
    except HarnessError as error:
        raise AssertionError(f"rejected only after its check: {error}") from error
    images, masks = torch.rand(2, 3, IMAGE_SIZE, IMAGE_SIZE), torch.zeros(2, 1, IMAGE_SIZE, IMAGE_SIZE)
    masks[..., 8:24, 12:] = 1
    pending = {parameter: name for name, parameter in detector.named_parameters() if parameter.requires_grad}

    def apply_gradient(parameter: torch.nn.Parameter) -> None:  # frees each gradient early, to save memory
        assert parameter.grad is not None
        assert parameter.grad.sum().isfinite(), f"the gradient of {pending[parameter]} is not finite"
        parameter.data.sub_(torch.clamp_(parameter.grad, -1, 1), alpha=1e-5)
        parameter.grad = None
        del pending[parameter]

    for parameter in pending:
        parameter.register_post_accumulate_grad_hook(apply_gradient)
    compute_loss(detector, images, masks).backward()
    assert not pending, f"no gradient reaches {next(iter(pending.values()))}"
    with torch.no_grad():
        logits = detector.eval()(images[:1, :, :33, :39])
    assert logits.shape == (1, 1, 33, 39), f"the logits have the shape {tuple(logits.shape)}"
    assert logits.isfinite().all(), "the logits are not finite"


def check_backbone(backbone: str) -> dict[str, str]:
    for name in DETECTOR_NAMES:
        try:
            run_training_step(name, backbone)
        except HarnessError as error:
            return {"outcome": REFUSED, "reason": f"{name}: {error}"}
        except Exception as error:
            return {"outcome": FAILED, "reason": f"{name}: {error!r:.300}"}
    return {"outcome": WORKS, "reason": ""}


def check_in_subprocess(backbone: str, memory: float) -> dict[str, str]:
    """Run `check_backbone` in a subprocess limited to `memory` GiB, whose crash does not end the sweep."""
    limit = (resource.RLIMIT_DATA, (int(memory * 2**30),) * 2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), resource.setrlimit, limit) as pool:
        try:
            return pool.submit(check_backbone, backbone).result()
        except BrokenExecutor:
            return {"outcome": FAILED, "reason": "the subprocess crashed"}


@click.command(help=__doc__)
@click.argument("families", nargs=-1, type=click.Choice(timm.list_modules()), metavar="[FAMILY]...")
@click.option("--results", type=Path, default=f"runs/backbones-{timm.__version__}.json", show_default=True)
@click.option("--memory", default=10.0, show_default=True, help="Memory limit per family, in GiB.")
@click.option("--again", is_flag=True, help="Retry the families that already have a result.")
def main(families: tuple[str, ...], results: Path, memory: float, again: bool) -> None:
    rows: dict[str, dict[str, str]] = json.loads(results.read_bytes()) if results.exists() else {}
    selected = families or timm.list_modules()
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    run_training_step(
        DETECTOR_NAMES[0], "test_resnet"
    )  # torch imports much on first use; let each process inherit that
    for family in selected:
        row = rows.setdefault(family, {})
        if again or "outcome" not in row:
            row["model"] = row.get("model") or find_smallest_model(family)
            row |= check_in_subprocess(row["model"], memory)
            write_text(results, json.dumps(rows, indent=1) + "\n")
        click.echo(f"{family:28}{row['model']:44}{row['outcome']} {row['reason']}".rstrip())
    outcomes = [rows[family]["outcome"] for family in selected]
    counts = ", ".join(f"{outcome}: {outcomes.count(outcome)}" for outcome in (WORKS, REFUSED, FAILED))
    click.echo(f"{len(selected)} families of timm {timm.__version__}; {counts}")
    sys.exit(FAILED in outcomes or outcomes.count(WORKS) < 0.9 * len(selected))


if __name__ == "__main__":
    main()
