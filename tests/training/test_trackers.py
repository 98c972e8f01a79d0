import io
import json
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness.config.runtime import RuntimeConfig
from harness.config.training import TrainingConfig
from harness.errors import HarnessError
from harness.training import checkpoint, trackers
from harness.training.trackers import TrackedJob, Tracker
from harness.training.trainer import Trainer
from tests.support import list_job_directories
from tests.training.test_updates import FixedLoader, SmallDetector

EPOCH_ENDS, STEP_COUNT = [12, 24, 36], 12
LOGGED_STEPS = [10, 12, 22, 24, 34, 36]


@pytest.fixture(autouse=True)
def offline_wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def train(runs, names, crash_call=None, interrupt_call=None):
    """Train for three epochs. `crash_call` is the loss call that raises, without a checkpoint."""
    detector, calls = SmallDetector(), iter(range(1, 1000))

    def compute_loss(images, masks):
        if (call := next(calls)) == crash_call:
            raise RuntimeError("crashed")
        if call == interrupt_call:
            signal.raise_signal(signal.SIGTERM)
        noise = torch.rand(()) + random.random() + np.random.rand()
        return {name: noise * term for name, term in SmallDetector.loss(detector, images, masks).items()}

    detector.loss = compute_loss
    (directory := runs / "jobs" / "small-main-seed0-abc").mkdir(parents=True, exist_ok=True)
    config = TrainingConfig(epochs=3, batch=2, ema=0.5)
    trainer = Trainer(detector, config, 0, FixedLoader(STEP_COUNT), FixedLoader(1), float)
    history, _ = trainer.run(directory, Tracker(names, TrackedJob(directory, runs, "small", {"seed": 0})))
    return detector, history


def train_with_interruptions(runs, names, monkeypatch):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_save_due", lambda self: not self.epoch_state.step)
    with pytest.raises(RuntimeError, match="crashed"):
        train(runs, names, crash_call=25)  # after step 22 is logged, and with a checkpoint at step 12
    with pytest.raises(KeyboardInterrupt):
        train(runs, names, interrupt_call=13)  # in the validation after step 24
    return train(runs, names)


def read_events(directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(directory), {"images": 0}).Reload()


def test_tensorboard_has_each_step_once_after_resuming(tmp_path, monkeypatch):
    detector, history = train_with_interruptions(tmp_path, ["tensorboard"], monkeypatch)
    events = read_events(tmp_path / "tensorboard" / "small-main-seed0-abc")
    assert [event.step for event in events.Scalars("lr")] == LOGGED_STEPS
    assert [event.step for event in events.Scalars("step/loss_mask")] == [10, 22, 34]
    for tag, column in [("train/loss_norm", "train_loss_norm"), ("val/loss", "val_loss")]:
        expected = [metrics.to_row()[column] for metrics in history]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(expected)

    assert [event.step for event in events.Images("val/predictions")] == EPOCH_ENDS
    best_index = np.argmin([metrics.val_loss for metrics in history])
    image = Image.open(io.BytesIO(events.Images("val/predictions")[best_index].encoded_image_string))
    images, masks, _ = FixedLoader(1).batches[0]
    panels = [images[0, 0], masks[0, 0], detector.eval()(images).sigmoid().detach()[0, 0]]
    np.testing.assert_allclose(np.asarray(image)[:4, :, 0], torch.cat(panels, 1) * 255, atol=0.51)


def read_wandb_rows(path):
    """Read the history from a transaction log of LevelDB's format: 32 KiB blocks of framed fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload = path.read_bytes(), 7, b""
    while (offset := offset if -offset % 2**15 >= 7 else offset + -offset % 2**15) + 7 <= len(data):
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        payload, offset = payload + data[offset + 7 : offset + 7 + length], offset + 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            record, payload = Record.FromString(payload), b""
            if items := record.history.item:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_continues_one_run_with_each_step_once(tmp_path, monkeypatch):
    import wandb

    try:
        _, history = train_with_interruptions(tmp_path, ["wandb"], monkeypatch)
    finally:
        wandb.teardown()
    paths = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    rows = [row for path in paths for row in read_wandb_rows(path)]
    assert len({path.name for path in paths}) == 1
    assert [row["_step"] for row in rows] == LOGGED_STEPS
    assert [row["val/loss"] for row in rows if "val/predictions" in row] == [row.val_loss for row in history]
    assert not list(tmp_path.glob("jobs/*/wandb.json"))


def test_failing_tracker_that_draws_random_numbers_changes_nothing(tmp_path, monkeypatch):
    steps = []

    def write(self, step, scalars, image):
        steps.append(step)
        torch.rand(()), random.random(), np.random.rand()
        if step == 24:
            raise OSError("the tracker's disk is full")

    def train_and_draw(runs, names):
        detector, history = train(runs, names)
        draws = [torch.rand(()).item(), random.random(), np.random.rand()]
        return detector.state_dict(), [metrics.val_loss for metrics in history], draws

    monkeypatch.setattr(trackers._TensorBoardWriter, "write", write)
    results = train_and_draw(tmp_path / "tracked", ["tensorboard"]), train_and_draw(tmp_path / "plain", [])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert steps == LOGGED_STEPS[:4]


def test_tracked_job_equals_an_untracked_one_and_clean_removes_its_logs(run, harness):
    def read_job():
        (directory,) = list_job_directories()
        names = sorted(path.name for path in directory.rglob("*"))
        return directory, names, (directory / "weights.safetensors").read_bytes()

    run()
    expected = read_job()
    Path("runs").rename("first")
    run("--tracker", "tensorboard", "--workers", "1")
    assert read_job() == expected and "already trained" in run().stderr
    assert len(read_events(Path("runs/tensorboard", expected[0].name)).Scalars("val/f1")) == 3
    harness("clean", "tensorboard")
    assert not Path("runs/tensorboard").exists()


def test_invalid_runtime_settings_are_rejected_before_decoding(run, monkeypatch):
    with pytest.raises(HarnessError, match="did you mean 'wandb'"):
        harness.run("study.yaml", trackers="wand")
    with pytest.raises(HarnessError, match="at least 1, not 0"):
        RuntimeConfig(workers=0)
    monkeypatch.setattr("harness.config.runtime.find_spec", lambda name: None)
    assert "pip install 'forgery-harness[wandb]'" in run("--tracker", "wandb", status=2).stderr
    assert not Path("runs/cache").exists()
