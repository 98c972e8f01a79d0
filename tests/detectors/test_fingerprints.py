"""Shipped code counts in job keys by its declared version, so its numerics may change only with that version.

After incrementing a version, store the new numbers: .venv/bin/python -m tests.detectors.test_fingerprints
"""

import csv
import json
import sys
from contextlib import chdir
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch

from harness import Detector
from harness.artifacts.job_directory import RESULTS_VERSION
from harness.artifacts.usage_locks import scope_usage_locks
from harness.config.catalog import DETECTORS, PROTOCOLS, SHIPPED_DETECTORS
from harness.config.evaluation import ToleranceConfig
from harness.config.runtime import RuntimeConfig
from harness.inference.registry import DetectorFile
from harness.runner.execution import execute_plan
from harness.runner.plan import make_plan
from harness.training.fingerprint import compute_probe_values, create_probe_batch
from tests.stored.make import write_project
from tests.support import get_offline_options

STORED = Path(__file__).parents[1].resolve() / "stored" / "fingerprints.json"
TORCH_VERSION = torch.__version__.partition("+")[0]
# mantra-net works at full resolution throughout, and splicebuster needs more than 25 windows.
IMAGE_SIZES = {"mantra-net": 32, "splicebuster": 128}
ENGINE = "engine"
TRAINING_CONFIGS = [
    "{optimizer: {name: adam, lr: 3e-2, weight_decay: 0.1}, schedule: {name: cosine}, select: f1}",
    "{optimizer: {name: adamw, lr: .03, weight_decay: 0.1}, schedule: {name: step, every: 1}, accumulate: 2}",
    "{optimizer: {name: sgd, lr: 0.5}, augment: [hflip, vflip, transpose], select: last}",
]
# Training is in float32, where processors differ by about 1e-6. Another RNG stream differs by over 1e-2.
TRAINING_TOLERANCE = 1e-4


@cache
def list_cases():
    """Return the training configurations of the engine, and each detector's option sets, as JSON text."""
    cases = {name: {json.dumps(get_offline_options(name), sort_keys=True)} for name in SHIPPED_DETECTORS}
    for protocol in PROTOCOLS.list_entries():
        for row in make_plan(protocol).specs:
            options = {
                name: value
                for name, value in get_offline_options(row.file.name).items()
                if name != "backbone"
            }
            options |= {
                name: value
                for name, value in row.options.to_python(keep_null=True).items()
                if name != "pretrained"
            }
            options = {name: value for name, value in options.items() if not row.file.is_default(name, value)}
            cases[row.file.name].add(json.dumps(options, sort_keys=True))
    return {ENGINE: TRAINING_CONFIGS} | {name: sorted(option_sets) for name, option_sets in cases.items()}


def get_declared(name):
    """Return the versions, and the defaults, which job keys omit."""
    if name == ENGINE:
        return {"versions": [RESULTS_VERSION], "defaults": {}}
    defaults = {option: repr(default) for option, (_, default) in load_file(name).get_option_types().items()}
    return {"versions": [RESULTS_VERSION, load_file(name).version], "defaults": defaults}


def load_file(name):
    return DetectorFile(DETECTORS.find_path(name))


def measure_case(name, case):
    if name != ENGINE:
        build = partial(load_file(name).load_class(), **json.loads(case))
        return compute_probe_values(build, *create_probe_batch(IMAGE_SIZES.get(name, 64)))
    with TemporaryDirectory() as directory, chdir(directory), scope_usage_locks():
        write_project()
        overrides = [
            "stages.tune=null",
            "stages.main.test_on=mine",
            "train.optimizer=null",
            f"stages.main.train={case}",
        ]
        (outcome,) = execute_plan(
            make_plan("sample.yaml", overrides), Path("data"), RuntimeConfig("cpu")
        ).outcomes.values()
        *_, last_epoch = csv.DictReader((outcome.job_directory.path / "history.csv").read_text().splitlines())
    return {column: float(last_epoch[column]) for column in ("train_loss", "val_loss")}


def list_undeclared_changes(name, stored, measure):
    """Compare with the `stored` entry of `name`, unless a version has changed. `measure` takes a case."""
    declared = get_declared(name)
    if stored["versions"] != declared["versions"]:
        return []
    tolerance = TRAINING_TOLERANCE if name == ENGINE else ToleranceConfig().fingerprints
    return [
        f"{name}: the default of '{option}' was {default}"
        for option, default in stored["defaults"].items()
        if declared["defaults"].get(option, default) != default
    ] + [
        f"{name} with {case}: expected {expected}, got {actual}"
        for case, expected in stored["fingerprints"].items()
        if case in list_cases()[name] and (actual := measure(case)) != pytest.approx(expected, rel=tolerance)
    ]


@pytest.mark.parametrize("name", [ENGINE, *SHIPPED_DETECTORS])
def test_fingerprints_change_only_with_a_version(name):
    stored = json.loads(STORED.read_bytes())
    changes = list_undeclared_changes(name, stored["entries"][name], partial(measure_case, name))
    version_name = "RESULTS_VERSION" if name == ENGINE else "its version, or RESULTS_VERSION for harness.nn"
    assert not changes, f"stored with torch {stored['torch']}; if this is intended, increment {version_name}"


def test_every_version_and_option_set_is_stored():
    stored = json.loads(STORED.read_bytes())["entries"]
    actual = {name: entry | {"fingerprints": list(entry["fingerprints"])} for name, entry in stored.items()}
    expected = {name: get_declared(name) | {"fingerprints": cases} for name, cases in list_cases().items()}
    assert actual == expected, f"run python -m {__name__}"


def test_every_detector_with_a_version_is_listed_as_shipped():
    versioned_names = [
        name for name, path in DETECTORS.list_entries().items() if b"\n    version = " in path.read_bytes()
    ]
    assert versioned_names == list(SHIPPED_DETECTORS)


def test_changed_constant_is_reported_until_the_version_is_incremented(monkeypatch):
    stored, file = json.loads(STORED.read_bytes())["entries"]["hp-fcn"], load_file("hp-fcn")
    monkeypatch.setattr(sys.modules[__name__], "load_file", lambda _: file)
    file.source = file.source.replace(b"L2_PENALTY = 1e-5", b"L2_PENALTY = 2e-5")
    assert list_undeclared_changes("hp-fcn", stored, partial(measure_case, "hp-fcn"))
    file.version += 1
    assert not list_undeclared_changes("hp-fcn", stored, partial(measure_case, "hp-fcn"))


def test_fingerprint_matches_analytic_loss_and_gradient_in_float64():
    class Scaled(Detector):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(0.3))

        def forward(self, images):
            return (self.scale * images[:, :1]).float()

    images, masks = create_probe_batch(16)
    red, targets = images[:, :1].numpy(), masks.numpy()
    probability = 1 / (1 + np.exp(-0.3 * red))
    loss = -np.mean(targets * np.log(probability) + (1 - targets) * np.log(1 - probability))
    expected = {
        "loss": loss,
        "gradient norm": abs(np.mean((probability - targets) * red)),
        "map cross-entropy": loss,
    }
    assert compute_probe_values(Scaled, images, masks) == pytest.approx(expected, rel=1e-12)
    assert torch.get_default_dtype() == torch.float32


def store_fingerprints(names):
    """Measure `names`, or all. A new torch may initialise differently, which needs no new version."""
    stored, entries, changes = json.loads(STORED.read_bytes()), {}, []
    for name, cases in list_cases().items():
        if names and name not in names:
            if name in stored["entries"]:
                entries[name] = stored["entries"][name]
            continue
        fingerprints = {case: measure_case(name, case) for case in cases}
        entries[name] = get_declared(name) | {"fingerprints": fingerprints}
        if name in stored["entries"] and stored["torch"] == TORCH_VERSION:
            changes += list_undeclared_changes(name, stored["entries"][name], fingerprints.get)
    if changes:
        sys.exit("\n".join(["Nothing is stored, since these changed under the same version:", *changes]))
    STORED.write_text(json.dumps({"torch": TORCH_VERSION, "entries": entries}, indent=1) + "\n")


if __name__ == "__main__":
    store_fingerprints(sys.argv[1:])
