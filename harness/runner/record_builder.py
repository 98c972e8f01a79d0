"""Build a leaderboard's record from a run."""

import shlex
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from statistics import stdev
from typing import Any

import numpy as np

from harness.artifacts.job_directory import RESULTS_VERSION, SCORING_VERSION
from harness.artifacts.record import RECORD_FORMAT, Record, redact_local_paths, redact_local_paths_in_json
from harness.config.catalog import DATASETS
from harness.config.data import SPLIT_NAMES, DatasetConfig
from harness.config.evaluation import EvaluationConfig, list_displayed_metrics
from harness.config.inference import Inference
from harness.data.dataset import get_data_title
from harness.data.sources.card_schema import read_card
from harness.data.subset import Subset
from harness.inference.registry import DetectorSpec
from harness.metrics.scores import Result, Scoring, average_columns, average_results, select_results
from harness.runner.execution import Run
from harness.runner.preparation import Column, Layout, find_checkpoint_data
from harness.runner.results import Outcome, Scores, create_bootstrap_groups, get_displayed_scorings
from harness.utils.hashing import hash_json, hash_source

_STORED_DRAW_COUNT = 500  # bootstrap draws; enough for the variance of a difference
_Json = dict[str, Any]  # under the stored keys, because hashes are computed from them


def build_record(run: Run) -> Record:
    """Build the record of `run`, with local paths redacted."""
    plan, protocol = run.plan, run.plan.protocol
    settings = {
        "size": protocol.size,
        "seeds": protocol.seeds,
        "score": protocol.score.model_dump(),
        "data": [_serialize_dataset(run, name) for name in protocol.datasets],
        "stages": [_serialize_stage(run, name) for name in protocol.stages],
    }
    training_configs = [protocol.train.model_dump(), [stage.train for stage in protocol.stages.values()]]
    if inference := protocol.inference.model_dump(exclude_defaults=True):
        training_configs.append(inference)
    tables = [_serialize_table(layout, protocol.score) for layout in run.data.layouts]
    table_keys = [table["key"] for table in tables if not table["breakdown"]]
    options = [argument for override in plan.overrides for argument in ("--set", override)]
    content = {
        "format": RECORD_FORMAT,
        "protocol": plan.name,
        "title": plan.title,
        "description": protocol.description.strip(),
        "overrides": list(map(redact_local_paths, plan.overrides)),
        "command": _format_command(
            ["harness", "run", plan.protocol_argument, *options, *["--skip-missing"] * bool(plan.missing)]
        ),
        "harness": version("forgery-harness"),
        "missing": {
            name: {"title": get_data_title(name, protocol.data[name]), "absent": name in plan.missing}
            | _serialize_convention(name, protocol.data[name])
            for name in plan.full_protocol.datasets
            if name not in protocol.datasets
        },
        "fingerprint": hash_json(
            _select_hashed_settings(settings), training_configs, table_keys, RESULTS_VERSION, SCORING_VERSION
        ),
        "tables": tables,
        "published": [table.model_dump() for table in protocol.published],
        "listed": list(plan.protocol_labels),
        "detectors": [
            *(_serialize_detector(run, spec) for spec in plan.specs),
            *map(_serialize_external_detector, run.external_scores),
        ],
        "jobs": list(_serialize_jobs(run)),
    }
    return Record.model_validate(content | settings | _serialize_results(run))


def _select_hashed_settings(settings: _Json) -> _Json:
    """Return `settings` without presentation fields (titles, credits, `score.metrics`), for hashing."""
    data = [{key: entry[key] for key in ("dataset", "by", "split", "contents")} for entry in settings["data"]]
    score = {key: value for key, value in settings["score"].items() if key != "metrics"}
    return settings | {"data": data, "score": score}


def _format_command(arguments: Sequence[str]) -> str:
    return shlex.join(map(redact_local_paths, arguments))


def _serialize_dataset(run: Run, name: str) -> _Json:
    dataset = run.data.datasets[name]
    splits = [dataset.train, dataset.val, dataset.test]
    authentic = [dataset.train_authentic, dataset.val_authentic]
    hashed = [*splits, dataset.authentic, *(authentic if any(authentic) else [])]
    sizes = (
        [sample.metadata.width, sample.metadata.height]
        for sample in dataset.forgeries or Subset.concatenate(authentic)
    )
    return {
        "dataset": name,
        "title": dataset.title,
        "credit": dataset.dataset_index.credit,
        **dict(
            zip(
                SPLIT_NAMES,
                map(len, splits if dataset.has_forgeries else [*authentic, Subset()]),
                strict=True,
            )
        ),
        "by": dataset.manifest.by,
        "split_seed": dataset.manifest.seed,
        "split": dataset.manifest.fingerprint,
        "largest_group": dataset.largest_group_size,
        "contents": hash_json([subset.content_hash for subset in hashed]),
        "largest_image": max(sizes, key=lambda size: size[0] * size[1]),
        "missing": dataset.dataset_index.missing_count,
        "surplus": dataset.dataset_index.surplus_count,
        "vanished": dataset.empty_after_resize_count,
        "set_aside": dataset.excluded_count,
        "untrained_authentic": dataset.untrained_authentic_count,
        "undecoded": dataset.undecoded_count,
        **_serialize_convention(name, run.plan.protocol.data[name]),
    }


def _serialize_convention(name: str, data: DatasetConfig) -> _Json:
    """Return the `copy_source` setting if the dataset's card has both copy-move conventions."""
    forgeries = read_card(DATASETS.find_path(data.card or name)).forgeries if data.is_card else None
    return {"copy_source": data.copy_source} if forgeries and forgeries.separates_copy_source else {}


def _serialize_stage(run: Run, name: str) -> _Json:
    stage, data = run.plan.protocol.stages[name], run.data.stages[name]
    test_sets = [
        {
            "dataset": dataset,
            "authentic": len(test_set.images) - len(forged),
            "groups": round(create_bootstrap_groups(forged).effective_size, 1),
            "leaked": test_set.leaked_count if data.train else None,
            "evidence": ["names"] * test_set.has_named_sources
            + ["content" if test_set.is_content_audited else "paths"],
        }
        for dataset, test_set in data.tests.items()
        for forged in [Subset(tuple(sample for sample in test_set.images if sample.metadata.forged))]
    ]
    entry: _Json = {"stage": name, "from": stage.parent, "train_on": list(stage.train_on)}
    optional: _Json = {"weights": stage.sampling_weights, "val_on": stage.val_on}
    if name in run.plan.authentic_stages:
        optional["authentic"] = dict(zip(("train", "val"), data.count_authentic_images(), strict=True))
    entry |= {key: value for key, value in optional.items() if value}
    return entry | {"dropped": data.dropped_count, "tests": test_sets}


def _list_table_metrics(layout: Layout, config: EvaluationConfig) -> list[str]:
    metrics = list_displayed_metrics(layout.table.metrics or config.metrics, config.invert)
    return metrics[:1] if layout.is_breakdown else metrics


def _serialize_table(layout: Layout, config: EvaluationConfig) -> _Json:
    metrics = _list_table_metrics(layout, config)
    return layout.table.model_dump(include={"title", "detectors", "by", "matrix"}) | {
        "key": _hash_table(layout, metrics[0]),
        "breakdown": layout.is_breakdown,
        "metrics": metrics,
        "columns": [
            _serialize_column(column) | {"images": size} for column, size in layout.forgery_counts.items()
        ],
    }


def _serialize_column(column: Column) -> _Json:
    return asdict(column) | {"where": {key: list(values) for key, values in column.where}}


def _hash_table(layout: Layout, metric: str) -> str:
    return hash_json(list(map(_serialize_column, layout.columns)), metric)


def _serialize_detector(run: Run, spec: DetectorSpec) -> _Json:
    # In a job's settings, a path option is already replaced by the file's name and digest.
    outcome = next(outcome for job, outcome in run.outcomes.items() if job.spec is spec)
    return {
        "detector": spec.label,
        "name": spec.file.name,
        "paper": spec.file.paper,
        "fidelity": spec.file.fidelity,
        "departures": spec.file.departures,
        "guest": spec.is_ad_hoc,
        "added_by": _format_command(spec.cli_arguments),
        "options": redact_local_paths_in_json(outcome.job_directory.settings["options"]),
        "source": hash_source(spec.file.source),
        "version": spec.file.version,
        **({"checkpoint": _serialize_checkpoint(run, spec, outcome)} if spec.weights_source else {}),
    }


def _serialize_checkpoint(run: Run, spec: DetectorSpec, outcome: Outcome) -> _Json:
    training_data, inputs = find_checkpoint_data(spec, run.data), outcome.job_directory.inputs
    audited = Subset.concatenate(images for images, _ in training_data.values())
    return {
        "source": redact_local_paths(str(spec.weights_source)),
        "digest": inputs.checkpoint_digest
        or hash_json(inputs.options["file"], sorted(inputs.digests.values())),
        "finetune": spec.finetune,
        "note": spec.released.note if spec.released else "",
        "trained_on": list(training_data),
        "audited": [name for name, (_, is_complete) in training_data.items() if is_complete],
        "leaks": [
            {"stage": stage, "dataset": name, "count": len(test) - len(test.exclude_related(audited))}
            for stage, data in run.data.stages.items()
            for name in data.tests
            for test in [run.data.datasets[name].test]
            if audited
        ],
    }


def _serialize_external_detector(label: str) -> _Json:
    metadata = {"name": None, "paper": "", "fidelity": "outside maps", "departures": ""}
    return {"detector": label, **metadata, "guest": True, "added_by": "", "options": {}}


def _serialize_jobs(run: Run) -> Iterator[_Json]:
    for job, outcome in run.outcomes.items():
        yield {
            "detector": job.spec.label,
            "stage": job.stage,
            "seed": job.seed,
            "key": outcome.job_directory.key,
            "status": "failed" if outcome.failure else "done",
            "reason": outcome.failure and redact_local_paths(outcome.failure),
            "recipe": redact_local_paths_in_json(job.training_config and job.training_config.model_dump()),
            **({} if job.inference == Inference(run.plan.protocol.size) else {"inference": job.inference}),
            **outcome.training,
        }


def _serialize_results(run: Run) -> dict[str, list[_Json]]:
    rows: dict[str, list[_Json]] = {"scores": [], "breakdowns": [], "curves": [], "standings": []}
    config = run.plan.protocol.score
    layouts = [(layout, _list_table_metrics(layout, config)) for layout in run.data.layouts]
    in_tables = {
        (column, name) for layout, metrics in layouts for column in layout.columns for name in metrics
    }
    for label, seed_scores in _collect_seed_scores(run):
        identity = {"detector": label, "floor": label in run.baseline_scores}
        for column, scored in seed_scores[0].items():
            for results in zip(*(scores[column].results for scores in seed_scores), strict=True):
                if not column.where or (column, results[0].metric) in in_tables:
                    row = identity | _serialize_column(column) | _serialize_score(results)
                    rows["breakdowns" if column.where else "scores"].append(row)
            if scored.curve is not None:
                curve = np.mean([np.asarray(scores[column].curve) for scores in seed_scores], axis=0)
                row = {"stage": column.stage, "dataset": column.dataset, "f1": curve.round(4).tolist()}
                rows["curves"].append(identity | row)
        averages = [
            {"detector": label, **row}
            for layout, metrics in layouts
            if not (layout.is_breakdown or layout.table.matrix)
            for row in _serialize_table_averages(
                layout, metrics[0], seed_scores, get_displayed_scorings(config)
            )
        ]
        rows["standings"] += {hash_json(row): row for row in averages}.values()
    return rows


def _collect_seed_scores(run: Run) -> Iterator[tuple[str, list[Scores]]]:
    """Yield each label's scores by seed. Omit a stage with a failed seed, to avoid survivorship bias."""
    for spec in run.plan.specs:
        outcomes = {job: outcome for job, outcome in run.outcomes.items() if job.spec is spec}
        failed_stages = {job.stage for job, outcome in outcomes.items() if outcome.failure}
        by_seed: dict[int, Scores] = {job.seed: {} for job in outcomes}
        for job, outcome in outcomes.items():
            by_seed[job.seed] |= {} if job.stage in failed_stages else outcome.scores
        yield spec.label, list(by_seed.values())
    yield from ((label, [scores]) for label, scores in (run.external_scores | run.baseline_scores).items())


def _serialize_score(seed_results: Sequence[Result]) -> _Json:
    row, seed_rows = (
        average_results(seed_results).to_dict(),
        [{"value": seed.value, "cut": seed.cut} for seed in seed_results],
    )
    values = [result.value for result in seed_results if result.value is not None]
    return row | {
        "spread": stdev(values) if len(values) > 1 else None,
        "seeds": seed_rows if len(seed_rows) > 1 else [],
        "before_resize": row["metric"] == "image-auc",  # distinguishes it from a legacy score
        "oracle": seed_results[0].is_oracle,
    }


def _serialize_table_averages(
    layout: Layout, metric: str, seed_scores: list[Scores], scorings: set[Scoring]
) -> Iterator[_Json]:
    """Yield the mean over a table's columns per scoring, with the draws for a paired test with later rows."""
    columns = [column for column, size in layout.forgery_counts.items() if size]
    if not columns or not seed_scores[0].keys() >= set(columns):
        return
    for scoring in sorted(scorings, key=str):
        seed_results = [
            [
                result
                for column in columns
                for result in select_results(scores[column].results, metric, scoring)
            ]
            for scores in seed_scores
        ]
        if len(seed_results[0]) < len(columns):
            continue
        seed_means = list(map(average_columns, seed_results))
        mean = average_results(seed_means)
        if mean.value is not None and mean.draws is not None:
            deviations = (mean.draws[:_STORED_DRAW_COUNT] - mean.value).astype("<f2")
            yield {
                "table": _hash_table(layout, metric),
                "average": scoring[0],
                "threshold": scoring[1],
                "interval": mean.to_dict()["interval"],
                "seeds": [seed_mean.value for seed_mean in seed_means],
                "groups": round(mean.groups, 3),
                "draws": b64encode(deviations.tobytes()).decode(),
            }
