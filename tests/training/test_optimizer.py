import re
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from pydantic import ValidationError
from timm.optim import param_groups_layer_decay
from torch import nn

from harness.artifacts.job_key import select_non_defaults
from harness.config.optimization import OptimizerConfig
from harness.config.training import TrainingConfig
from harness.errors import HarnessError
from harness.training.optimizer import check_optimizer, compute_learning_rate, create_optimizer


def create_network():
    encoder = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    network = nn.ModuleDict({"encoder": encoder, "head": nn.Linear(2, 2), "teacher": nn.Linear(2, 2)})
    network.teacher.requires_grad_(False)
    return network


def get_settings_by_name(network, **settings):
    optimizer = create_optimizer(network, OptimizerConfig.model_validate(settings))
    names = {weight: name for name, weight in network.named_parameters()}
    return {
        names[weight]: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for weight in group["params"]
    }


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "constant", "warmup_epochs": 1.5}, [0, 3, 6, 9, 9, 9]),
        (
            {"name": "cosine", "interval": "step", "warmup_epochs": 1, "min_lr": 1},
            [0, 4.5, 9, 7.8284, 5, 2.1716],
        ),
        ({"name": "cosine", "warmup_epochs": 1, "min_lr": 1}, [0, 4.5, 9, 9, 5, 5]),
        ({"name": "linear", "interval": "step", "min_lr": 3}, [9, 8, 7, 6, 5, 4]),
        ({"name": "poly", "interval": "step", "power": 2}, [9, 6.25, 4, 2.25, 1, 0.25]),
        ({"name": "poly"}, [9, 9, 6.2483, 6.2483, 3.3484, 3.3484]),
        ({"name": "step", "every": 1, "min_lr": 3}, [9, 9, 4.5, 4.5, 3, 3]),
        ({"name": "plateau", "patience": 1, "min_lr": 5}, [9, 9, 9, 9, 5, 5]),
    ],
)
def test_schedules_match_hand_worked_rates(schedule, expected):
    config = TrainingConfig.model_validate({"epochs": 3, "optimizer": {"lr": 9}, "schedule": schedule})
    rates = [compute_learning_rate(config, [1] * epoch, half / 2) for epoch in range(3) for half in range(2)]
    assert rates == pytest.approx(expected, abs=1e-4)


def test_first_matching_group_applies_and_norms_and_biases_do_not_decay():
    groups = [
        {"match": "encoder.0.*", "lr_scale": 0.25, "weight_decay": 0.5},
        {"match": "enc*", "lr_scale": 0.5},
    ]
    assert get_settings_by_name(
        create_network(), lr=4, weight_decay=0.1, groups=groups, decay_norm_and_bias=False
    ) == {
        "encoder.0.weight": (1, 0.5),
        "encoder.0.bias": (1, 0),
        "encoder.1.weight": (2, 0),
        "encoder.1.bias": (2, 0),
        "head.weight": (4, 0.1),
        "head.bias": (4, 0),
    }


def test_tied_parameter_matches_by_any_name():
    network = create_network()
    network.head.weight = network.encoder[0].weight
    settings = get_settings_by_name(network, lr=1, groups=[{"match": "head.weight", "lr_scale": 2}])
    assert settings["encoder.0.weight"] == (2, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": [{"match": "encoder"}]}, "matches no parameter; did you mean 'encoder.*'?"),
        ({"groups": [{"match": "backbone.*"}]}, "detector has 'encoder.*', 'head.*'"),
        ({"groups": [{"match": "teacher.*"}]}, "only frozen parameters"),
        ({"groups": [{"match": "*"}, {"match": "head.*"}]}, "groups.1.match: 'head.*' matches only"),
        ({"layer_decay": 0.9}, "no trainable timm backbone"),
    ],
)
def test_settings_without_effect_are_rejected(settings, message):
    with pytest.raises(HarnessError, match=re.escape(message)):
        check_optimizer(create_network(), OptimizerConfig.model_validate(settings))


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_resnet", "test_efficientnet"])
def test_layer_decay_of_a_nested_feature_extractor_equals_timms_for_the_classifier(name):
    with torch.device("meta"):
        classifier, extractor = timm.create_model(name), timm.create_model(name, features_only=True)
        network = nn.ModuleDict({"body": extractor, "decoder": nn.Linear(2, 2)})
    groups = param_groups_layer_decay(classifier, layer_decay=0.5)
    scales = {weight: group["lr_scale"] for group in groups for weight in group["params"]}
    expected = {key.replace(".", "_"): scales[weight] for key, weight in classifier.named_parameters()}
    settings = get_settings_by_name(network, lr=1, layer_decay=0.5)
    assert settings.pop("decoder.weight") == settings.pop("decoder.bias") == (1, 0)
    actual = {re.sub(r"body\.(model\.)?", "", key).replace(".", "_"): lr for key, (lr, _) in settings.items()}
    assert actual == {key: expected[key] for key in actual} and len(set(actual.values())) > 3


def test_timm_optimizer_has_its_own_default_betas_in_the_job_key():
    default, explicit = OptimizerConfig(name="lion"), OptimizerConfig(name="lion", betas=[0.9, 0.999])
    assert create_optimizer(create_network(), default).defaults["betas"] == (0.9, 0.99)
    assert create_optimizer(create_network(), explicit).defaults["betas"] == (0.9, 0.999)
    assert select_non_defaults(default) != select_non_defaults(explicit)
    for name in ("lion", "adan", "adafactor", "rmsprop"):
        config = OptimizerConfig(name=name)
        assert OptimizerConfig.model_validate(config.model_dump()) == config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": {"name": "adahessian"}}, "needs second derivatives"),
        ({"optimizer": {"name": "lionn"}}, "did you mean 'lion"),
        ({"optimizer": {"name": "lion", "momentum": 0.5}}, "not lion; remove it"),
        ({"optimizer": {"name": "adan", "betas": [0.9, 0.9]}}, "should list 3 numbers"),
        ({"optimizer": {"betas": [0.9, 0.9, 0.9]}}, "should list 2 numbers"),
        ({"epochs": 1, "schedule": {"warmup_epochs": 2}}, "the warm-up would not end"),
        ({"schedule": {"name": "cosine", "min_lr": 1}}, "at most optimizer.lr"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValidationError, match=message):
        TrainingConfig.model_validate(settings)


def test_torchs_optimizers_are_validated_without_importing_torch():
    code = (
        "import sys; from harness.config.optimization import OptimizerConfig as Config\n"
        "[Config(name=name).format_summary() for name in ('adam', 'adamw', 'sgd')]\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_summary_shows_every_setting():
    optimizer = {
        "decay_norm_and_bias": False,
        "layer_decay": 0.9,
        "groups": [{"match": "a.*", "lr_scale": 0}],
    }
    schedule = {"name": "poly", "interval": "step", "warmup_epochs": 2, "min_lr": 5e-7}
    settings = {"clip_grad_norm": 1, "ema": 0.999, "early_stopping": {"patience": 3}, "precision": "fp16"}
    config = TrainingConfig.model_validate({"optimizer": optimizer, "schedule": schedule, **settings})
    assert config.format_summary() == (
        "100 epochs, batch 16, adam (lr 0.001, no decay on norms and biases, layer_decay 0.9, lr_scale 0.0 "
        "for `a.*`), poly (power 0.9, interval step, warmup_epochs 2.0, min_lr 5e-07), gradient norm "
        "clipped to 1, EMA 0.999, fp16, early stopping (patience 3), keeps lowest validation loss"
    )


@pytest.mark.parametrize("arguments", [[], ["--dry-run"]])
def test_unmatched_group_is_rejected_before_decoding(run, arguments):
    result = run("--set", "train.optimizer.groups=[{match: layer.*}]", *arguments, status=2)
    assert "study.yaml:" in result.stderr and "did you mean 'layers.*'?" in result.stderr
    assert not list(Path("runs").glob("cache/**/*.npy"))
