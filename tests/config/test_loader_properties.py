"""Property tests of mask pairing, splits and the protocol loader."""

import copy
import json
import unicodedata
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness.config.data import SplitConfig
from harness.config.loader import load_protocol
from harness.data.sources import custom
from harness.data.splits import split_names
from harness.errors import HarnessError
from harness.runner.plan import make_plan
from tests.support import PROTOCOL

shared_directory_settings = settings(
    max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
stems = st.lists(st.text("12aé _.", min_size=1, max_size=3).map("n{}".format), min_size=1, unique=True)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(stems, st.randoms())
def test_every_image_is_paired_or_reported(tmp_path_factory, names, random):
    root = tmp_path_factory.mktemp("pairs")
    for directory in "im":
        (root / directory).mkdir()
    masks = {}
    for name in names:
        image = root / "i" / (name + random.choice([".JPG", ".png", ".tiff"]))
        stem = unicodedata.normalize(random.choice(["NFC", "NFD"]), random.choice([name, name.upper()]))
        suffixes = random.sample(["", "_gt", "-GT", "_mask"], random.choice([0, 1, 1, 1, 2]))
        masks[image] = [root / "m" / f"{stem}{suffix}.png" for suffix in suffixes]
        for path in (image, *masks[image], root / "i" / "_list.txt"):
            path.touch()
    listing, unpaired_count = custom.list_directory_pairs(root / "i", root / "m", [])
    assert {sample.image: [sample.mask] for sample in listing.samples} == {
        image: mask_paths for image, mask_paths in masks.items() if len(mask_paths) == 1
    }
    assert sorted(issue.file for issue in listing.issues) == sorted(
        str(image) for image, mask_paths in masks.items() if len(mask_paths) != 1
    )
    assert unpaired_count == 0


@given(st.lists(st.integers(1, 20), min_size=4, max_size=4), st.integers(0, 2**64 - 1))
def test_split_counts_are_exact_and_train_size_does_not_affect_other_splits(sizes, seed):
    train, val, test, more = sizes
    names = {f"n{index}": [] for index in range(sum(sizes))}
    small, large = (
        split_names(names, SplitConfig(train=size, val=val, test=test, seed=seed))
        for size in (train, train + more)
    )
    assert [len(small[part]) for part in ("train", "val", "test")] == [train, val, test]
    assert (small["val"], small["test"]) == (large["val"], large["test"])
    assert set(small["train"]) < set(large["train"])


def list_key_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from list_key_paths(value[key], (*path, key))


@pytest.fixture
def document(project):
    """Every key of the project's protocol, with the defaults spelled out."""
    protocol = make_plan("study.yaml").protocol
    full = protocol.model_dump(by_alias=True, exclude={"data"})
    full["data"] = {"mine": protocol.data["mine"].model_dump(exclude={"split": {"manifest"}})}
    Path("full.yaml").write_text(json.dumps(full))
    assert load_protocol(Path("full.yaml"))[0] == protocol
    return full


strings = st.sampled_from(["", "mine", "main", "tiny", "full.yaml", "name", "~x", "a\0", "(", "1e-4", "sgd"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | strings | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(strings, inner, max_size=2),
    max_leaves=3,
)


@shared_directory_settings
@given(st.data(), values)
def test_arbitrary_value_is_accepted_or_rejected_with_location(document, data, value):
    *outer, key = data.draw(st.sampled_from(list(list_key_paths(document))[1:]))
    parent = changed = copy.deepcopy(document)
    for step in outer:
        parent = parent[step]
    parent[key] = value
    Path("full.yaml").write_text(json.dumps(changed))
    assert get_plan_error("full.yaml").startswith(("full.yaml:", "planned"))


@shared_directory_settings
@given(st.integers(0, len(PROTOCOL)), st.integers(0, 9), st.text(":-[]{}&*!|>'\"#,\n\t \\é0", max_size=3))
def test_arbitrary_text_edit_is_accepted_or_rejected_with_location(project, offset, deleted_count, inserted):
    Path("study.yaml").write_text(
        PROTOCOL[:offset] + inserted + PROTOCOL[offset + deleted_count :], encoding="utf-8"
    )
    assert get_plan_error("study.yaml").startswith(("study.yaml:", "planned"))


def get_plan_error(name):
    try:
        make_plan(name)
    except HarnessError as error:
        return str(error)
    return "planned"


@settings(shared_directory_settings, max_examples=30)
@given(st.booleans(), st.integers(2, 8), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans())
def test_layout_and_line_ends_do_not_change_a_protocol(document, flow, indent, line_end, has_bom):
    text = yaml.safe_dump(document, default_flow_style=flow, indent=indent, width=10**6)
    Path("saved.yaml").write_bytes(text.replace("\n", line_end).encode("utf-8-sig" if has_bom else "utf-8"))
    assert load_protocol(Path("saved.yaml"))[0] == load_protocol(Path("study.yaml"))[0]
