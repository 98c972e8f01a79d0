"""Stored jobs hold copies of released detectors, which import the current `harness.nn`."""

import sys
from importlib.resources import files
from io import BytesIO
from types import ModuleType
from zipfile import ZipFile

import pytest

from harness import Detector

with ZipFile(BytesIO((files("harness.artifacts") / "release_0_1_sources.zip").read_bytes())) as archive:
    SOURCES = {
        name: archive.read(name)
        for name in archive.namelist()
        if name.startswith("detectors/") and name.endswith(".py")
    }


@pytest.mark.parametrize("path", SOURCES)
def test_released_detector_source_imports(path, monkeypatch):
    module = ModuleType("released_detector")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(SOURCES[path], path, "exec"), vars(module))
    assert any(isinstance(value, type) and Detector in value.__bases__ for value in vars(module).values())
