"""Clipping, weight averaging, loss scaling, loss terms and early stopping, through `Trainer`."""

import copy
import csv
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from harness import Detector
from harness.config.training import TrainingConfig
from harness.data.batch import Batch
from harness.errors import HarnessError
from harness.training.trainer import Trainer
from harness.training.updates import WeightAverage

PLAIN_SGD = {"name": "sgd", "lr": 1, "momentum": 0}


class FixedLoader:
    """Yields the same batches of two images in every epoch."""

    device, batch_size = torch.device("cpu"), 2

    def __init__(self, step_count):
        self.epoch_size, self.subset = 2 * step_count, range(2 * step_count)
        images = torch.rand(step_count, 2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        self.batches = [Batch(batch, batch[:, :1].round(), {}) for batch in images]

    def get_batch_starts(self):
        return self.subset[::2]

    def iterate_in_order(self):
        return iter(self.batches)

    def iterate_shuffled(self, seed, epoch, augment, first_step=0):
        return iter(self.batches[first_step:])


class LinearDetector(Detector):
    """Its gradient is always (-3, -4)."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def loss(self, images, masks):
        return {"first": -3 * self.weight[0], "second": -4 * self.weight[1]}


class SmallDetector(Detector):
    def __init__(self, gain=1):
        super().__init__()
        torch.manual_seed(0)
        self.gain = gain
        self.layers = nn.Sequential(
            nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Conv2d(4, 1, 1)
        )

    def forward(self, images):
        return self.layers(images)

    def loss(self, images, masks):
        return {"mask": self.gain * super().loss(images, masks), "norm": self.layers[0].weight.square().sum()}


def train(detector, directory, step_count=2, compute_val_f1=float, compiled=False, **settings):
    config = TrainingConfig.model_validate({"epochs": 1, "batch": 2} | settings)
    directory.mkdir(exist_ok=True)
    trainer = Trainer(detector, config, 0, FixedLoader(step_count), FixedLoader(1), compute_val_f1, compiled)
    return trainer.run(directory)[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"clip_grad_norm": 1}, [1.2, 1.6]),
        ({"clip_grad_norm": 1, "accumulate": 2, "precision": "fp16"}, [1.2, 1.6]),
        ({"clip_grad_norm": 6}, [6, 8]),
    ],
)
def test_clipping_applies_to_the_unscaled_gradient_of_the_whole_batch(tmp_path, settings, expected):
    train(detector := LinearDetector(), tmp_path, optimizer=PLAIN_SGD, **settings)
    assert detector.weight.tolist() == pytest.approx(expected, rel=1e-5)


def test_each_step_uses_its_scheduled_rate(tmp_path):
    schedule = {"name": "linear", "interval": "step", "warmup_epochs": 1}
    optimizer = PLAIN_SGD | {"groups": [{"match": "weight", "lr_scale": 2}]}
    history = train(detector := LinearDetector(), tmp_path, epochs=3, optimizer=optimizer, schedule=schedule)
    assert detector.weight[0].item() == 3 * 2 * (0 + 0.5 + 1 + 0.75 + 0.5 + 0.25)
    assert [metrics.lr for metrics in history] == [0.5, 0.75, 0.25]


def test_averaged_weights_are_validated_and_kept_but_not_trained(tmp_path):
    detector, validated = LinearDetector(), []

    def record_weight():
        validated.append(detector.weight[0].item())
        return 0.0

    history = train(detector, tmp_path, 2, record_weight, epochs=2, optimizer=PLAIN_SGD, ema=0.75)
    # The weights 3, 6, 9, 12 have the averages 3, 3.75, 5.0625, 6.796875.
    assert validated == [3.75, 6.796875] and detector.weight[0].item() == 6.796875
    assert [metrics.val_loss for metrics in history] == [-31.25, -56.640625]
    assert [metrics.train_loss for metrics in history] == [-12.5, -62.5]


def test_average_equals_torchs_with_buffers_and_tied_and_frozen_parameters():
    network = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    network[2].weight = network[0].weight
    network[2].bias.requires_grad_(False)
    reference = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.6), use_buffers=True)
    average, optimizer = WeightAverage(network, 0.6), torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(4):
        network(torch.rand(5, 3)).square().mean().backward()
        optimizer.step()
        average.update()
        reference.update_parameters(network)
    trained = copy.deepcopy(network.state_dict())
    with average.apply_to_detector():
        expected = reference.module.state_dict() | {"1.num_batches_tracked": torch.tensor(4)}
        torch.testing.assert_close(dict(network.state_dict()), dict(expected))
    torch.testing.assert_close(network.state_dict(), trained, rtol=0, atol=0)


@pytest.mark.parametrize(("accumulate", "compiled"), [(1, False), (2, False), (2, True)])
def test_history_has_a_column_for_each_loss_term(tmp_path, monkeypatch, accumulate, compiled):
    compile_function = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **_: compile_function(function, backend="aot_eager", fullgraph=True),
    )
    train(LinearDetector(), tmp_path, compiled=compiled, optimizer=PLAIN_SGD, accumulate=accumulate)
    (row,) = csv.DictReader((tmp_path / "history.csv").read_text().splitlines())
    assert list(row)[:6] == ["epoch", "lr", "train_loss", "val_loss", "val_f1", "seconds"]
    assert [row[f"train_loss{suffix}"] for suffix in ("", "_first", "_second")] == ["-12.5", "-4.5", "-8.0"]


@pytest.mark.parametrize(
    ("select", "epoch_count", "kept_epoch"), [("loss", 4, 2), ("f1", 5, 3), ("last", 4, 4)]
)
def test_early_stopping_monitors_the_selected_score(tmp_path, monkeypatch, select, epoch_count, kept_epoch):
    losses, scores = iter([3, 1, 1, 2, 0]), iter([0.1, 0.1, 0.3, 0.3, 0.2])
    monkeypatch.setattr(Trainer, "_compute_val_loss", lambda _: next(losses))
    settings = {"epochs": 9, "optimizer": PLAIN_SGD, "select": select, "early_stopping": {"patience": 2}}
    for _ in range(2):  # the second run resumes the stopped one, and must take no step
        history = train(detector := LinearDetector(), tmp_path, 1, scores.__next__, **settings)
        assert (len(history), detector.weight[0].item()) == (epoch_count, 3 * kept_epoch)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("auto", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_precision_applies_to_training_only(tmp_path, precision, dtype):
    detector, seen = SmallDetector(), set()
    detector.register_forward_hook(lambda module, _, output: seen.add((module.training, output.dtype)))
    train(detector, tmp_path, precision=precision)
    assert seen == {(True, dtype), (False, torch.float32)}


def test_overflowing_step_changes_neither_momentum_nor_mean_loss(tmp_path):
    detector, gains = LinearDetector(), iter([torch.inf, 1, 1, 1])
    detector.loss = lambda *_: -(detector.weight[0] + 1) * next(gains)
    (metrics,) = train(detector, tmp_path, 3, precision="fp16", optimizer=PLAIN_SGD | {"momentum": 0.5})
    assert (detector.weight[0].item(), metrics.train_loss) == (1 + 1.5, -1.5)


def test_persistent_overflow_fails(tmp_path):
    with pytest.raises(HarnessError, match=r"set train\.precision to bf16 or fp32"):
        train(SmallDetector(gain=1e20), tmp_path, 32, precision="fp16")


def test_batch_norm_failure_on_one_image_names_the_setting(tmp_path):
    detector = SmallDetector()
    detector.layers.insert(0, nn.AdaptiveAvgPool2d(1))
    with pytest.raises(HarnessError, match=r"at least twice train\.accumulate"):
        train(detector, tmp_path, accumulate=2)


@pytest.mark.parametrize("name", ["adamw", "sgd", "nadam", "adafactor", "muon", "madgrad"])
def test_run_interrupted_at_every_step_equals_an_uninterrupted_one(tmp_path, name):
    settings = {
        "epochs": 2,
        "optimizer": {"name": name, "weight_decay": 0.1, "groups": [{"match": "*.3.*", "lr_scale": 2}]},
        "schedule": {"name": "cosine", "interval": "step", "warmup_epochs": 0.5},
        "ema": 0.5,
        "clip_grad_norm": 1,
        "precision": "fp16",
        "select": "last",
    }
    expected_detector, history, run_count = SmallDetector(gain=40), None, 0  # the first steps overflow
    expected = train(expected_detector, tmp_path / "whole", 4, **settings)
    while history is None:
        detector, run_count = SmallDetector(gain=40), run_count + 1
        detector.register_forward_hook(
            lambda module, *_: signal.raise_signal(signal.SIGTERM) if module.training else None
        )
        try:
            history = train(detector, tmp_path / "parts", 4, **settings)
        except KeyboardInterrupt:
            assert run_count <= 8
    assert run_count == 9
    assert [replace(row, seconds=0) for row in history] == [replace(row, seconds=0) for row in expected]
    torch.testing.assert_close(detector.state_dict(), expected_detector.state_dict(), rtol=0, atol=0)
    assert not torch.equal(detector.layers[3].weight, SmallDetector().layers[3].weight)


def test_page_names_the_precision_that_was_used(run):
    (job,) = run("--set", "train.precision=fp16", "--set", "train.accumulate=4").record["jobs"]
    assert (
        job["device"].endswith(", fp16")
        and job["device"] in next(Path("leaderboards").glob("study-*.md")).read_text()
    )
