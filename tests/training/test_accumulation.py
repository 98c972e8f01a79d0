import copy
import shlex
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness import Detector
from harness.config.training import TrainingConfig
from harness.data.loader import BatchLoader
from harness.runner import job as job_module
from harness.training.trainer import Trainer
from tests.support import add_detector, create_custom_dataset, list_job_directories, replace_in_file


class ConvDetector(Detector):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 1, 3, padding=1)

    def forward(self, images):
        return self.layer(images)


def add_oom_detector(max_images, failure="torch.empty(2**60)"):
    """Add a detector that runs out of memory for more than `max_images` images."""
    forward = f"images[:, :1] + self.bias if len(images) <= {max_images} else {failure}"
    add_detector("oversized", forward, trainable=True)


@pytest.mark.parametrize(("batch", "accumulate"), [(12, 3), (7, 2), (11, 5), (9, 4), (5, 5), (7, 4)])
def test_micro_batches_match_full_batch_steps(project, batch, accumulate):
    batches, detector = BatchLoader(create_custom_dataset().train, batch, torch.device("cpu")), ConvDetector()
    reference, losses = copy.deepcopy(detector), []
    optimizer = torch.optim.SGD(reference.parameters(), lr=1)
    for images, masks, _ in batches.iterate_shuffled(0, 1, []):
        optimizer.zero_grad()
        (loss := reference.loss(images, masks)).backward()
        optimizer.step()
        losses += [loss.detach()] * len(images)
    input_sizes = []
    detector.register_forward_pre_hook(lambda _, inputs: input_sizes.append(len(inputs[0])))
    trainer = Trainer(
        detector, TrainingConfig(batch=batch, accumulate=accumulate), 0, batches, batches, float
    )
    loss = trainer.train_steps(torch.optim.SGD(detector.parameters(), lr=1), 1, lambda: None)
    assert sum(input_sizes[:accumulate]) == batch
    torch.testing.assert_close(loss, torch.stack(losses).mean())
    torch.testing.assert_close(detector.state_dict(), reference.state_dict())


def test_micro_batch_sizes_are_minimal_and_at_least_two():
    for batch in range(2, 25):
        for accumulate in range(1, batch // 2 + 1):
            config = TrainingConfig(batch=batch, accumulate=accumulate)
            assert (
                len(config.get_micro_batch_sizes(batch)) == accumulate
                and max(config.get_micro_batch_sizes(batch)) == config.micro_batch_size
            )
            for images in range(2, batch + 1):
                sizes = config.get_micro_batch_sizes(images)
                assert (
                    sum(sizes) == images and min(sizes) >= 2 and max(sizes) <= max(config.micro_batch_size, 3)
                )
    assert TrainingConfig(batch=1).get_micro_batch_sizes(1) == [1]


def test_excessive_accumulation_is_rejected(run):
    assert "set 'accumulate' to 4 or less" in run("--set", "train.accumulate=5", status=2).stderr


def test_accumulation_changes_the_job_key_only_above_one(run):
    (default_job,) = run().record["jobs"]
    assert list(default_job["recipe"]) == ["epochs", "batch", "optimizer", "schedule", "augment", "select"]
    assert run("--set", "train.accumulate=1").record["jobs"] == [default_job]
    replace_in_file("study.yaml", "batch: 4", "batch: 4\n  accumulate: 2")
    (split_job,) = run().record["jobs"]
    assert split_job["key"] != default_job["key"] and split_job["recipe"]["accumulate"] == 2
    assert "batch 4 in 2 micro-batches" in Path("leaderboards/study.md").read_text()
    batch_counts = [
        load_file(directory / "weights.safetensors")["layers.1.num_batches_tracked"]
        for directory in list_job_directories()
    ]
    assert sorted(batch_counts) == sorted([3 * default_job["chosen_epoch"], 6 * split_job["chosen_epoch"]])


@pytest.mark.parametrize(
    "failure",
    [
        "torch.empty(2**60)",
        "(_ for _ in ()).throw(torch.OutOfMemoryError('Tried to allocate 2 GiB'))",
        "(_ for _ in ()).throw(RuntimeError('MPS backend out of memory (MPS allocated: 9 GB)'))",
    ],
    ids=["cpu", "cuda", "mps"],
)
def test_out_of_memory_error_names_the_job_and_a_working_override(run, failure):
    add_oom_detector(2, failure)
    replace_in_file("study.yaml", "[tiny]", "[{name: oversized, label: Big v1.5}, tiny]")
    failed, finished = run(status=1).record["jobs"]
    assert failed["reason"].startswith("Big v1.5, main, seed 0 ran out of memory on cpu with 4 images")
    assert finished["status"] == "done"
    # In validation, scoring and profiling too, more than two images would fail.
    jobs = run(*shlex.split(failed["reason"].partition(", use ")[2])).record["jobs"]
    (fixed,) = (job for job in jobs if job["detector"] == "Big v1.5")
    assert (fixed["status"], fixed["recipe"]["batch"], fixed["recipe"]["accumulate"]) == ("done", 4, 2)


def test_accumulation_is_not_suggested_if_it_cannot_reduce_memory(run):
    add_oom_detector(0)
    (job,) = run("--detector", "oversized", "--set", "train.accumulate=2", status=1).record["jobs"]
    assert "for micro-batches of 1" in job["reason"] and job["reason"].endswith("train.accumulate=4")
    (job,) = run("--detector", "oversized", "--set", "train.accumulate=4", status=1).record["jobs"]
    assert "which accumulation cannot lower" in job["reason"]
    replace_in_file("detectors/tiny.py", "super().__init__()", "super().__init__(); nn.Linear(2**30, 2**30)")
    assert "for its weights alone" in run(status=1).record["jobs"][0]["reason"]


def test_memory_is_freed_before_the_error_is_reported(run, monkeypatch):
    built, alive, place = [], [], job_module.move_to_device
    monkeypatch.setattr(
        job_module,
        "move_to_device",
        lambda model, device: built.append(weakref.ref(model)) or place(model, device),
    )
    monkeypatch.setattr(
        "harness.utils.logging.logger.debug", lambda text, **_: alive.append(built and built[0]())
    )
    add_oom_detector(2)
    run("--detector", "oversized", status=1)
    assert len(built) == 1 and alive[-1] is None
