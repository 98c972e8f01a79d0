import copy
import shutil
from pathlib import Path

import pytest
import torch
from functorch.compile import make_boxed_func
from safetensors.torch import load_file
from torch._dynamo.backends.common import aot_autograd

from harness import Detector
from harness.config.runtime import RuntimeConfig
from harness.config.training import TrainingConfig
from harness.data.loader import BatchLoader
from harness.inference import device
from harness.nn import without_autocast
from harness.training import compilation
from harness.training.trainer import Trainer
from tests.support import (
    add_detector,
    create_custom_dataset,
    get_score_row,
    interrupt_in_epoch,
    list_job_directories,
    replace_in_file,
)

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def compile_with(monkeypatch):
    """Replace Inductor by functions that receive each traced graph and its inputs."""

    def install_backend(forward=lambda graph, *inputs: graph(*inputs), backward=None):
        graphs, original_compile = [], torch.compile

        def create_compiler(call):
            def compile_graph(graph, _):
                graphs.append(graph)
                return make_boxed_func(lambda *inputs: call(graph, *inputs))

            return compile_graph

        backend = aot_autograd(
            fw_compiler=create_compiler(forward), bw_compiler=create_compiler(backward or forward)
        )
        monkeypatch.setattr(
            torch,
            "compile",
            lambda function, options, **rest: original_compile(function, backend=backend, **rest),
        )
        return graphs

    yield install_backend
    torch.compiler.reset()


def train_and_delete_job(run, *arguments, **options):
    """Return a run's result and weights, and delete its job directory."""
    result = run(*arguments, **options)
    weights = load_file(list_job_directories()[0] / "weights.safetensors")
    shutil.rmtree("runs/jobs")
    return result, weights


def create_failing_runner(call, error=RuntimeError("no kernel")):  # noqa: B008
    calls = iter(range(1, 1000))

    def run_graph(graph, *inputs):
        outputs = graph(*inputs)
        if next(calls) == call:
            raise error
        return outputs

    return run_graph


@pytest.mark.parametrize(
    ("mode", "target", "pass_count", "expected"),
    [
        ("auto", CUDA, 2000, True),
        ("auto", CUDA, 1999, False),
        ("auto", CPU, 10**6, False),
        ("auto", torch.device("mps"), 10**6, False),
        ("always", CPU, 1, True),
        ("never", CUDA, 10**6, False),
    ],
)
def test_should_compile_depends_on_mode_device_and_pass_count(mode, target, pass_count, expected):
    assert compilation.should_compile(RuntimeConfig(compile=mode), target, pass_count) is expected


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ create_compiler on the CPU")
def test_inductor_matches_eager_training_including_dropout(run):
    # Adam amplifies the rounding of a gradient near zero. Dropout2d's mask is independent of memory layout.
    replace_in_file("study.yaml", "name: adam", "name: sgd")
    replace_in_file("detectors/tiny.py", "Dropout(0.1)", "Dropout2d(0.3)")
    replace_in_file("study.yaml", "batch: 4", "batch: 5")
    (eager, expected), (compiled, weights) = (
        train_and_delete_job(run),
        train_and_delete_job(run, "--compile", "always"),
    )
    assert [result.record["jobs"][0]["compiled"] for result in (eager, compiled)] == [False, True]
    assert "float32, compiled, with" in Path("leaderboards/study.md").read_text()
    torch.testing.assert_close(weights, expected)


def test_only_full_training_batches_are_compiled_in_every_job(run, compile_with):
    sizes = []
    graphs = compile_with(
        lambda graph, *inputs: (
            sizes.extend(len(tensor) for tensor in inputs if tensor.shape[1:] == (3, 16, 16))
            or graph(*inputs)
        ),
        lambda graph, *inputs: graph(*inputs),
    )
    replace_in_file("study.yaml", "batch: 4", "batch: 5")
    replace_in_file("study.yaml", "[tiny]", "[tiny, {name: tiny, label: wide, options: {width: 6}}]")
    with torch._dynamo.config.patch(recompile_limit=1):
        jobs = run("--compile", "always").record["jobs"]
    assert [job["compiled"] for job in jobs] == [True, True]
    assert len(graphs) == 2 * 2 and sizes == [5] * (2 * 3 * 2)


@pytest.mark.parametrize(
    "runners",
    [
        {"forward": create_failing_runner(1)},
        {"backward": create_failing_runner(1)},
        {"backward": create_failing_runner(5, torch.OutOfMemoryError("graphs take more"))},
    ],
    ids=["forward", "backward", "later"],
)
def test_failed_compilation_does_not_change_the_weights(run, compile_with, runners):
    _, expected = train_and_delete_job(run)
    compile_with(**runners)
    result, weights = train_and_delete_job(run, "--compile", "always")
    assert result.stderr.count("runs eagerly, as it failed when compiled") == 1
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_partly_compiled_job_is_not_deterministic(run, compile_with, monkeypatch):
    monkeypatch.setattr("harness.training.checkpoint.Checkpoint.is_save_due", lambda _: True)
    compile_with(backward=create_failing_runner(5, torch.OutOfMemoryError("graphs take more")))
    (job,) = run("--deterministic", "--compile", "always").record["jobs"]
    assert job["compiled"] and not job["deterministic"] and "only a part" in job["inexact"]


def test_untraceable_loss_runs_eagerly_and_is_logged(run, compile_with):
    compile_with()
    add_detector("branching", "images[:, :1] + (self.bias if images.mean() > 0 else 0)", trainable=True)
    (job,) = run("--detector", "branching", "--compile", "always").record["jobs"]
    assert (job["status"], job["compiled"]) == ("done", False)
    assert "runs eagerly" in (list_job_directories()[0] / "log.txt").read_text()


def test_detector_error_is_the_same_when_compiled(run, compile_with):
    compile_with()
    add_detector("wrong", "images[:, :1]", trainable=True, loss="self.bias + images.view(7)")
    arguments = "--detector", "wrong", "--compile"
    eager, compiled = (run(*arguments, mode, status=1).record["jobs"][0] for mode in ("never", "always"))
    assert compiled["reason"] == eager["reason"] and "wrong.py, line 10" in eager["reason"]


def test_partly_compiled_job_is_recorded_as_compiled(run, compile_with):
    compile_with()
    with interrupt_in_epoch(2):
        run("--compile", "always", status=130)
    assert run().record["jobs"][0]["compiled"]


class MixedPrecisionDetector(Detector):
    """Its second layer disables autocast."""

    def __init__(self):
        super().__init__()
        self.autocast_layer, self.exact = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)
        self.unused = torch.nn.Parameter(torch.ones(()))

    def forward(self, images):
        features = self.autocast_layer(images[:, :1])
        with without_autocast(images.device):
            return self.exact(features.float())


def compute_gradients(detector, compiled, accumulate=1):
    detector, batches = copy.deepcopy(detector), BatchLoader(create_custom_dataset().train, 6, CPU)
    trainer = Trainer(
        detector, TrainingConfig(batch=6, accumulate=accumulate), 0, batches, batches, float, compiled
    )
    trainer.compute_gradients(*next(batches.iterate_in_order()))
    return {name: weight.grad for name, weight in detector.named_parameters()}


def test_gradients_survive_graph_replay(project, compile_with):
    storages = []

    def forward(graph, *inputs):
        for storage in storages:
            storage.fill_(255)  # NaN, where a CUDA graph would put its activations
        return graph(*inputs)

    def backward(graph, *inputs):
        outputs = [grad if grad is None else grad.contiguous().clone() for grad in graph(*inputs)]
        storages.extend(grad.untyped_storage() for grad in outputs if grad is not None)
        return outputs

    compile_with(forward, backward)
    detector = MixedPrecisionDetector()
    torch.testing.assert_close(compute_gradients(detector, True, 3), compute_gradients(detector, False))
    assert len(storages) == 3 * 4


def test_compiled_steps_match_eager_autocast_precision(project, compile_with, monkeypatch):
    compile_with()
    detector = MixedPrecisionDetector()
    exact = compute_gradients(detector, False)
    monkeypatch.setattr(device, "_has_bf16", lambda _: True)
    rounded = compute_gradients(detector, False)
    assert not torch.equal(rounded["autocast_layer.weight"], exact["autocast_layer.weight"])
    torch.testing.assert_close(compute_gradients(detector, True), rounded, rtol=1e-5, atol=1e-8)


def test_bfloat16_training_converges_and_scoring_uses_float32(run, monkeypatch):
    monkeypatch.setattr(device, "_has_bf16", lambda _: True)
    seen = set()

    def record_dtype(module, _, output):
        if isinstance(module, torch.nn.Conv2d):
            seen.add((module.training, output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        assert get_score_row(run("--set", "train.epochs=15").record, "tiny")["value"] > 0.9
        assert {dtype for training, dtype in seen if training} == {torch.bfloat16}
        seen.clear()
        run("--set", "train.epochs=15", "--set", "score.sweep.step=0.02")
    assert seen == {(False, torch.float32)}
    assert (
        load_file(list_job_directories()[0] / "weights.safetensors")["layers.0.weight"].dtype == torch.float32
    )
