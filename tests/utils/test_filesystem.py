"""The checksummed JSON format."""

import json

import pytest

from harness.utils.filesystem import format_checksummed_json, read_checksummed_json, write_checksummed_json
from harness.utils.hashing import hash_json
from tests.stored.make import STORED

VALUES = [{"a": [1, 0.25]}, {}, {"value": 1}, {"value": 1, "a": 2}, {"checksum": "a"}, [1, 2], "text", False]


@pytest.mark.parametrize("value", VALUES)
def test_checksummed_json_round_trips(tmp_path, value):
    write_checksummed_json(path := tmp_path / "a.json", value)
    assert read_checksummed_json(path) == value


@pytest.mark.parametrize("value", VALUES)
def test_cache_file_of_release_0_1_is_valid(tmp_path, value):
    (path := tmp_path / "a.json").write_text(json.dumps({"checksum": hash_json(value), "value": value}))
    assert read_checksummed_json(path) == value


@pytest.mark.parametrize("name", ["job.json", "threshold.json"])
def test_released_job_files_serialize_to_same_bytes(name):
    paths = list((STORED / "release-0.1.0").rglob(name))
    assert paths
    for path in paths:
        assert format_checksummed_json(read_checksummed_json(path)).encode() == path.read_bytes()


@pytest.mark.parametrize(
    "text", ['{"a": 1}', '{"a": 1, "checksum": null}', '{"a": 1, "checksum": "0"}', "[1]", ""]
)
def test_file_without_valid_checksum_reads_as_none(tmp_path, text):
    (path := tmp_path / "a.json").write_text(text)
    assert read_checksummed_json(path) is None
