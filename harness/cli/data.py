"""`harness data check`, `audit`, `split`, `preview` and `make`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.options import (
    data_root_option,
    json_option,
    set_option,
    skip_missing_option,
)
from harness.errors import HarnessError
from harness.utils.limits import MAX_PIXEL_VALUE

masks_option = click.option("--masks", metavar="DIR", help="The masks, if NAME is an image directory.")
forged_option = click.option(
    "--forged",
    metavar="COLOUR",
    help="The forged colour in custom masks: white, black, red, green, blue, not-blue or not-black.",
)
orientation_option = click.option(
    "--orientation",
    type=click.Choice(["exif", "stored"]),
    help="Whether images and masks with different EXIF orientations match as displayed or as stored.",
)
max_value_option = click.option(
    "--max-value",
    type=click.IntRange(1, MAX_PIXEL_VALUE),
    metavar="N",
    help="The value of white in images with more than 8 bits per channel, such as 4095 for 12 bits.",
)
if TYPE_CHECKING:
    from harness.data.inspection import Inspection

_MAX_LISTED_VALUES = 12
_LIST_OPTIONS = ("kinds", "shapes", "areas")


@click.command("check")
@click.argument("name")
@masks_option
@forged_option
@orientation_option
@max_value_option
@data_root_option
@json_option("Print the counts and problems as JSON.")
def check_command(name: str, data_root: Path, as_json: bool, **settings: Any) -> None:
    """Pair, decode and count a dataset, and list all of its problems.

    NAME is a dataset card, a directory, or a file of pairs. Exits with status 2 if there are problems.
    """
    from harness.workflows.datasets import inspect_datasets

    inspections, _ = inspect_datasets([name], settings, data_root, authentic=True)
    for inspection in inspections:
        _print_inspection(inspection, as_json)
    if any(inspection.issues for inspection in inspections):
        sys.exit(2)


def _print_inspection(inspection: "Inspection", as_json: bool) -> None:
    from harness.data.sample import DataError
    from harness.data.sources.custom import LAYOUTS_DESCRIPTION

    if inspection.is_unlabelled_directory:
        raise HarnessError(
            f"no masks were recognised: {inspection.name} should hold {LAYOUTS_DESCRIPTION}; or give --masks"
        )
    counts = {"forged": len(inspection.forged), "authentic": len(inspection.samples) - len(inspection.forged)}
    if as_json:
        details = {"attributes": inspection.attributes, "notes": inspection.notes}
        problems = [asdict(issue) for issue in inspection.issues]
        click.echo(json.dumps({"dataset": inspection.name, **counts, "problems": problems, **details}))
    else:
        click.echo(
            f"{inspection.title}: {counts['forged']:,} forged and {counts['authentic']:,} authentic images"
        )
        for attribute, values in inspection.attributes.items():
            listing = ", ".join(f"{count:,} {value}" for value, count in values.items())
            if len(values) > _MAX_LISTED_VALUES:
                listing = f"{len(values):,} values"
            click.echo(f"  {attribute}: {listing}")
        for note in inspection.notes:
            click.echo(f"Note: {note}")
        click.echo(DataError(inspection.issues) if inspection.issues else "No problems")


@click.command("audit")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("--authentic", is_flag=True, help="Include the authentic images.")
@click.option("--files", "with_files", is_flag=True, help="List each group's files.")
@masks_option
@forged_option
@orientation_option
@max_value_option
@data_root_option
@json_option("Print the groups as JSON.")
def audit_command(
    names: tuple[str, ...],
    authentic: bool,
    with_files: bool,
    data_root: Path,
    as_json: bool,
    **settings: Any,
) -> None:
    """Find the images that share a source image, within and across datasets.

    Each NAME is a dataset card, a directory, or a file of pairs.
    """
    from tabulate import tabulate

    from harness.workflows.datasets import audit_datasets

    files, rows = audit_datasets(names, settings, data_root, authentic=authentic)
    if as_json:
        click.echo(json.dumps({"groups": files, "datasets": rows}))
        return
    for number, group in enumerate(files if with_files else [], 1):
        click.echo("\n  ".join([f"Group {number}:", *group]) + "\n")
    header = ["Dataset", "Images", "In a group", "Groups", "Largest", "Grouped with another dataset"]
    click.echo(tabulate([list(row.values()) for row in rows], header, disable_numparse=[0], intfmt=","))
    if files and not with_files:
        click.echo("\n--files lists the groups.")


@click.command("split")
@click.argument("protocol")
@set_option
@data_root_option
@skip_missing_option
@json_option("Print the sizes, manifests and leaks as JSON.")
def split_command(
    protocol: str, overrides: tuple[str, ...], data_root: Path, skip_missing: bool, as_json: bool
) -> None:
    """Write the split manifests of PROTOCOL (a name or a YAML file) and count leaks, without training."""
    from tabulate import tabulate

    from harness.workflows.datasets import summarize_splits

    splits, leaks = summarize_splits(protocol, overrides, data_root, skip_missing=skip_missing)
    tables = [tabulate(rows, "keys", disable_numparse=True, missingval="-") for rows in (splits, leaks)]
    click.echo(json.dumps({"splits": splits, "leaks": leaks}) if as_json else "\n\n".join(tables))


@click.command("preview")
@click.argument("protocol")
@click.option(
    "--out",
    "output_path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The PNG file to write.  [default: runs/galleries/NAME-preview.png]",
)
@click.option(
    "--count",
    "sample_count",
    type=click.IntRange(1, 256),
    default=12,
    show_default=True,
    help="The number of samples.",
)
@click.option("--stage", metavar="NAME", help="The stage.  [default: the first that trains]")
@click.option("--detector", metavar="NAME", help="The row, by label or detector.  [default: the first]")
@set_option
@data_root_option
@skip_missing_option
def preview_command(protocol: str, overrides: tuple[str, ...], data_root: Path, **options: Any) -> None:
    """Draw the first training samples of PROTOCOL, augmented as the detector sees them, with their masks."""
    from harness.workflows.preview import write_preview

    path, job = write_preview(protocol, overrides, data_root, **options)
    click.echo(f"{path}: {job}. In the masks, white is forged and grey is padding.")


@click.command("make")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--count", type=int, required=True, help="The number of forgeries.")
@click.option("--photos", metavar="CARD|DIR", help="The source images.  [default: 16 bundled images]")
@max_value_option
@click.option("--kinds", metavar="LIST", help="Any of splicing, copy-move, inpainting.  [default: all]")
@click.option(
    "--size", type=click.IntRange(16, 8192), default=256, show_default=True, help="The image size in pixels."
)
@click.option("--seed", type=int, help="The seed that selects images and regions.  [default: 0]")
@click.option(
    "--inpainter", metavar="NAME", help="telea, navier-stokes, exemplar, lama or mi-gan.  [default: telea]"
)
@click.option("--weights", metavar="FILE", help="An ONNX file for lama or mi-gan.  [default: from the hub]")
@click.option("--shapes", metavar="LIST", help="Hole shapes: circle, rectangle, irregular.  [default: all]")
@click.option("--areas", metavar="LIST", help="Hole areas, in percent of the image.  [default: 1,5,10]")
@click.option("--mark", metavar="NAME", help="Copy-move regions to mark: both or target.  [default: both]")
@click.option("--rotation", type=float, help="Maximum rotation of a paste, in degrees.  [default: 30]")
@click.option("--scale", type=float, help="Maximum scale factor of a paste.  [default: 1.25]")
@click.option(
    "--export-holes", is_flag=True, help="Write OUT/holed/ and OUT/masks/, for an external inpainter."
)
@click.option("--filled", metavar="DIR", help="Read the inpainted holes from an external tool's images.")
@click.option("--filled-by", metavar="NAME", help="The external tool's name, for the inpainter column.")
@click.option(
    "--workers", type=click.IntRange(1, 1024), metavar="N", help="Processes.  [default: up to one per core]"
)
@data_root_option
@json_option("Print the output directory and counts as JSON.")
def make_command(
    out: Path,
    size: int,
    export_holes: bool,
    workers: int | None,
    data_root: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Generate forgeries into the directory OUT, for `folder: OUT` in a protocol. Rerun it to resume."""
    from harness.config.data import GeneratorConfig
    from harness.config.validation import validate_node
    from harness.config.yaml_loader import Node
    from harness.workflows.datasets import generate_dataset

    if export_holes and any(options[key] for key in ("inpainter", "weights", "filled")):
        raise click.UsageError("--export-holes does not inpaint; omit --inpainter, --weights and --filled")
    nodes = {}
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        is_list = key in _LIST_OPTIONS and value is not None
        nodes[key] = Node(
            [Node(_parse_list_element(text), flag) for text in value.split(",")] if is_list else value, flag
        )
    settings = validate_node(GeneratorConfig, Node(nodes, "harness data make"))
    count, new_count, credit = generate_dataset(
        out, settings, size, data_root, workers, export_holes=export_holes
    )
    if as_json:
        summary = {"folder": str(out), "count": count, "new": new_count}
        click.echo(json.dumps(summary if export_holes else summary | {"credit": credit}))
    elif export_holes:
        click.echo(
            f"{out}: {count:,} holes ({new_count:,} new). Fill {out / 'holed'} where the masks are white."
        )
        click.echo("Then run this again with another OUT, and --filled DIR in place of --export-holes.")
    else:
        click.echo(f"{out}: {count:,} forgeries ({new_count:,} new). {credit}")
        click.echo(f"A protocol reads them by 'folder: {out}'.")


def _parse_list_element(text: str) -> str | float:
    try:
        return float(text.strip().removesuffix("%"))
    except ValueError:
        return text.strip()


@click.group("data", commands=[check_command, audit_command, split_command, preview_command, make_command])
def data_group() -> None:
    """Check, audit, split, preview and generate datasets."""
