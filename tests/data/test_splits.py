import hashlib

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from harness.config.data import SplitConfig
from harness.data.splits import compute_part_sizes, split_names
from harness.errors import HarnessError
from harness.utils.grouping import find_connected_groups

source_mappings = st.lists(
    st.sets(st.integers(0, 150).map(str), min_size=1, max_size=2), min_size=10, max_size=60
).map(lambda sources: {f"image{index}": photos for index, photos in enumerate(sources)})


def create_unrelated_sources(count):
    return {f"image{index}": [str(index)] for index in range(count)}


@given(source_mappings, st.integers(0, 9), st.sampled_from(["image", "group"]), st.randoms())
def test_split_is_a_partition_independent_of_input_order(sources, seed, by, random):
    assume(max(map(len, find_connected_groups(sources))) <= len(sources) / 5)
    split = SplitConfig(train=0.6, val=0.2, test=0.2, by=by, seed=seed)
    parts = split_names(sources, split)
    assert sorted(name for names in parts.values() for name in names) == sorted(sources)
    assert split_names(dict(random.sample(list(sources.items()), len(sources))), split) == parts
    if by == "group":
        train, val, test = ({photo for name in names for photo in sources[name]} for names in parts.values())
        assert not train & val and not train & test and not val & test


@given(source_mappings)
def test_groups_are_the_connected_components(sources):
    names = list(sources)
    _, labels = connected_components(
        csr_array([[bool(sources[a] & sources[b]) for a in names] for b in names])
    )
    expected = [
        sorted(name for name, label in zip(names, labels, strict=True) if label == component)
        for component in set(labels)
    ]
    assert sorted(find_connected_groups(sources)) == sorted(expected)


def test_split_depends_only_on_names_and_seed():
    def sort_by_hash(seed):
        digest = lambda name: hashlib.sha256(f'[{seed}, "{name}"]'.encode()).hexdigest()  # noqa: E731
        return sorted(create_unrelated_sources(20), key=digest)

    for seed in (0, 1):
        parts = split_names(
            create_unrelated_sources(20), SplitConfig(train=10, val=3, test=5, by="image", seed=seed)
        )
        expected = {
            "test": sort_by_hash(seed)[:5],
            "val": sort_by_hash(seed)[5:8],
            "train": sort_by_hash(seed)[8:18],
        }
        assert parts == {part: sorted(names) for part, names in expected.items()}


@pytest.mark.parametrize("total", [7, 10, 461, 5123])
@pytest.mark.parametrize("fractions", [(0.7, 0.1, 0.2), (1 / 3, 1 / 3, 1 / 3), (0.55, 0.3, 0.15)])
def test_fractions_that_sum_to_one_assign_every_sample(total, fractions):
    requested = dict(zip(("train", "val", "test"), fractions, strict=True))
    sizes = compute_part_sizes(SplitConfig(**requested), total)
    assert sum(sizes.values()) == total
    assert all(abs(sizes[part] - requested[part] * total) <= 1 for part in requested)


def test_infeasible_sizes_are_rejected():
    with pytest.raises(HarnessError, match="asks for 11 forged images, and there are 10"):
        split_names(create_unrelated_sources(10), SplitConfig(train=8, val=1, test=2))
    with pytest.raises(HarnessError, match="rounds to 0"):
        split_names(create_unrelated_sources(10), SplitConfig(train=0.5, val=0.01, test=0.1))
    with pytest.raises(HarnessError, match="so few source photos"):
        split_names(
            {name: ["one"] for name in create_unrelated_sources(10)}, SplitConfig(train=6, val=2, test=2)
        )
