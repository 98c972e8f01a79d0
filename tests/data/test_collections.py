"""IMDLBenCo's balanced and test-set files, which combine several sources."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import pytest

from harness.errors import HarnessError
from harness.runner.plan import make_plan
from harness.runner.preparation import prepare_data


@pytest.fixture(autouse=True)
def sources(project):
    """Under `peer/`: a directory of 6 forgeries, and a list of 2 forgeries and 1 authentic image."""
    for index, image in enumerate(sorted(Path("images").iterdir())[:9]):
        mask = Path("masks", f"{image.stem}_gt.png")
        directories = ("mani/Tp", "mani/Gt") if index < 6 else ("images", "masks")
        for file, directory in zip((image, mask), directories, strict=True):
            Path("peer", directory).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, f"peer/{directory}/{index % 6}.png")
    pairs = [["images/0.png", "masks/0.png"], ["images/1.png", "masks/1.png"], ["images/2.png", "Negative"]]
    Path("peer/pairs.json").write_text(json.dumps(pairs))
    Path("peer/balanced.json").write_text('[["ManiDataset", "mani"], ["JsonDataset", "peer/pairs.json"]]')
    Path("peer/tests.json").write_text('{"Set A": "mani", "Set B": "pairs.json"}')


def prepare(*overrides, **options):
    return prepare_data(make_plan("study.yaml", overrides), Path("data"), **options)


def test_data_check_reads_both_files(harness):
    report = json.loads(harness("data", "check", "peer/balanced.json", "--json").stdout)
    assert (report["forged"], report["authentic"]) == (8, 1)
    assert report["attributes"] == {"dataset": {"mani": 6, "pairs": 2}}
    reports = map(json.loads, harness("data", "check", "peer/tests.json", "--json").stdout.splitlines())
    assert [(report["dataset"], report["forged"]) for report in reports] == [("Set A", 6), ("Set B", 2)]


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("peer", [(6, "1/2"), (2, "1/2")]),
        ("[mine, peer]", [(12, "12/20"), (6, "4/20"), (2, "4/20")]),
        ("{mine: 1, peer: 1}", [(12, "1/2"), (6, "1/4"), (2, "1/4")]),
    ],
)
def test_the_sources_of_a_balanced_file_share_its_weight_equally(train_on, expected):
    entry = "data.peer={pairs: peer/balanced.json, split: {train: 1.0, by: image}}"
    train = prepare(entry, f"stages.main={{train_on: {train_on}, val_on: mine}}").stages["main"].train
    assert list(train.mixture) == [(size, Fraction(weight)) for size, weight in expected]
    assert [cached.attributes["dataset"] for cached in train.samples[-8:]] == ["mani"] * 6 + ["pairs"] * 2


def test_each_test_set_is_a_column_and_can_be_missing():
    overrides = ["data.peer={pairs: peer/tests.json}", "stages.main.test_on=[peer, mine]"]
    data = prepare(*overrides, "tables=[{datasets: peer}]")
    assert {column.dataset: count for column, count in data.layouts[0].forgery_counts.items()} == {
        "Set A": 6,
        "Set B": 2,
    }
    Path("peer/pairs.json").unlink()
    assert list(prepare(*overrides, skip_missing=True).stages["main"].tests) == ["Set A", "mine"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[["ManiDataset", "mani"], ["images/0.png", "masks/0.png"]]', 'entry 2 must be "ManiDataset"'),
        ('[["ManiDataset", "absent"]]', "there is no 'absent'"),
        ('[["ManiDataset", "mani"], ["ManiDataset", "./mani"]]', "is listed twice"),
        ('[["JsonDataset", "invalid.json"]]', "is a balanced file too"),
        ('{"A": "mani", "A": "pairs.json"}', "'A' is listed twice"),
        ('{"A": 3}', "must map each test set's name to a path"),
        ('{"mine": "mani"}', "'mine' is already under 'data'"),
        ('{"A": "mani",}', "invalid.json:1:.*bad JSON"),
    ],
)
def test_an_invalid_file_is_rejected(text, message):
    Path("peer/invalid.json").write_text(text)
    with pytest.raises(HarnessError, match=message):
        prepare("data.peer={pairs: peer/invalid.json}", "stages.main.test_on=peer")


def test_a_test_set_file_cannot_be_trained_on():
    with pytest.raises(HarnessError, match="'peer' is a file of test sets"):
        prepare("data.peer={pairs: peer/tests.json}", "stages.main.train_on=peer")
