import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode

from harness.config.training import TrainingConfig
from harness.data.loader import BatchLoader
from harness.inference.registry import DetectorFile
from harness.runner import job
from harness.training.optimizer import compute_learning_rate
from harness.training.trainer import Trainer
from tests.support import (
    add_detector,
    create_custom_dataset,
    get_score_row,
    interrupt_in_epoch,
    list_job_directories,
    replace_in_file,
)

CPU = torch.device("cpu")


def read_history(directory):
    with (directory / "history.csv").open() as file:
        return [
            {key: float(value) for key, value in row.items() if key != "seconds"}
            for row in csv.DictReader(file)
        ]


def compute_rates(schedule, losses):
    config = TrainingConfig.model_validate(
        {"epochs": len(losses), "schedule": schedule, "optimizer": {"lr": 1}}
    )
    return [compute_learning_rate(config, losses[:epoch]) for epoch in range(len(losses))]


def test_step_schedule_halves_every_ten_epochs():
    assert compute_rates({"name": "step"}, [1] * 21) == [1] * 10 + [0.5] * 10 + [0.25]


def test_plateau_schedule_halves_after_five_epochs_without_improvement():
    assert compute_rates({"name": "plateau"}, [3, 2, 2, 4, 2, 2, 2, 1, 1]) == [1] * 7 + [0.5] * 2


@pytest.mark.parametrize("name", ["plateau", "cosine"])
def test_schedules_agree_with_torch(name):
    losses = (np.random.default_rng(0).random(60) + np.linspace(1, 0, 60)).tolist()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    # Torch waits one epoch longer than its patience.
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=4, threshold=0)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    expected = []
    for loss in losses:
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        plateau.step(loss) if name == "plateau" else cosine.step()
    assert compute_rates({"name": name}, losses) == pytest.approx(expected)


@pytest.mark.parametrize("resident", [False, True])
def test_epoch_yields_every_image_once_with_its_mask_transformed_equally(project, resident):
    train = create_custom_dataset().train
    originals = train.gather_pixels(range(len(train)))
    orientations = [
        [np.rot90(view, k, (1, 2)) for view in (original, original[..., ::-1]) for k in range(4)]
        for original in originals
    ]
    known = {
        oriented.tobytes(): (index, variant)
        for index, variants in enumerate(orientations)
        for variant, oriented in enumerate(variants)
    }

    def list_epoch(number):
        batches = BatchLoader(train, 5, CPU, resident=resident).iterate_shuffled(
            0, number, ["hflip", "vflip", "transpose"]
        )
        pixels = torch.cat([torch.cat([(images * 255).round(), masks], 1) for images, masks, _ in batches])
        return [known[sample.byte().numpy().tobytes()] for sample in pixels]

    assert sorted(index for index, _ in list_epoch(1)) == list(range(12))
    assert list_epoch(1) == list_epoch(1) != list_epoch(2)
    assert {variant for number in range(6) for _, variant in list_epoch(number)} == set(range(8))


@pytest.mark.parametrize(("size", "expected"), [(11, [11]), (5, [5, 5, 2]), (1, [1] * 12), (20, [12])])
def test_last_batch_of_one_image_is_dropped(project, size, expected):
    assert [
        len(images)
        for images, *_ in BatchLoader(create_custom_dataset().train, size, CPU).iterate_shuffled(0, 1, [])
    ] == expected


def test_training_steps_never_read_a_tensor_value(project):
    subset = create_custom_dataset().train
    with FakeTensorMode(allow_non_fake_inputs=True):  # whose tensors have no values to read
        detector = DetectorFile(Path("detectors/tiny.py")).load_class()()
        batches = BatchLoader(subset, 4, CPU, resident=True)
        trainer = Trainer(detector, TrainingConfig(augment=["hflip"]), 0, batches, batches, float)
        assert trainer.train_steps(torch.optim.SGD(detector.parameters()), 1, lambda: None).shape == ()


def test_training_converges_and_writes_its_history(run):
    record = run("--set", "train.epochs=15").record
    assert (
        get_score_row(record, "tiny")["value"]
        > 0.9
        > 0.5
        > get_score_row(record, "Mean training mask")["value"]
    )
    assert [row["epoch"] for row in read_history(list_job_directories()[0])] == list(range(1, 16))


@pytest.mark.parametrize(("select", "epoch"), [("loss", 2), ("f1", 3), ("last", 4)])
def test_stored_weights_are_from_the_selected_epoch(run, monkeypatch, select, epoch):
    run("--set", f"train.epochs={epoch}", "--set", "train.select=last")
    (shorter,) = list_job_directories()
    losses, f1s = iter([3.0, 1.0, 2.0, 1.0]), iter([0.1, 0.2, 0.9, 0.3])
    monkeypatch.setattr(Trainer, "_compute_val_loss", lambda self: next(losses))
    monkeypatch.setattr("harness.runner.job.compute_best_mean_f1", lambda counts: next(f1s))
    record = run(
        "--set", "train.epochs=4", "--set", f"train.select={select}", "--set", "detectors.0.options.notes=b"
    ).record
    (longer,) = set(list_job_directories()) - {shorter}
    assert record["jobs"][0]["chosen_epoch"] == epoch
    torch.testing.assert_close(
        *(load_file(directory / "weights.safetensors") for directory in (shorter, longer)), rtol=0, atol=0
    )


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_resumed_run_equals_an_uninterrupted_run(run, optimizer):
    replace_in_file("study.yaml", "name: adam", f"name: {optimizer}")
    replace_in_file("study.yaml", "epochs: 3", "epochs: 6\n  schedule: {name: plateau, patience: 1}")
    uninterrupted = run().record
    (directory,) = list_job_directories()
    expected = read_history(directory), (directory / "weights.safetensors").read_bytes()
    Path("runs").rename("first")

    with interrupt_in_epoch(4):
        run(status=130)
    resumed = run()
    assert "resuming after epoch 3" in resumed.stderr and "epoch 3/6" not in resumed.stderr
    assert (read_history(directory), (directory / "weights.safetensors").read_bytes()) == expected
    assert resumed.record["scores"] == uninterrupted["scores"]
    assert not (directory / "resume.pt").exists()


@pytest.mark.parametrize("settings", [[], ["--set", "score.sweep.step=0.02"]])
def test_validation_split_is_predicted_once(run, monkeypatch, settings):
    sizes, maps = [], job._predict_maps
    monkeypatch.setattr(
        job, "_predict_maps", lambda *arguments: sizes.append(len(arguments[-1])) or maps(*arguments)
    )
    first = run(*settings).record
    assert sizes == [4, 8]
    shutil.rmtree(list_job_directories()[0] / "counts")
    assert run(*settings).record["scores"] == first["scores"]


def test_fine_tuning_starts_from_the_parents_weights(run):
    add_detector("linear", "images[:, :1] + self.bias", trainable=True, loss="-self.bias")
    replace_in_file("study.yaml", "{name: adam, lr: 3e-2}", "{name: sgd, lr: 1, momentum: 0}")
    replace_in_file(
        "study.yaml", "[mine]}", "[mine]}\n  tune: {from: main, train_on: mine, train: {epochs: 1}}"
    )
    run("--detector", "linear")
    weights = [load_file(directory / "weights.safetensors") for directory in list_job_directories()]
    assert [state["bias"].item() for state in weights] == [9, 12]
