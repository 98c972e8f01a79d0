"""`harness score` and `predict`."""

import csv
import json
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from harness.cli.checkpoints import row_options
from harness.cli.data import forged_option, max_value_option, orientation_option
from harness.cli.options import (
    data_root_option,
    device_option,
    json_option,
    set_option,
    skip_missing_option,
)

_PATH = click.Path(path_type=Path)


@click.command("score")
@click.argument("maps", type=_PATH, required=False)
@click.option("--masks", type=_PATH, metavar="DIR", help="Score against this mask directory.")
@click.option("--dataset", metavar="NAME", help="Score against a card, a directory or a file of pairs.")
@click.option(
    "--protocol", metavar="NAME", help="Score on this protocol's splits, and add a leaderboard row."
)
@click.option("--label", metavar="TEXT", help="With --protocol: the label of the leaderboard row.")
@click.option("--list-images", is_flag=True, help="With --protocol: print the images to predict, as CSV.")
@click.option(
    "--export-images",
    type=_PATH,
    metavar="DIR",
    help="As --list-images, and export clean and attacked images.",
)
@click.option("--validation-maps", type=_PATH, metavar="DIR", help="Maps to select the threshold on.")
@click.option("--validation-masks", type=_PATH, metavar="DIR", help="Masks of the --validation-maps.")
@click.option("--threshold", type=float, help="A threshold that you chose on validation data.")
@click.option("--key", metavar="NAME", help="The map's array, in .npz files that hold several.")
@click.option("--image-key", metavar="NAME", help="The tool's own image-level score, in each .npz file.")
@click.option("--image-scores", type=_PATH, metavar="FILE", help="The same, as a CSV file of name,score.")
@click.option("--image-logits", is_flag=True, help="The image-level scores are logits: apply a sigmoid.")
@click.option(
    "--invert",
    type=click.Choice(["never", "best"]),
    default="never",
    help="best adds permuted scores, an oracle: per image, the better of the map and its inverse.",
)
@click.option("--logits", is_flag=True, help="The maps are logits: apply a sigmoid.")
@click.option(
    "--scale", type=float, help="The value that means probability 1.  [default: 255, 65535 or 1, by type]"
)
@click.option("--resize", is_flag=True, help="Resize maps that have their masks' aspect ratio.")
@click.option("--stretch", is_flag=True, help="Resize maps of any aspect ratio to their masks.")
@click.option("--padded", is_flag=True, help="Crop padding from the bottom and right of the maps.")
@click.option("--enlarged", is_flag=True, help="With --padded: small images were enlarged to fit first.")
@click.option(
    "--map-orientation",
    type=click.Choice(["exif", "stored"]),
    help="Whether the tool applied the images' EXIF orientation, or used their stored pixels.",
)
@click.option("--pattern", metavar="TEXT", help="The maps' file names, with * for the image's: 'out_*.png'.")
@forged_option
@orientation_option
@max_value_option
@click.option("--partial", is_flag=True, help="Skip the images that have no map.")
@set_option
@data_root_option
@skip_missing_option
@json_option("Print the scores, or the list, as JSON.")
def score_command(
    maps: Path | None, list_images: bool, export_images: Path | None, as_json: bool, **options: Any
) -> None:
    """Score the directory MAPS of any tool's predictions: 8- or 16-bit images, .npy or .npz.

    High values mean forged. The ground truth comes from --masks, --dataset or --protocol.
    """
    from harness.workflows.scoring.api import score_request
    from harness.workflows.scoring.request import ScoreRequest

    if list_images or export_images:
        if maps or not options["protocol"]:
            raise click.UsageError("--list-images and --export-images take --protocol, and no MAPS")
        _print_image_list(options, export_images, as_json)
        return
    if maps is None:
        raise click.UsageError("Missing argument 'MAPS'.")
    report = score_request(ScoreRequest(maps, **options))
    click.echo(json.dumps(report) if as_json else _format_scores(report))


def _format_scores(report: dict[str, Any]) -> str:
    if "leaderboard" not in report:
        from harness.workflows.scoring.api import format_report

        return format_report(report)
    from harness.artifacts.record import read_record
    from harness.reporting.page import format_summary

    page = Path(report["leaderboard"])
    return "\n".join(
        [
            "",
            format_summary(read_record(page.with_suffix(".json"))),
            "",
            *report["notes"],
            f"Leaderboard: {page}",
        ]
    )


def _print_image_list(options: dict[str, Any], export_directory: Path | None, as_json: bool) -> None:
    from harness.config.catalog import validate_output_path
    from harness.runner.plan import make_plan
    from harness.runner.preparation import prepare_data
    from harness.utils.logging import logger
    from harness.workflows.scoring.leaderboard import list_required_images

    if export_directory:
        validate_output_path(options["data_root"], export_directory)
    plan = make_plan(options["protocol"], options["overrides"])
    data = prepare_data(plan, options["data_root"], skip_missing=options["skip_missing"])
    rows = list_required_images(data, export_directory)
    if not export_directory and any(stage.attacks for stage in data.plan.protocol.stages.values()):
        logger.info("Attacked images are not listed, as they are not files yet; --export-images writes them.")
    if as_json:
        click.echo(json.dumps(rows))
        return
    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


@click.command("predict")
@click.argument("job", metavar="JOB|DETECTOR")
@click.argument("pictures", nargs=-1, type=click.Path(path_type=Path, readable=False))
@click.option(
    "--out",
    type=_PATH,
    metavar="DIR",
    help="The directory for maps/, masks/ and overlays/.  [default: runs/predictions/JOB]",
)
@click.option(
    "--threshold",
    type=float,
    help="Flag probabilities above this.  [default: the validation threshold, else 0.5]",
)
@row_options
@max_value_option
@device_option
@json_option("Print each image's results as JSON.")
def predict_command(
    job: str,
    pictures: tuple[Path, ...],
    out: Path | None,
    threshold: float | None,
    max_value: int | None,
    device: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write probability maps, masks and overlays for images.

    JOB is a finished job's directory, or a prefix of its name in runs/jobs. This executes the code stored in
    it, so use only jobs that you trust. DETECTOR is a name or a Python file, and needs --checkpoint unless it
    is training-free. PICTURES are image files or directories.
    """
    from harness.runner.rows import RowRequest
    from harness.workflows.prediction import predict_images

    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: click.echo(message, err=True)
        result = predict_images(RowRequest(job, **settings), pictures, out, threshold, device, max_value)
    source = result.source
    if as_json:
        summary = {
            "job": source.job and str(source.job.path),
            "detector": source.detector,
            "size": source.inference.size,
            "mode": source.inference.mode,
        }
        lists = {"pictures": list(map(asdict, result.rows)), "problems": list(map(asdict, result.issues))}
        click.echo(
            json.dumps(summary | {"threshold": result.threshold, "out": str(result.output_directory)} | lists)
        )
    elif result.rows:
        origin = source.threshold_origin if threshold is None else "as given"
        click.echo(f"{source.name}: threshold {result.threshold:g}, {origin}")
        click.echo(f"Inference: {source.inference_summary}\n\nFlagged  Picture")
        for row in result.rows:
            click.echo(f"{row.flagged:7.1%}  {click.format_filename(row.picture)}")
        click.echo(f"\nMaps, masks and overlays: {result.output_directory}")
    result.raise_for_issues()
