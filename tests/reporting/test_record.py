"""Reading and serializing records."""

import json
from pathlib import Path

import pytest

from harness import HarnessError
from harness.artifacts.record import Record, read_record, serialize_record
from tests.stored.make import STORED

RECORD_PATHS = [
    STORED / "record-2.json",
    STORED / "release-0.1.0/leaderboards/sample.json",
    *sorted((Path(__file__).parents[2] / "leaderboards").glob("*.json")),
]


@pytest.mark.parametrize("path", RECORD_PATHS, ids=lambda path: path.stem)
def test_round_trip_preserves_text(path):
    text = path.read_text(encoding="utf-8")
    assert serialize_record(Record.model_validate(json.loads(text))) == text


def test_unknown_keys_are_preserved():
    content = json.loads(RECORD_PATHS[0].read_bytes())
    content["jobs"][0]["energy"] = 1.5
    assert Record.model_validate(content).to_dict() == content


def test_missing_key_is_reported_with_its_location(tmp_path):
    content = json.loads(RECORD_PATHS[0].read_bytes())
    del content["scores"][3]["cut"]
    (tmp_path / "record.json").write_text(json.dumps(content))
    with pytest.raises(HarnessError, match=r"record\.json is corrupt \('scores\.3\.cut'"):
        read_record(tmp_path / "record.json")
