"""Expand a protocol into jobs, one per detector, stage and seed, and format the plan for `--dry-run`."""

import json
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tabulate import tabulate

from harness.artifacts.job_inputs import Job
from harness.config.catalog import PROTOCOLS, get_entry_name
from harness.config.data import DatasetConfig
from harness.config.evaluation import TRIVIAL_BASELINE_LABELS, EvaluationConfig
from harness.config.loader import load_protocol, merge_layers
from harness.config.protocol import DetectorConfig, Protocol
from harness.config.stage import StageConfig
from harness.config.training import TrainingConfig
from harness.config.validation import validate_node
from harness.config.yaml_loader import Node
from harness.errors import HarnessError
from harness.inference.registry import DetectorSpec
from harness.runner.rows import create_spec, get_section, resolve_inference
from harness.utils.hashing import hash_json


@dataclass(frozen=True)
class Plan:
    """`protocol` is what will run: the full protocol, without whatever needs the `missing` datasets."""

    name: str
    protocol_argument: str
    full_protocol: Protocol
    document: Node
    overrides: tuple[str, ...]
    is_partial: bool
    specs: list[DetectorSpec]
    protocol_labels: tuple[str, ...]  # the labels of all the protocol's rows
    missing: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return self.protocol.title or self.name

    @cached_property
    def protocol(self) -> Protocol:
        return self.full_protocol.without_datasets(self.missing) if self.missing else self.full_protocol

    @cached_property
    def jobs(self) -> list[Job]:
        return [
            job
            for spec in self.specs
            for seed in self.protocol.seeds[: 1 if spec.is_frozen else None]
            for job in _create_jobs(self.protocol, self.document, spec, seed)
        ]

    @cached_property
    def authentic_stages(self) -> set[str]:
        """The stages in which a row of the protocol sets `train.authentic`, whether or not it is selected."""
        rows = zip(self.full_protocol.detectors, self.document.value["detectors"].value, strict=True)
        return {
            job.stage
            for entry, node in rows
            for job in _create_jobs(self.protocol, self.document, create_spec(entry, node), seed=0)
            if job.training_config and job.training_config.authentic
        }


def make_plan(
    name: str, overrides: Sequence[str] = (), detectors: Sequence[str] = (), backbones: Sequence[str] = ()
) -> Plan:
    """Plan a protocol, given by name or path.

    `overrides` are the values of `--set`. `detectors` selects some of its rows or adds others.
    Each row that has the option `backbone` is repeated for each of `backbones`.
    """
    path = PROTOCOLS.find_path(name)
    plan = create_plan(get_entry_name(path), *load_protocol(path, overrides), detectors, backbones)
    return replace(plan, protocol_argument=name, overrides=tuple(overrides))


def create_plan(
    name: str,
    protocol: Protocol,
    document: Node,
    detectors: Sequence[str] = (),
    backbones: Sequence[str] = (),
) -> Plan:
    """Plan a loaded `protocol`, as `make_plan` does."""
    nodes = document.value["detectors"].value
    listed = [create_spec(entry, node) for entry, node in zip(protocol.detectors, nodes, strict=True)]
    _check_labels(listed)
    _check_tables(protocol, document, [spec.label for spec in listed])
    rows = [spec for query in dict.fromkeys(detectors) for spec in _select_rows(listed, query)] or listed
    if backbones:
        rows = _expand_backbones(rows, backbones, listed)
    _check_labels(list(dict.fromkeys(listed + rows)))
    is_partial = bool(detectors or backbones)
    specs, labels = list(dict.fromkeys(rows)), tuple(spec.label for spec in listed)
    protocol = protocol.model_copy(update={"score": _resolve_evaluation(protocol, document, listed)})
    plan = Plan(name, name, protocol, document, (), is_partial, specs, labels)
    assert plan.jobs  # creating them validates every training configuration
    return plan


def _resolve_evaluation(protocol: Protocol, document: Node, specs: list[DetectorSpec]) -> EvaluationConfig:
    """Return the protocol's `score`, with the defaults that follow from its stages and inference modes."""
    updates = {}
    jobs = [job for spec in specs for job in _create_jobs(protocol, document, spec, 0)]
    modes = {job.inference.mode for job in jobs if protocol.stages[job.stage].test_on}
    if "resize" not in modes or protocol.inference.mode not in (None, "resize"):
        updates["resolution"] = "original"  # for the trivial baselines too
    tested = [name for name, stage in protocol.stages.items() if stage.test_on]
    unvalidated = [name for name in tested if not protocol.list_validation_sets(name)]
    if unvalidated and protocol.score.threshold == "validation":
        if "threshold" in protocol.score.model_fields_set:
            raise HarnessError(
                f"{document.get_location(['score', 'threshold'])}: stage '{unvalidated[0]}' has no "
                "validation data to select a threshold on; give it 'val_on', or use the rule 'fixed'"
            )
        updates["threshold"] = "fixed"
    return protocol.score.model_copy(update=updates)


def _select_rows(specs: list[DetectorSpec], query: str) -> list[DetectorSpec]:
    """Return the rows with the label or the detector file `query`, or else a new ad hoc row."""
    if matches := [spec for spec in specs if spec.label == query]:
        return matches
    ad_hoc_spec = create_spec(DetectorConfig(name=query), Node({}, f"--detector {query}"))
    matches = [spec for spec in specs if spec.file.path.samefile(ad_hoc_spec.file.path)]
    return matches or [replace(ad_hoc_spec, cli_arguments=("--detector", query))]


def _expand_backbones(
    rows: list[DetectorSpec], backbones: Sequence[str], listed: list[DetectorSpec]
) -> list[DetectorSpec]:
    """Return each of `rows` on each backbone, without duplicates. A `listed` row keeps its label."""

    def hash_settings(row: DetectorSpec) -> str:
        parts = [
            part.to_python(keep_null=True)
            for part in (row.options, row.training_overrides, row.inference_overrides)
        ]
        return hash_json(str(row.file.path), parts, row.size, row.checkpoint)

    rows_by_settings = {hash_settings(row): row for row in listed}
    expanded_rows = []
    for row in rows:
        for backbone in backbones if "backbone" in row.file.get_option_types() and not row.checkpoint else ():
            location = f"--backbone {backbone}"
            options = Node(row.options.value | {"backbone": Node(backbone, location)}, location)
            values = row.options.to_python()
            other_options = [f"{key}: {json.dumps(values[key])}" for key in values if key != "backbone"]
            # Rows that override the training or inference settings differ only in their labels.
            has_overrides = row.training_overrides.value or row.inference_overrides.value or row.size
            title = row.label if has_overrides else row.file.title
            label = f"{title} ({', '.join([backbone, *other_options])})".replace('"', "")
            arguments = (*(row.cli_arguments or ("--detector", row.label)), "--backbone", backbone)
            new_row = replace(row, label=label, file=copy(row.file), options=options, cli_arguments=arguments)
            expanded_rows.append(rows_by_settings.setdefault(hash_settings(new_row), new_row))
    if not expanded_rows:
        raise HarnessError(
            "--backbone: no row takes the option 'backbone'; add --detector timm-seg or tripinet"
        )
    return expanded_rows


def _check_tables(protocol: Protocol, document: Node, labels: list[str]) -> None:
    for index, table in enumerate(protocol.tables):
        for label in table.detectors:
            if label not in labels:
                location, choices = document.get_location(["tables", index, "detectors"]), ", ".join(labels)
                raise HarnessError(f"{location}: no row is labelled '{label}'; choose from {choices}")


def _check_labels(specs: list[DetectorSpec]) -> None:
    labels = [spec.label for spec in specs]
    for index, spec in enumerate(specs):
        if spec.label in [*labels[:index], *TRIVIAL_BASELINE_LABELS]:
            raise HarnessError(
                f"{spec.options.location}: two rows are called '{spec.label}'; give one another label"
            )


def _create_jobs(protocol: Protocol, document: Node, spec: DetectorSpec, seed: int) -> list[Job]:
    jobs: dict[str, Job] = {}
    for name, stage in protocol.stages.items():
        stage_overrides = get_section(document.value["stages"].value[name], "train")
        settings = merge_layers([get_section(document, "train"), stage_overrides, spec.training_overrides])
        config = validate_node(TrainingConfig, settings, "train")
        training_config = config if stage.train_on and not spec.is_frozen else None
        parent = jobs[stage.parent] if stage.parent else None
        inference = (
            parent.inference
            if parent and not training_config
            else resolve_inference(
                spec,
                protocol.size,
                get_section(document, "inference"),
                config,
                is_trained=bool(training_config),
            )
        )
        jobs[name] = Job(spec, name, seed, training_config, parent, inference)
    return list(jobs.values())


def serialize_plan(plan: Plan) -> dict[str, Any]:
    """Return the resolved protocol and its jobs as JSON values."""
    jobs = [
        {
            "detector": job.spec.label,
            "options": job.spec.options.to_python(keep_null=True),
            "stage": job.stage,
            "seed": job.seed,
            "recipe": job.training_config.model_dump() if job.training_config else None,
            "inference": job.inference.to_dict(),
        }
        for job in plan.jobs
    ]
    return {"protocol": plan.protocol.model_dump(by_alias=True), "jobs": jobs}


def format_plan(plan: Plan) -> str:
    """Format the datasets, stages and jobs of `plan` as tables."""
    protocol, score = plan.protocol, plan.protocol.score
    data = [
        [name, _describe_origin(name, protocol.data[name]), _describe_split(protocol.data[name])]
        for name in protocol.datasets
    ]
    stages = [
        [
            name,
            stage.parent or "-",
            _describe_training_data(stage),
            *(", ".join(names) or "-" for names in (stage.test_on, stage.attacks)),
        ]
        for name, stage in protocol.stages.items()
    ]
    jobs = [
        [
            job.spec.label,
            job.stage,
            job.seed,
            job.training_config.format_summary() if job.training_config else "tests only",
            job.inference.format_summary(),
        ]
        for job in plan.jobs
    ]
    blocks = [
        f"{plan.title}: {len(jobs)} job{'s' * (len(jobs) > 1)} at {protocol.size}×{protocol.size}",
        tabulate(data, ["Data", "Origin", "Train/val/test"], disable_numparse=True),
        tabulate(stages, ["Stage", "From", "Trains on", "Tests on", "Attacks"], disable_numparse=True),
        tabulate(jobs, ["Detector", "Stage", "Seed", "Recipe", "Inference"], disable_numparse=True),
        f"Scores: {', '.join(score.metrics)}; average {score.average}; threshold {score.threshold}",
    ]
    return "\n\n".join(blocks)


def _describe_training_data(stage: StageConfig) -> str:
    names = [f"{name}: {weight:g}" for name, weight in stage.sampling_weights.items()] or stage.train_on
    return (", ".join(names) or "-") + f" (validates on {', '.join(stage.val_on)})" * bool(stage.val_on)


def _describe_origin(name: str, data: DatasetConfig) -> str:
    if data.generate:
        origin = data.generate.format_summary()
    elif data.is_custom:
        origin = " and ".join(filter(None, [data.images, data.masks, data.folder, data.pairs]))
        origin = origin or f"authentic images in {data.authentic}"
    else:
        origin = f"card {data.card or name}"
    return origin + "".join(f", where {key} is {' or '.join(values)}" for key, values in data.where.items())


def _describe_split(data: DatasetConfig) -> str:
    split = data.split
    if split and split.manifest:
        return split.manifest
    return f"{split.train}/{split.val}/{split.test} by {split.by}, seed {split.seed}" if split else "all test"
