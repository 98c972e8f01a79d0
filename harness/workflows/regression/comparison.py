"""Compare two records' settings and scores."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from harness.artifacts.job_inputs import find_path_values, hash_checkpoint, hash_path_options
from harness.artifacts.record import DetectorEntry, Record, ScoreRow, redact_local_paths_in_json
from harness.config.evaluation import IMAGE_THRESHOLD_METRICS, Average, ThresholdRule, ToleranceConfig
from harness.config.inference import Inference
from harness.inference.registry import DetectorSpec
from harness.metrics.scores import resolve_image_rule
from harness.reporting.score_table import ScoreTable
from harness.runner.plan import Plan
from harness.workflows.regression.report import (
    Difference,
    Finding,
    create_presence_difference,
    find_differences,
)

_BASELINE_TOLERANCE = 1e-9  # their counts are integers, so only the rounding of a mean can differ
_RESULT_KEYS = ("value", "cut", "seeds", "interval", "spread", "collapsed", "left_out")
_DATASET_KEYS = ("train", "val", "test", "by", "split_seed", "split", "contents")
_ADDED_DATA_KEYS = {"copy_source", "untrained_authentic"}  # absent from records of release 0.1.0
_PAGE_KEYS = ("title", "description", "published", "data", "stages", "tables")


class ScoreKey(NamedTuple):
    detector: str
    stage: str
    dataset: str
    attack: str | None
    where: str
    metric: str
    average: str
    threshold: str | None


def index_scores(rows: Iterable[ScoreRow]) -> dict[ScoreKey, ScoreRow]:
    """Index score `rows` by the fields that identify a score."""

    def get_key(row: ScoreRow) -> ScoreKey:
        where = ", ".join(f"{name} {'/'.join(values)}" for name, values in sorted(row.where.items()))
        column = row.stage, row.dataset, row.attack, where
        return ScoreKey(row.detector, *column, row.metric, row.average, row.threshold_rule)

    return {get_key(row): row for row in rows}


def format_key(key: ScoreKey) -> str:
    column = ", ".join(filter(None, [f"{key.stage}/{key.dataset}", key.attack, key.where]))
    return " ".join(filter(None, [column, key.metric, key.average, key.threshold]))


def compare_scores(
    label: str, old: Record, new: Record, tolerance: ToleranceConfig, *, retrained: bool
) -> Finding:
    """Compare the scores of the detector or trivial baseline `label`, more loosely if it was `retrained`."""
    before, after = (
        index_scores(row for row in record.scores + record.breakdowns if row.detector == label)
        for record in (old, new)
    )
    if not before and not after:
        return Finding("scores", label, note="neither the record nor this check has any", is_skipped=True)
    if not before or not after:
        return Finding("scores", label, [create_presence_difference("row", was_present=bool(before))])
    if not any(key.metric in IMAGE_THRESHOLD_METRICS for key in before):  # release 0.1.0 had none
        after = {key: row for key, row in after.items() if key.metric not in IMAGE_THRESHOLD_METRICS}
    margin = _BASELINE_TOLERANCE if next(iter(after.values())).is_trivial_baseline else tolerance.weights
    differences: list[Difference] = []
    ignored_count = 0
    legacy = {key for key, row in before.items() if row.is_legacy and key in after}
    for key in before | after:
        if key not in before or key not in after:
            old_value, new_value = (rows[key].value if key in rows else "absent" for rows in (before, after))
            differences.append(Difference(format_key(key), old_value, new_value))
            continue
        compare = partial(_compare_fields, format_key(key), before[key].to_dict(), after[key].to_dict())
        if key not in legacy:
            # A breakdown has few images, and so more variance than the training tolerance allows for.
            training_margin = None if key.where else _get_training_margin(tolerance, key, after)
            if not retrained:  # the other fields follow a changed value, so they are then not listed
                differences += compare(["value"], margin) or compare(_RESULT_KEYS, margin)
            elif training_margin is not None:
                differences += compare(["value"], training_margin)
            else:
                ignored_count += 1
        differences += compare(["images", "oracle", "floor"], None)
    count, legacy_note = len(after) - len(legacy) - ignored_count, _describe_legacy_scores(legacy)
    if not retrained:
        differences = differences or _compare_curves_and_averages(label, old, new, margin)
        return Finding("scores", label, differences, f"{count} scores, tolerance {margin:g}{legacy_note}")
    note = f"retrained; {count} scores compared, and {ignored_count} ignored as noisy{legacy_note}"
    return Finding("scores", label, differences, note, is_skipped=not count)


def _get_training_margin(
    tolerance: ToleranceConfig, key: ScoreKey, keys: Container[ScoreKey]
) -> float | None:
    """An image-level score is also compared under each rule for which the page substitutes it."""
    rules = [key.threshold]
    if key.metric in IMAGE_THRESHOLD_METRICS:
        available = [rule for rule in get_args(ThresholdRule) if key._replace(threshold=rule) in keys]
        rules = [
            rule for rule in tolerance.thresholds if resolve_image_rule(rule, available) == key.threshold
        ]
    return tolerance.get_training_margin(key.detector, key.metric, rules[0]) if rules else None


def _describe_legacy_scores(keys: set[ScoreKey]) -> str:
    if not keys:
        return ""
    changes = {
        "took the image score after resizing"
        if key.metric == "image-auc"
        else "gave IoU and MCC their own validation thresholds"
        for key in keys
    }
    return (
        f"; {len(keys)} not compared, as the release that wrote them {' and '.join(sorted(changes))} "
        "(--update replaces them)"
    )


def _compare_fields(
    name: str, old: dict[str, Any], new: dict[str, Any], keys: Sequence[str], margin: float | None
) -> list[Difference]:
    differences: list[Difference] = []
    for key in keys:
        field_name = name if key == "value" else f"{name}: {key}"
        differences += find_differences(field_name, old.get(key), new.get(key), margin)
    return differences


def _compare_curves_and_averages(label: str, old: Record, new: Record, margin: float) -> list[Difference]:
    legacy_tables = {
        (table.key, average, "validation")
        for average in get_args(Average)
        for score_table in [ScoreTable(old, average, "validation")]
        for table in old.tables
        if score_table.list_legacy_labels([label], table.columns, table.metrics[0])
    }
    before, after = (
        {
            "curves": [curve.to_dict() for curve in record.curves if curve.detector == label],
            "standings": [
                row.to_dict() | {"draws": None}
                for row in record.table_averages
                if row.detector == label
                and (row.table_key, row.average, row.threshold_rule) not in legacy_tables
            ],
        }
        for record in (old, new)
    )
    return list(find_differences("", before, after, margin + 1e-4))  # curves are stored to four decimals


def compare_settings(plan: Plan, old: Record, new: Record, cache_directory: Path) -> Iterator[Finding]:
    """Compare everything that must be equal for scores to be comparable. `new` needs no detectors."""
    differences = list(find_differences("", _extract_settings(old), _extract_settings(new)))
    yield Finding("settings", "protocol", differences)
    before, after = ({entry.name: entry.to_dict() for entry in record.datasets} for record in (old, new))
    for name in before | after:
        if name not in before or name not in after:
            yield Finding("data", name, [create_presence_difference("dataset", was_present=name in before)])
            continue
        old_entry, new_entry = ({key: data[name][key] for key in _DATASET_KEYS} for data in (before, after))
        differences = list(find_differences("", old_entry, new_entry))
        changed_keys = {difference.name for difference in differences}
        note = "the split has changed" if "split" in changed_keys else "its images or masks have changed"
        yield Finding("data", name, differences, note if changed_keys & {"split", "contents"} else "")
    recorded = {entry.label: entry for entry in old.detectors}
    for spec in plan.specs:
        if entry := recorded.get(spec.label):
            yield Finding(
                "settings", spec.label, _compare_detector_settings(plan, spec, entry, old, cache_directory)
            )


def compare_page_settings(old: Record, new: Record) -> Finding:
    """Compare the remaining page content and the settings hash, which leave the scores comparable."""
    before, after = ({key: fields[key] for key in _PAGE_KEYS} for fields in (old.to_dict(), new.to_dict()))
    after["data"] = [
        {key: value for key, value in entry.items() if key in old_entry or key not in _ADDED_DATA_KEYS}
        for old_entry, entry in zip(before["data"], after["data"], strict=True)
    ]
    if differences := list(find_differences("", before, after)):
        return Finding("settings", "page", differences)
    differences = list(find_differences("fingerprint", old.settings_hash, new.settings_hash))
    note = "'train', or a version of the engine, has changed" if differences else ""
    return Finding("settings", "page", differences, note)


def compare_jobs(label: str, old: Record | None, new: Record) -> Finding:
    """Fail if a job of row `label` failed in either record, or if its parameter count changed."""
    before, after = (
        {(job.stage, job.seed): job for job in jobs if job.detector == label}
        for jobs in (old.jobs if old else [], new.jobs)
    )
    failures = [
        f"{job.stage}, seed {job.seed}, failed {source}: {job.failure_reason}"
        for source, jobs in (("on record", before), ("now", after))
        for job in jobs.values()
        if job.status != "done"
    ]
    counts = [(before[key].parameter_count, after[key].parameter_count) for key in before if key in after]
    differences = [
        Difference("parameters", old_count, new_count)
        for old_count, new_count in dict.fromkeys(counts)
        if old_count != new_count and None not in (old_count, new_count)
    ]
    return Finding("jobs", label, differences, "; ".join(failures), is_failure=bool(failures))


def _extract_settings(record: Record) -> dict[str, Any]:
    return {"size": record.image_size, "seeds": record.seeds, "score": record.evaluation.to_dict()} | {
        f"stage {stage.name}": {
            "from": stage.parent,
            "train_on": stage.sampling_weights or stage.train_on,
            "val_on": stage.val_on,
            "test_on": [test_set.dataset for test_set in stage.test_sets],
        }
        for stage in record.stages
    }


def _compare_detector_settings(
    plan: Plan, spec: DetectorSpec, entry: DetectorEntry, old: Record, cache_directory: Path
) -> list[Difference]:
    before: dict[str, Any] = {"name": entry.name, "options": entry.options}
    before |= {f"{job.stage} recipe": job.training_config for job in old.jobs if job.detector == spec.label}
    options = hash_path_options(spec.options.to_python(keep_null=True), find_path_values(spec))
    after: dict[str, Any] = {"name": spec.file.name, "options": redact_local_paths_in_json(options)}
    after |= {
        f"{job.stage} recipe": redact_local_paths_in_json(
            job.training_config and job.training_config.model_dump()
        )
        for job in plan.jobs
        if job.spec is spec
    }
    before |= {
        f"{job.stage} inference": asdict(job.inference or Inference(old.image_size))
        for job in old.jobs
        if job.detector == spec.label
    }
    after |= {f"{job.stage} inference": asdict(job.inference) for job in plan.jobs if job.spec is spec}
    if spec.weights_source == spec.checkpoint:  # an ONNX graph is among the options
        before["checkpoint"] = entry.checkpoint and entry.checkpoint.digest
        after["checkpoint"] = hash_checkpoint(spec, cache_directory)
    return list(find_differences("", before, after))
