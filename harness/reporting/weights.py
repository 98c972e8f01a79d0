"""Describe where each row's weights come from, and how the row is applied to an image."""

from collections.abc import Container, Iterator

from harness.artifacts.record import CheckpointEntry, Record, TableEntry
from harness.config.evaluation import IMAGE_METRICS
from harness.config.inference import Inference
from harness.reporting.score_table import (
    ScoreTable,
    StageDataset,
    get_test_set_titles,
    get_test_sets,
    join_words,
)

UNKNOWN = "unknown"


def list_checkpoints(record: Record) -> dict[str, CheckpointEntry]:
    return {detector.label: detector.checkpoint for detector in record.detectors if detector.checkpoint}


def get_inferences(record: Record) -> dict[tuple[str, str], Inference]:
    """Return the inference settings of each row that has jobs, by label and stage."""
    return {(job.detector, job.stage): job.inference or Inference(record.image_size) for job in record.jobs}


def get_resolution(record: Record, inference: Inference | None) -> str:
    """Return the `score.resolution` that applies under `inference`, which is None for a row without jobs."""
    return "original" if inference and inference.mode != "resize" else record.evaluation.resolution


def list_mixed_resolutions(scores: ScoreTable, table: TableEntry) -> list[str]:
    """Return the rows of `table` that are scored at the original resolution, if others in it are not."""
    record, inferences = scores.record, get_inferences(scores.record)
    if set(table.metrics) <= set(IMAGE_METRICS):
        return []
    stages = {column.stage for column in table.columns if scores.has_data(column)}
    resolutions = {
        label: {get_resolution(record, inferences.get((label, stage))) for stage in stages}
        for label in scores.list_labels(table)
    }
    is_mixed = any("size" in values for values in resolutions.values())
    return [label for label, values in resolutions.items() if is_mixed and "original" in values]


def describe_inference(record: Record) -> Iterator[str]:
    """Describe the rows' inference in plain text, unless all resize to the protocol's size."""
    tested_stages = {stage for stage, _ in get_test_sets(record)}
    jobs = [job for job in record.jobs if job.stage in tested_stages]
    if not any(job.inference for job in jobs):
        return
    varying_labels = {
        job.detector
        for job in jobs
        for other in jobs
        if job.detector == other.detector and job.inference != other.inference
    }
    subjects: dict[str, dict[str, None]] = {}
    for job in jobs:
        inference = job.inference or Inference(record.image_size)
        summary = inference.format_summary()
        if get_resolution(record, inference) != record.evaluation.resolution:
            summary += ", scored at each image's own resolution"
        subject = f"{job.detector} in {job.stage}" if job.detector in varying_labels else job.detector
        subjects.setdefault(summary, {})[subject] = None
    parts = [f"{summary} ({join_words(list(labels))})" for summary, labels in subjects.items()]
    yield f"Inference: {'; '.join(parts if len(parts) > 1 else subjects)}."


def format_checkpoint_leak(record: Record, checkpoint: CheckpointEntry, test_set: StageDataset) -> str:
    """Format how many test forgeries share a source image with the checkpoint's training data.

    A count of 0 is stated only if all of that data was audited.
    """
    count = next((leak.count for leak in checkpoint.leaks if (leak.stage, leak.dataset) == test_set), 0)
    total = next(dataset.test_count for dataset in record.datasets if dataset.name == test_set[1])
    if checkpoint.audited and checkpoint.audited == checkpoint.trained_on:
        return f"{count} of {total}"
    return f"at least {count} of {total}" if count else UNKNOWN


def describe_checkpoint_leakage(record: Record, test_sets: Container[StageDataset]) -> Iterator[str]:
    """Report in plain text the checkpoints whose training data overlaps `test_sets`, or may."""
    titles, checkpoints = get_test_set_titles(record, list(get_test_sets(record))), list_checkpoints(record)
    for label, checkpoint in checkpoints.items():
        if checkpoint.note:
            yield f"{label}: {checkpoint.note.rstrip('.')}."
        for leak in checkpoint.leaks:
            if leak.count and (key := (leak.stage, leak.dataset)) in test_sets:
                yield (
                    f"{titles[key]}: {format_checkpoint_leak(record, checkpoint, key)} test forgeries share "
                    f"a source photo with the data that the checkpoint of {label} was trained on."
                )
    if labels := [
        label
        for label, entry in checkpoints.items()
        if not entry.audited or entry.audited != entry.trained_on
    ]:
        yield f"{join_words(labels)}: the checkpoint's overlap with the test sets is {UNKNOWN}."
    weighted_labels = dict.fromkeys(job.detector for job in record.jobs if job.parameter_count)
    trained_labels = {job.detector for job in record.jobs if job.epochs}
    if labels := [label for label in weighted_labels if label not in {*trained_labels, *checkpoints}]:
        yield (
            f"{join_words(labels)}: the weights were not trained here, so their overlap with the test sets "
            f"is {UNKNOWN}."
        )
