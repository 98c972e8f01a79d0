import copy
import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager

from harness.config.catalog import list_standalone_detectors
from harness.config.training import TrainingConfig
from harness.data.loader import BatchLoader, create_batch_loader
from harness.inference.device import choose_device, configure_process, move_to_device
from harness.inference.registry import DetectorFile
from harness.training.compilation import scope_compilation
from harness.training.optimizer import create_optimizer
from harness.training.trainer import Trainer
from tests.support import (
    add_detector,
    create_custom_dataset,
    create_shipped_detector,
    get_offline_options,
    get_score_row,
    interrupt_in_epoch,
    list_job_directories,
    replace_in_file,
)

pytestmark = pytest.mark.cuda


def test_cuda_is_the_default():
    assert choose_device().type == "cuda"


@pytest.mark.parametrize("resident", [True, False])
def test_batches_match_the_cpu(project, resident):
    train = create_custom_dataset().train
    sources = (
        BatchLoader(train, 5, choose_device(), resident=resident),
        BatchLoader(train, 5, torch.device("cpu")),
    )
    on_cuda, on_cpu = (list(source.iterate_shuffled(0, 1, ["hflip", "transpose"])) for source in sources)
    torch.testing.assert_close(on_cuda, on_cpu, check_device=False)


@pytest.mark.parametrize("name", list_standalone_detectors())
def test_steps_are_fused_channels_last_and_never_synchronize(project, name):
    device, config = choose_device(), TrainingConfig(augment=["hflip", "vflip"])
    detector, batches = (
        move_to_device(create_shipped_detector(name), device),
        create_batch_loader(device, create_custom_dataset(64).train, 4),
    )
    if not any(parameter.requires_grad for parameter in detector.parameters()):
        pytest.skip("nothing to train")
    optimizer = create_optimizer(detector, config.optimizer)
    assert optimizer.defaults["fused"] and batches.device_cache.is_cuda
    assert next(batches.iterate_in_order())[0].is_contiguous(memory_format=torch.channels_last)
    trainer = Trainer(detector, config, 0, batches, batches, float)
    trainer.train_steps(optimizer, 1, lambda: None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.train_steps(optimizer, 2, lambda: None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_training_is_under_bfloat16_autocast(run):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    matrix = "torch.ones(2, 2, device=images.device)"
    expected = "torch.bfloat16 if self.training else torch.float32"
    loss = f"self.bias * {{{expected}: 1}}[({matrix} @ {matrix}).dtype]"
    add_detector("probe", "images[:, :1]", trainable=True, loss=loss)
    assert "bf16" in run("--detector", "probe", device="cuda").record["jobs"][0]["device"]


@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_training_converges_when_resumed_on_any_device(run, first, second):
    replace_in_file("study.yaml", "epochs: 3", "epochs: 15")
    with interrupt_in_epoch(4):
        run(device=first, status=130)
    resumed = run(device=second)
    assert "resuming" in resumed.stderr and get_score_row(resumed.record, "tiny")["value"] > 0.9


@pytest.mark.parametrize("accumulate", [1, 2])
def test_graphs_are_replayed_and_match_eager_training(project, monkeypatch, accumulate):
    """With dropout, batch statistics and a short last batch. In float32, for a tight tolerance."""
    monkeypatch.setattr("harness.inference.device._has_bf16", lambda _: False)
    configure_process(device := choose_device())
    eager = move_to_device(DetectorFile(Path("detectors/tiny.py")).load_class()(), device)
    compiled, batches = copy.deepcopy(eager), create_batch_loader(device, create_custom_dataset().train, 5)
    config, skipped = TrainingConfig(batch=5, accumulate=accumulate), counters["inductor"]["cudagraph_skips"]

    def train_epochs(detector):
        trainer = Trainer(detector, config, 0, batches, batches, float, detector is compiled)
        optimizer = torch.optim.SGD(detector.parameters(), lr=0.1)
        return [trainer.train_steps(optimizer, epoch, lambda: None) for epoch in range(5)]

    with scope_compilation(True):
        actual = train_epochs(compiled)
        assert list(get_manager(device.index).get_roots())
    assert counters["inductor"]["cudagraph_skips"] == skipped
    torch.testing.assert_close(
        (actual, compiled.state_dict()), (train_epochs(eager), eager.state_dict()), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("name", ["mpif-net", "tripinet"])
def test_compiled_gradients_match_eager_for_shipped_detectors(project, monkeypatch, name):
    """Over enough batches for the graphs to be recorded and then replayed."""
    monkeypatch.setattr("harness.inference.device._has_bf16", lambda _: False)
    configure_process(device := choose_device())
    detector, batches = (
        move_to_device(create_shipped_detector(name), device).train(),
        create_batch_loader(device, create_custom_dataset(64).train, 2),
    )

    def run_steps(compiled):
        trainer = Trainer(detector, TrainingConfig(batch=2), 0, batches, batches, float, compiled)
        for batch in islice(batches.iterate_in_order(), 4):
            detector.zero_grad()
            torch.manual_seed(0)
            loss = trainer.compute_gradients(*batch)[0].item()
            yield (
                loss,
                torch.cat(
                    [weight.grad.flatten() for weight in detector.parameters() if weight.grad is not None]
                ),
            )

    with scope_compilation(True):
        actual = list(run_steps(True))
    for (loss, gradient), (eager_loss, eager_gradient) in zip(actual, run_steps(False), strict=True):
        assert loss == pytest.approx(eager_loss, rel=1e-3)
        assert (gradient - eager_gradient).norm() < 0.02 * eager_gradient.norm()


def test_consecutive_compiled_jobs_converge(run):
    record = run("--compile", "always", "--seeds", "0,1", "--set", "train.epochs=15", device="cuda").record
    assert [job["compiled"] for job in record["jobs"]] == [True, True]
    assert get_score_row(record, "tiny")["value"] > 0.9


@pytest.mark.parametrize(
    ("name", "mode"),
    [("tiny", "always"), ("mpif-net", "never"), ("tripinet", "never"), ("timm-seg", "never")],
)
def test_deterministic_runs_are_bit_identical_with_or_without_interruption(run, name, mode):
    entry = {"name": name, "options": {} if name == "tiny" else get_offline_options(name)}
    replace_in_file("study.yaml", "[tiny]", json.dumps([entry]))
    replace_in_file("study.yaml", "size: 16", "size: 64")
    replace_in_file("study.yaml", "3e-2", "1e-4")

    def train_weights():
        (job,) = run("--deterministic", "--compile", mode, device="cuda").record["jobs"]
        assert job["deterministic"] and job["compiled"] == (mode == "always"), job
        return (list_job_directories()[0] / "weights.safetensors").read_bytes()

    expected = train_weights()
    shutil.rmtree("runs/jobs")
    with interrupt_in_epoch(2):
        run("--deterministic", "--compile", mode, device="cuda", status=130)
    assert train_weights() == expected


def test_nondeterministic_backward_operation_is_reported(run):
    loss = "torch.nn.functional.adaptive_avg_pool2d(self(images), 3).square().mean()"
    add_detector("pooled", "images[:, :1] + self.bias", trainable=True, loss=loss)
    (job,) = run("--detector", "pooled", "--deterministic", device="cuda").record["jobs"]
    assert not job["deterministic"] and "adaptive_avg_pool2d_backward" in job["inexact"]


def test_out_of_memory_frees_the_gpu_for_the_next_job(run, request):
    torch.cuda.empty_cache()
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    memory_limit = torch.cuda.memory_reserved() + 2**31  # others may be using the rest of the GPU
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    block = "torch.empty(3 * 2**28, dtype=torch.uint8, device=images.device)"
    add_detector("oversized", f"images[:, :1] + self.bias * len([{block} for _ in images])", trainable=True)
    replace_in_file("study.yaml", "[tiny]", "[oversized, tiny]")
    before = torch.cuda.memory_reserved()
    failed, done = run(device="cuda", status=1).record["jobs"]
    assert failed["reason"].endswith("use --detector oversized --set stages.main.train.accumulate=2")
    assert done["status"] == "done" and torch.cuda.memory_reserved() < before + 2**29
