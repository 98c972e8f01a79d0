"""`harness sweep`: train a grid of settings, and rank them on validation data."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from tabulate import tabulate

from harness.artifacts.usage_locks import scope_usage_locks
from harness.config.evaluation import IMAGE_METRICS
from harness.config.loader import to_override_strings
from harness.config.protocol import Protocol
from harness.config.runtime import RuntimeConfig
from harness.config.yaml_loader import parse_yaml
from harness.data.dataset import index_dataset
from harness.data.subset import Subset
from harness.errors import HarnessError, MissingDataError
from harness.metrics.confusion import Counts
from harness.metrics.scores import Result, average_columns, average_results, compute_all_scores
from harness.reporting.score_table import LOWER_IS_BETTER, METRIC_NAMES
from harness.runner.execution import check_detectors, create_tasks, execute_tasks
from harness.runner.plan import Plan, make_plan
from harness.runner.preparation import PreparedData, prepare_data
from harness.runner.results import create_bootstrap_groups
from harness.runner.task import Task
from harness.utils.limits import MAX_JOBS
from harness.utils.logging import logger

_FIXED_KEYS = {
    "seeds": "choosing a seed by its score inflates the result; average over seeds with --seeds",
    "score": "every setting must be ranked by the same score; use --set",
}


@dataclass(frozen=True)
class Trial:
    """One row of the protocol under one setting. `score` is None if it has a `failure`."""

    detector: str
    overrides: tuple[str, ...]
    score: float | None
    interval: tuple[float, float] | None
    failure: str | None
    command: str


@dataclass(frozen=True)
class SweepResult:
    """`trials` is ordered by detector, and then from best to worst by `description`."""

    description: str
    trials: list[Trial]

    @property
    def best_trials(self) -> list[Trial]:
        best = {trial.detector: trial for trial in reversed(self.trials) if trial.score is not None}
        return list(reversed(best.values()))


def parse_grid(grid: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the `--set` strings of each combination of `grid`, whose entries are KEY=A,B,C."""
    axes: dict[str, list[str]] = {}
    for entry in grid:
        key, _, text = (part.strip() for part in entry.partition("="))
        location = f"--grid {entry}"
        if not key or not text:
            raise HarnessError(f"{location}: write it as KEY=A,B,C, such as train.optimizer.lr=1e-4,1e-3")
        if key in axes:
            raise HarnessError(f"{location}: '{key}' is given twice; list all of its values in one --grid")
        if reason := _FIXED_KEYS.get(key.partition(".")[0]):
            raise HarnessError(f"{location}: {reason}")
        values = parse_yaml(f"[{text}]", location, with_line_numbers=False).to_python(keep_null=True)
        if len(texts := text.split(",")) == len(values):  # no value contains a comma, so keep the spelling
            axes[key] = [f"{key}={value.strip()}" for value in texts]
        else:
            axes[key] = [override for value in values for override in to_override_strings({key: value})]
    combinations = product(*map(dict.fromkeys, axes.values()))
    if (
        len(settings := [setting for setting, _ in zip(combinations, range(MAX_JOBS + 1), strict=False)])
        > MAX_JOBS
    ):
        raise HarnessError(f"--grid has over {MAX_JOBS:,} combinations; list fewer values")
    return settings


@scope_usage_locks()
def run_sweep(
    protocol: str,
    grid: Sequence[str],
    overrides: Sequence[str],
    detectors: Sequence[str],
    data_root: Path,
    runtime: RuntimeConfig,
) -> SweepResult:
    """Train each combination of `grid`. The jobs are those of `harness run`, but receive no test image."""
    plans = {setting: make_plan(protocol, [*overrides, *setting], detectors) for setting in parse_grid(grid)}
    first_plan = next(iter(plans.values()))
    if not all(ranked_stages := [_list_ranked_stages(plan.protocol) for plan in plans.values()]):
        raise HarnessError(f"{protocol} has no validation data to rank settings on; give a stage 'val_on'")
    for plan in plans.values():
        check_detectors(plan.jobs)
    # Scores at different resolutions do not compare.
    geometries = {(plan.protocol.size, job.inference) for plan in plans.values() for job in plan.jobs}
    prepared = [
        _prepare_without_tests(plan, stages, data_root, at_original_size=len(geometries) > 1)
        for plan, stages in zip(plans.values(), ranked_stages, strict=True)
    ]
    _check_same_validation_data(prepared)

    tasks = [[_add_validation_subset(task) for task in create_tasks(data)] for data in prepared]
    all_tasks = [
        replace(task, title=f"[setting {number}/{len(plans)}: {' '.join(setting)}] {task.job}")
        for number, (setting, plan_tasks) in enumerate(zip(plans, tasks, strict=True), 1)
        for task in plan_tasks
    ]
    run = execute_tasks(prepared[0], all_tasks, runtime, checked_jobs={task.job for task in all_tasks})
    trials = []
    for (setting, plan), plan_tasks, stages in zip(plans.items(), tasks, ranked_stages, strict=True):
        for spec in plan.specs:
            row_tasks = [task for task in plan_tasks if task.job.spec is spec and task.job.stage in stages]
            failure = next(filter(None, (run.outcomes[task.job].failure for task in row_tasks)), None)
            result = None if failure else _score_validation(row_tasks)
            selection = () if len(plan.protocol_labels) == 1 else ("--detector", spec.label)
            options = [part for override in plan.overrides for part in ("--set", override)]
            command = shlex.join(["harness", "run", protocol, *(spec.cli_arguments or selection), *options])
            score, interval = (result.value, result.interval) if result else (None, None)
            trials.append(Trial(spec.label, setting, score, interval, failure, command))
    config, labels = first_plan.protocol.score, list(dict.fromkeys(trial.detector for trial in trials))
    sign = 1 if config.metrics[0] in LOWER_IS_BETTER else -1
    trials.sort(
        key=lambda trial: (labels.index(trial.detector), trial.score is None, sign * (trial.score or 0))
    )
    return SweepResult(f"Validation {METRIC_NAMES[config.metrics[0]]}", trials)


def _list_ranked_stages(protocol: Protocol) -> list[str]:
    """Return the stages whose weights the protocol tests, and that have validation data."""
    tested = [
        name
        for name, stage in protocol.stages.items()
        if stage.test_on and protocol.list_validation_sets(name)
    ]
    return list(dict.fromkeys((protocol.get_training_stages(name) or [name])[-1] for name in tested))


def _prepare_without_tests(
    plan: Plan, ranked_stages: list[str], data_root: Path, *, at_original_size: bool
) -> PreparedData:
    """Prepare the data as `harness run` does, which keeps relatives of test images out of training.

    The stages that it returns have no test sets.
    """
    protocol, absent = plan.protocol, set(_list_absent_test_sets(plan, data_root))
    stages = {
        name: stage.model_copy(
            update={"attacks": [], "test_on": [test for test in stage.test_on if test not in absent]}
        )
        for name, stage in protocol.stages.items()
    }
    score = protocol.score.model_copy(update={"resolution": "original"} if at_original_size else {})
    protocol = protocol.model_copy(update={"stages": stages, "tables": [], "score": score})
    data = prepare_data(replace(plan, full_protocol=protocol), data_root)
    for name in ranked_stages:
        _check_ranking_data(data, name)
    stripped = {name: replace(stage, tests={}, evaluation_subsets={}) for name, stage in data.stages.items()}
    return replace(data, stages=stripped, layouts=[])


def _list_absent_test_sets(plan: Plan, data_root: Path) -> Iterator[str]:
    stages = plan.protocol.stages.values()
    required = {name for stage in stages for name in (*stage.train_on, *stage.val_on)}
    for name in plan.protocol.datasets:
        if name not in required and not plan.protocol.data[name].generate:
            try:
                index_dataset(name, plan.protocol.data[name], data_root)
            except MissingDataError:
                logger.info(
                    f"{name} is missing; if it shares source images with the training data, "
                    "'harness run' retrains without them"
                )
                yield name


def _select_scored_images(data: PreparedData, stage: str) -> Subset:
    """Return the validation images of `stage` that the ranking metric depends on."""
    is_image_level = data.plan.protocol.score.metrics[0] in IMAGE_METRICS
    return data.stages[stage].threshold_val if is_image_level else data.stages[stage].val


def _check_ranking_data(data: PreparedData, stage: str) -> None:
    """Reject validation data that the ranking metric is undefined on, or that another stage tests on."""
    metric, val = data.plan.protocol.score.metrics[0], _select_scored_images(data, stage)
    if metric in IMAGE_METRICS and all(cached.metadata.forged for cached in val):
        raise HarnessError(
            f"stage '{stage}': ranking by {metric} needs authentic validation images; set train.authentic "
            "for every setting, or list a pixel metric first in score.metrics"
        )
    val_paths = {cached.sample.image for cached in val}
    for other_stage, stage_data in data.stages.items():
        for dataset, test_set in stage_data.tests.items():
            if count := sum(cached.sample.image in val_paths for cached in test_set.images):
                raise HarnessError(
                    f"stage '{stage}' validates on {count} test images of '{dataset}' in stage "
                    f"'{other_stage}', so they would choose the setting; sweep the stages separately, as "
                    f"with --set stages.{other_stage}=null"
                )


def _check_same_validation_data(prepared: list[PreparedData]) -> None:
    hashes = {
        tuple((name, _select_scored_images(data, name).content_hash) for name in data.stages)
        for data in prepared
    }
    if len(hashes) > 1:
        raise HarnessError(
            "--grid changes the validation data, so its scores would not compare; use a fixed 'val_on'"
        )


def _add_validation_subset(task: Task) -> Task:
    subsets: dict[tuple[str, str | None], Subset] = {("validation", None): task.data.threshold_val}
    return replace(task, data=replace(task.data, evaluation_subsets=subsets))


def _score_validation(tasks: list[Task]) -> Result:
    """Average the protocol's first metric over the seeds, and then over the stages, of `tasks`."""
    results: dict[str, list[Result]] = {}
    for task in tasks:
        config, val = task.evaluation_config, task.data.threshold_val
        counts = Counts.load(task.job_directory.get_counts_path(val, config))
        rule = "fixed" if config.threshold == "fixed" else "validation"
        matches = [
            result
            for result in compute_all_scores(counts, counts, groups=create_bootstrap_groups(val))
            if result.metric == config.metrics[0] and result.threshold in (None, rule)
        ]
        result = next((result for result in matches if result.average == config.average), matches[0])
        results.setdefault(task.job.stage, []).append(result)
    return average_columns(list(map(average_results, results.values())))


def format_sweep(result: SweepResult) -> str:
    """Format the ranking, and the command that tests each detector's best setting."""
    keys = [override.partition("=")[0] for override in result.trials[0].overrides]
    rows = [
        [
            trial.detector,
            *(override.partition("=")[2] for override in trial.overrides),
            "failed" if trial.failure else "-" if trial.score is None else f"{trial.score:.4f}",
            " to ".join(f"{bound:.3f}" for bound in trial.interval or ()) or "-",
        ]
        for trial in result.trials
    ]
    blocks = [tabulate(rows, ["Detector", *keys, result.description, "95% interval"], disable_numparse=True)]
    blocks += [
        f"Failed: {trial.detector}, {' '.join(trial.overrides)}: {trial.failure}"
        for trial in result.trials
        if trial.failure
    ]
    if commands := [f"  {trial.command}" for trial in result.best_trials]:
        blocks.append("\n".join(["To test the best setting, which is already trained:", *commands]))
    return "\n\n".join(blocks)
