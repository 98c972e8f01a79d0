"""Select the training, validation and test data of each stage, accounting for shared source photos."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

from harness.config.protocol import Protocol
from harness.config.training import TrainingConfig
from harness.data.cache import CacheStore
from harness.data.dataset import Dataset
from harness.data.subset import Subset
from harness.errors import HarnessError


@dataclass(frozen=True)
class TestSet:
    """`leaked_count` is the number of forgeries that share a source photo with any training sample.

    Without `has_named_sources`, the count is based on content alone, which cannot show a shared donor.
    Without `is_content_audited`, the content of some training samples was not compared.
    """

    images: Subset
    leaked_count: int
    has_named_sources: bool
    is_content_audited: bool = True


@dataclass(frozen=True)
class StageData:
    """The data of one stage. A test-only stage has the `train` and `val` of the stage that it evaluates.

    If no stage of its lineage trains, `train` is empty, and so is `val` without `val_on`. Both hold only
    forgeries; `with_authentic` is the pair under `train.authentic`, if a row of the protocol sets it.
    `evaluation_subsets` is keyed by dataset name and attack, which is None for the unattacked images.
    """

    train: Subset
    val: Subset
    dropped_count: int
    tests: dict[str, TestSet]
    evaluation_subsets: dict[tuple[str, str | None], Subset]
    with_authentic: tuple[Subset, Subset] | None = None

    @property
    def threshold_val(self) -> Subset:
        """The images on which every row selects its thresholds, whatever its own `train.authentic`."""
        return self.with_authentic[1] if self.with_authentic else self.val

    def select_training_data(self, config: TrainingConfig | None) -> "StageData":
        """Return the data of a job whose weights were last trained with `config`; None if never."""
        if not (config and config.authentic):
            return self
        assert self.with_authentic, "`build_stage_data` was not given this stage in `authentic_stages`"
        return replace(self, train=self.with_authentic[0], val=self.with_authentic[1])

    def count_authentic_images(self) -> tuple[int, int]:
        """Return how many authentic images `train.authentic` adds to `train` and to `val`."""
        train, val = self.with_authentic or (self.train, self.val)
        return len(train) - len(self.train), len(val) - len(self.val)


@dataclass(frozen=True)
class _Selection:
    """A stage's training and validation samples of one class, forged or authentic, by dataset name."""

    train: dict[str, Subset] = field(default_factory=dict)
    val: dict[str, Subset] = field(default_factory=dict)


def build_stage_data(
    protocol: Protocol,
    datasets: Mapping[str, Dataset],
    store: CacheStore,
    authentic_stages: Collection[str] = (),
) -> dict[str, StageData]:
    """Return the data of each stage of `protocol`. Attacked test sets are cached in `store`.

    `authentic_stages` are those in which some row sets `train.authentic`.
    """
    _check_parts(protocol, datasets)
    selector, stages = _Selector(protocol, datasets, authentic_stages), dict[str, StageData]()
    for stage_name, stage in protocol.stages.items():
        tests = selector.create_test_sets(stage_name)
        subsets = {
            (name, attack): Subset(store.apply_attack(name, test.images.samples, attack))
            if attack
            else test.images
            for name, test in tests.items()
            for attack in (None, *stage.attacks)
        }
        inherited = stages[stage.parent] if stage.parent and not stage.train_on else None
        data = inherited or selector.create_training_data(stage_name)
        stages[stage_name] = replace(data, tests=tests, evaluation_subsets=subsets)
    return stages


def _check_parts(protocol: Protocol, datasets: Mapping[str, Dataset]) -> None:
    for stage_name, stage in protocol.stages.items():
        for part, names in (
            ("train", stage.train_on),
            ("val", stage.validation_datasets),
            ("test", stage.test_on),
        ):
            for name, dataset in ((name, datasets[name]) for name in names):
                if part == "val":
                    subset = (
                        dataset.validation_forgeries
                        if dataset.has_forgeries
                        else dataset.validation_authentic
                    )
                elif part == "train":
                    subset = dataset.train if dataset.has_forgeries else dataset.train_authentic
                else:
                    subset = dataset.test
                if not subset:
                    reason = f"the split of '{name}' leaves no '{part}' image to use"
                    raise HarnessError(f"stage '{stage_name}': {reason}")
        for key, names in (("train_on", stage.train_on), ("val_on", stage.val_on)):
            if names and not any(datasets[name].has_forgeries for name in names):
                raise HarnessError(f"stage '{stage_name}': '{key}' has no forgery; add a dataset with masks")


class _Selector:
    """Resolves shared source photos among the stages of a protocol.

    Forgeries are selected first, so that authentic images change no job that trains without them. Within a
    class, test images take precedence over validation images, and those over training images.
    """

    def __init__(
        self, protocol: Protocol, datasets: Mapping[str, Dataset], authentic_stages: Collection[str]
    ) -> None:
        self.protocol, self.datasets = protocol, datasets
        self.authentic_stages = [name for name in protocol.stages if name in authentic_stages]
        self.forgeries = {name: self._select_forgeries(name) for name in protocol.stages}
        self.test_candidates = {name: self._select_authentic_candidates(name) for name in protocol.stages}
        self.authentic = {name: _Selection() for name in protocol.stages}
        for name in reversed(self.authentic_stages):  # descendants first, whose validation data is held out
            self._select_authentic_images(name)

    def create_training_data(self, stage_name: str) -> StageData:
        """Return the data of a stage that trains or has no parent, without its test sets."""
        forgeries, authentic = self.forgeries[stage_name], self.authentic[stage_name]
        train, val = self._combine_selections(stage_name, [forgeries])
        available_count = sum(len(self.datasets[name].train) for name in forgeries.train)
        available_count += sum(len(self.datasets[name].validation_forgeries) for name in forgeries.val)
        data = StageData(train, val, available_count - len(train) - len(val), {}, {})
        if stage_name not in self.authentic_stages:
            return data
        return replace(data, with_authentic=self._combine_selections(stage_name, [forgeries, authentic]))

    def create_test_sets(self, stage_name: str) -> dict[str, TestSet]:
        lineage, tests = self.protocol.get_lineage(stage_name), {}
        authentic = [self.authentic[name] for name in lineage]
        trained_on = _join_training_data([*(self.forgeries[name] for name in lineage), *authentic])
        used_authentic = Subset.concatenate(
            [_join_training_data(authentic), _join_validation_data(authentic)]
        )
        for name, candidates in self.test_candidates[stage_name].items():
            test = self.datasets[name].test
            tests[name] = TestSet(
                Subset.concatenate([test, candidates.exclude_related(used_authentic)]),
                len(test) - len(test.exclude_related(trained_on)),
                trained_on.namespaces == test.namespaces and None not in trained_on.namespaces,
                trained_on.is_decoded,
            )
        return tests

    def _list_descendants(self, stage_name: str) -> list[str]:
        """Return `stage_name` and the stages that start from it, directly or not."""
        return [name for name in self.protocol.stages if stage_name in self.protocol.get_lineage(name)]

    def _get_held_out_forgeries(self, stage_name: str) -> tuple[Subset, Subset]:
        """Return the test and the validation forgeries of `stage_name` and its descendants."""
        stages = [self.protocol.stages[name] for name in self._list_descendants(stage_name)]
        tested = (self.datasets[name].test for stage in stages for name in stage.test_on)
        validated = (
            self.datasets[name].validation_forgeries for stage in stages for name in stage.validation_datasets
        )
        return Subset.concatenate(tested), Subset.concatenate(validated)

    def _select_forgeries(self, stage_name: str) -> _Selection:
        """Except with `split.by: image`, exclude the forgeries that are related to held-out ones."""
        stage, selection = self.protocol.stages[stage_name], _Selection()
        tested, validated = self._get_held_out_forgeries(stage_name)
        held_out = Subset.concatenate([tested, validated])
        for name in stage.train_on:
            train, is_grouped = self.datasets[name].train, self.datasets[name].manifest.by == "group"
            selection.train[name] = train.exclude_related(held_out) if is_grouped else train
        for name in stage.validation_datasets:
            val = self.datasets[name].validation_forgeries
            if self.datasets[name].manifest.by != "image":
                val = val.exclude_related(tested)
            elif stage.val_on:
                digests = {cached.image_digest for cached in tested}
                val = Subset(tuple(cached for cached in val if cached.image_digest not in digests))
            selection.val[name] = val
        for kind, parts in (("training", selection.train), ("validation", selection.val)):
            if parts and not any(parts.values()):
                raise _create_overlap_error(stage_name, f"{kind} image")
        return selection

    def _select_authentic_candidates(self, stage_name: str) -> dict[str, Subset]:
        """Return each test set's authentic images that are unrelated to the forgeries of the lineage."""
        lineage = self.protocol.get_lineage(stage_name)
        forgeries = [self.forgeries[name] for name in lineage]
        last_validated = [selection for selection in forgeries if selection.val][-1:]
        used = Subset.concatenate([_join_training_data(forgeries), _join_validation_data(last_validated)])
        reserved = {
            cached
            for stage in (self.protocol.stages[name] for name in lineage if name in self.authentic_stages)
            for name in (*stage.train_on, *stage.val_on)
            for cached in (*self.datasets[name].train_authentic, *self.datasets[name].validation_authentic)
        }
        return {
            name: Subset(
                tuple(cached for cached in self.datasets[name].authentic if cached not in reserved)
            ).exclude_related(used)
            for name in self.protocol.stages[stage_name].test_on
        }

    def _select_authentic_images(self, stage_name: str) -> None:
        stage, selection = self.protocol.stages[stage_name], self.authentic[stage_name]
        descendants = self._list_descendants(stage_name)
        tested, validated = self._get_held_out_forgeries(stage_name)
        candidates = [subset for name in descendants for subset in self.test_candidates[name].values()]
        trained_on = _join_training_data(
            self.forgeries[name] for name in self.protocol.get_lineage(stage_name)
        )
        excluded = Subset.concatenate([tested, *candidates, trained_on])
        for name in stage.validation_datasets:
            selection.val[name] = self._exclude_authentic(
                name, self.datasets[name].validation_authentic, excluded
            )
        validated_authentic = _join_validation_data(self.authentic[name] for name in descendants)
        excluded = Subset.concatenate([tested, *candidates, validated, validated_authentic])
        for name in stage.train_on:
            selection.train[name] = self._exclude_authentic(
                name, self.datasets[name].train_authentic, excluded
            )
        if not any(selection.train.values()):
            if any(self.datasets[name].train_authentic for name in stage.train_on):
                raise _create_overlap_error(stage_name, "authentic training image")
            raise create_no_authentic_error(self.protocol, stage_name)

    def _exclude_authentic(self, name: str, images: Subset, excluded: Subset) -> Subset:
        """Drop the `images` related to `excluded`, except those that a list names under `split.by: image`."""
        manifest = self.datasets[name].manifest
        listed = set(manifest.excluded_authentic if manifest.by == "image" else ())
        unrelated = set(images.exclude_related(excluded))
        return Subset(
            tuple(cached for cached in images if cached in unrelated or cached.sample.name in listed)
        )

    def _combine_selections(self, stage_name: str, selections: list[_Selection]) -> tuple[Subset, Subset]:
        """Return the training mixture and the validation data. `selections` are merged by dataset."""
        stage, parts, weights = self.protocol.stages[stage_name], [], []
        for name in stage.train_on:
            dataset = self.datasets[name]
            if part := Subset.concatenate(selection.train[name] for selection in selections):
                parts.append(dataset.balance_sources(part))
                weights.append(Fraction(str(stage.sampling_weights.get(name, len(part)))))
            elif stage.sampling_weights and (dataset.has_forgeries or len(selections) > 1):
                raise _create_overlap_error(stage_name, f"training image of '{name}'")
        is_weighted = stage.sampling_weights or any(part.mixture for part in parts)
        train = Subset.create_mixture(parts, weights) if is_weighted else Subset.concatenate(parts)
        return train, _join_validation_data(selections)


def _join_training_data(selections: Iterable[_Selection]) -> Subset:
    return Subset.concatenate(subset for selection in selections for subset in selection.train.values())


def _join_validation_data(selections: Iterable[_Selection]) -> Subset:
    return Subset.concatenate(subset for selection in selections for subset in selection.val.values())


def create_no_authentic_error(protocol: Protocol, stage_name: str) -> HarnessError:
    names = list(protocol.stages[stage_name].train_on)
    cards = [name for name in names if protocol.data[name].is_card]
    customs = [name for name in names if protocol.data[name].is_custom]
    if any(protocol.data[name].authentic for name in names):
        fix = "enlarge the 'train' split of the entry with 'authentic', or name some in its list"
    elif cards or customs:
        fix = f"set data.{(cards or customs)[0]}.authentic to {'true' if cards else 'a directory of them'}"
    else:
        fix = "add a dataset with 'data.NAME.authentic' to 'train_on'"
    return HarnessError(
        f"stage '{stage_name}': 'train.authentic' is set, but there is no authentic training image; {fix}"
    )


def _create_overlap_error(stage_name: str, description: str) -> HarnessError:
    return HarnessError(
        f"stage '{stage_name}': every {description} shares a source photo with a held-out one"
    )
