import json
import runpy
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from harness import HarnessError
from harness.nn import Backbone, timm_model

SWEEP_SCRIPT = Path(__file__).parents[2] / "scripts" / "sweep_backbones.py"


def assert_same_maps(backbone, model, images):
    """Compare `backbone` with `forward_intermediates` of `model`, a full timm classifier."""
    blocks = list(backbone.spec.options["out_indices"])
    with torch.no_grad():
        expected = model.eval().forward_intermediates(images, indices=blocks, intermediates_only=True)
        torch.testing.assert_close(backbone.eval()(images), expected)


def create_perturbed_model(name, **options):
    """Create a model in which every float tensor differs from its initial value."""
    model = timm.create_model(name, **options)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.01 * torch.rand_like(tensor))
    return model


@pytest.mark.parametrize(
    ("name", "widths", "strides"),
    [
        ("vgg16.tv_in1k", [64, 128, 256, 512, 512], [1, 2, 4, 8, 16]),
        ("resnet18", [64, 64, 128, 256, 512], [2, 4, 8, 16, 32]),
        ("convnext_atto", [40, 80, 160, 320], [4, 8, 16, 32]),
        ("mambaout_femto", [48, 96, 192, 288], [4, 8, 16, 32]),  # timm returns its maps as NHWC
        ("test_vit", [64] * 4, [16] * 4),
    ],
)
def test_maps_have_the_declared_widths_and_strides(name, widths, strides):
    with torch.device("meta"):
        backbone = Backbone(name, pretrained=False, in_channels=5)
        maps = backbone(torch.rand(2, 5, 64, 96))
    assert (backbone.widths, backbone.strides) == (widths, strides)
    assert [m.shape for m in maps] == [(2, w, 64 // s, 96 // s) for w, s in zip(widths, strides, strict=True)]
    assert backbone.has_full_size_stage == (strides[0] == 1)


@pytest.mark.parametrize(
    ("name", "white"), [("resnet10t", [2.2489, 2.4286, 2.64]), ("test_resnet", [1.0, 1.0, 1.0])]
)
def test_normalisation_uses_pretrained_config(name, white):
    normalised = Backbone(name, pretrained=False).normalise(torch.ones(1, 3, 1, 1))
    assert normalised.flatten().tolist() == pytest.approx(white, abs=1e-4)


def test_replacing_the_first_stage_removes_its_layers_only():
    with torch.device("meta"):
        backbone = Backbone("vgg16", pretrained=False)
        before = dict(backbone.named_parameters())
        backbone.replace_first_stage(nn.Identity())
        maps = backbone(torch.rand(1, 64, 32, 32))
    removed = before.keys() - dict(backbone.named_parameters()).keys()
    assert removed == {f"body.features_{i}.{kind}" for i in (0, 2) for kind in ("weight", "bias")}
    assert [m.shape[1] for m in maps] == backbone.widths


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnt18", "did you mean 'resnet18'"),
        ("vgg16.tv_in1", "did you mean 'vgg16.tv_in1k'"),
        ("???", "unknown backbone.*such as vgg16"),
    ],
)
def test_unknown_name_error_suggests_a_model(name, message):
    with pytest.raises(HarnessError, match=message):
        Backbone(name, pretrained=False)


def test_model_without_feature_extraction_is_rejected(monkeypatch):
    def raise_not_implemented(name, **options):
        raise RuntimeError("features_only not implemented")

    monkeypatch.setattr(timm, "create_model", raise_not_implemented)
    with pytest.raises(HarnessError, match=r"cannot extract its feature maps.*not implemented"):
        Backbone("resnet26", pretrained=False)  # no other test caches this model's spec


def test_model_with_incorrect_feature_info_is_rejected(monkeypatch):
    create_model = timm.create_model

    def create_mislabelled_model(name, **options):
        model = create_model(name, **options)
        model.output_fmt = "NHWC"
        return model

    monkeypatch.setattr(timm, "create_model", create_mislabelled_model)
    with pytest.raises(HarnessError, match=r"resnet14t.*expected feature maps of widths \[64, 256"):
        Backbone("resnet14t", pretrained=False)


def test_model_without_published_weights_is_rejected():
    with pytest.raises(HarnessError, match=r"no pretrained weights.*pretrained: false"):
        Backbone("resnetblur18", pretrained=True)


def test_download_error_names_cause_and_fix(monkeypatch):
    create_model = timm.create_model

    def create_model_offline(name, pretrained=False, **options):
        if pretrained:
            raise ConnectionError("network is unreachable")
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    with pytest.raises(HarnessError, match=r"resnet18\.a1_in1k.*network is unreachable.*HF_HOME"):
        Backbone("resnet18.a1_in1k", pretrained=True)


def test_meta_device_downloads_nothing(monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: pytest.fail("a download"))
    with torch.device("meta"):
        assert timm_model("resnet18.a1_in1k", pretrained=True).fc.weight.is_meta


def test_pretrained_weights_load_into_every_layer():
    """The one test that downloads."""
    backbone = Backbone("resnet18.a1_in1k", pretrained=True)
    assert_same_maps(
        backbone, timm.create_model("resnet18.a1_in1k", pretrained=True), torch.rand(1, 3, 32, 32)
    )


def test_plain_transformer_gives_evenly_spaced_blocks_and_is_padded_to_whole_patches():
    with torch.device("meta"):
        backbone = Backbone("vit_small_patch14_dinov2", pretrained=False)
    assert backbone.spec.options["out_indices"] == (2, 5, 8, 11)
    images = torch.rand(1, 3, 33, 56)
    padded = backbone.pad(images)
    assert padded.shape[2:] == (42, 56) and torch.equal(padded[:, :, :33], images)
    assert [maps.shape[2:] for maps in backbone(padded.to("meta"))] == [(3, 4)] * 4


@pytest.mark.parametrize(("fixed_size", "size"), [(None, 224), (64, 64)])
def test_fixed_size_model_resizes_its_input(fixed_size, size):
    backbone, recorded = Backbone("pit_ti_224", pretrained=False, fixed_size=fixed_size), []
    backbone.body.register_forward_pre_hook(lambda _, inputs: recorded.extend(inputs))
    images = torch.zeros(1, 3, 40, 100)
    images[..., 20:, 75:] = 1
    backbone(backbone.pad(images))
    expected = torch.zeros(1, 3, size, size)
    expected[..., size // 2 :, 3 * size // 4 :] = 1
    assert ((recorded[0] > 0.5) != expected).sum() <= 3  # the corner may be rounded
    assert {name for name, parameter in backbone.named_parameters() if not parameter.requires_grad} == {
        "body.body.norm.weight",  # it follows the last map
        "body.body.norm.bias",
    }


def test_model_with_wrong_shapes_at_odd_sizes_gets_whole_patches():
    with torch.device("meta"):
        backbone = Backbone("vitamin_small_224", pretrained=False)
        assert [maps.shape for maps in backbone(torch.rand(2, 3, 129, 129))] == [(2, 384, 9, 9)] * 4


def test_model_that_cannot_be_built_at_the_given_size_is_rejected():
    with pytest.raises(HarnessError, match=r"nest_tiny.*100×100"):
        Backbone("nest_tiny", pretrained=False, fixed_size=100)


def test_non_adaptable_stem_gets_an_input_projection(tmp_path):
    model = create_perturbed_model("cs3darknet_focus_s")
    save_file(model.state_dict(), path := tmp_path / "w.safetensors")
    backbone = Backbone("cs3darknet_focus_s", pretrained=False, in_channels=48, weights=path)
    assert backbone(torch.rand(2, 48, 32, 32))[-1].shape == (2, 512, 1, 1)


def test_spec_probing_does_not_advance_the_rng():
    weights = []
    for _ in range(2):
        torch.manual_seed(0)
        weights.append(Backbone("test_byobnet", pretrained=False).state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
@pytest.mark.parametrize("file", ["w.safetensors", "w.pth"])
def test_local_weights_load_regardless_of_classifier_head(name, file, tmp_path):
    model, path = create_perturbed_model(name, num_classes=7), tmp_path / file
    if file == "w.pth":  # a typical training checkpoint
        tensors = {f"module.{key}": tensor for key, tensor in model.state_dict().items()}
        torch.save({"epoch": 3, "state_dict": tensors}, path)
    else:
        save_file(model.state_dict(), path)
    backbone, images = Backbone(name, pretrained=True, weights=path), torch.rand(1, 3, 160, 160)
    if name == "test_efficientnet":  # its two APIs index the stages differently
        torch.testing.assert_close(
            backbone.eval()(images)[-1], model.eval().blocks(model.bn1(model.conv_stem(images)))
        )
    else:
        assert_same_maps(backbone, model, images)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("modify_state", "message"),
    [
        (lambda state: state.pop("layer2.0.bn1.weight"), "missing 'layer2.0.bn1.weight';"),
        (lambda state: state.pop("layer4.0.bn1.running_var"), "missing 'layer4.0.bn1.running_var';"),
        (lambda state: state.update({"layer1.1.bn1.bias": torch.ones(32)}), "unexpected 'layer1.1.bn1.bias'"),
        (lambda state: state.update({"bn1.bias": torch.ones(5)}), "size mismatch for bn1.bias"),
        (
            lambda state: state.update({f"net.{key}": state.pop(key) for key in list(state)}),
            r"missing .* and \d+ more",
        ),
        (lambda state: state.clear(), "contains no tensors"),
    ],
)
def test_mismatched_checkpoint_is_rejected(modify_state, message, device, tmp_path):
    tensors = timm.create_model("test_resnet").state_dict()
    modify_state(tensors)
    save_file(tensors, path := tmp_path / "w.safetensors")
    with pytest.raises(HarnessError, match=rf"w\.safetensors.*{message}"), torch.device(device):
        Backbone("test_resnet", pretrained=True, weights=path)


@pytest.mark.parametrize(
    "write_checkpoint",
    [lambda path: path.write_text("<html>"), lambda path: torch.save(timm.create_model("test_resnet"), path)],
    ids=["corrupt", "pickled module"],
)
def test_unreadable_checkpoint_is_rejected(write_checkpoint, tmp_path):
    write_checkpoint(path := tmp_path / "w.pth")
    with pytest.raises(HarnessError, match=r"cannot read weights from .*w\.pth.*state_dict"):
        Backbone("test_resnet", pretrained=False, weights=path)


@pytest.mark.parametrize(
    "name",
    [
        "test_resnet",  # five maps
        "test_efficientnet",  # a feature extractor of its own class
        "test_convnext",  # four maps
        "test_mambaout",  # channels last
        "test_vit",  # one stride, and whole patches
        "test_nfnet",  # standardised convolutions
        "shvit_s1",  # three maps, from stride 16
        "dla46x_c",  # sides that divide by 32
        "pit_ti_224",  # one size, maps taken by hooks, and unused parameters
        "xcit_nano_12_p16_224",  # declares one size, and takes any
    ],
)
def test_both_detectors_take_a_training_step(name):
    sweep = runpy.run_path(str(SWEEP_SCRIPT))
    assert sweep["check_backbone"](name) == {"outcome": "works", "reason": ""}


def test_list_backbones_filters_by_substring_or_wildcard(harness):
    def list_names(*pattern):
        return [row["name"] for row in json.loads(harness("list", "backbones", *pattern, "--json").stdout)]

    assert list_names("DINOv2") == timm.list_models("*dinov2*", include_tags=True)
    assert list_names("resnet18.a?_in1k") == [f"resnet18.a{index}_in1k" for index in (1, 2, 3)]
    assert set(timm.list_pretrained()) < set(list_names())
    assert list_names("no such") == []
    assert "no backbones match" in harness("list", "backbones", "no such").stderr


def test_listing_shows_fidelity(harness):
    (row,) = json.loads(harness("list", "detectors", "tripinet", "--json").stdout)
    assert row["fidelity"] == "reconstruction" and "DCT" in row["departures"]
    assert "own design" in harness("list", "detectors", "timm-seg").stdout


def test_weights_with_another_patch_size_or_nan_are_rejected(tmp_path):
    state, path = timm.create_model("test_vit").state_dict(), tmp_path / "weights.pt"
    kernel = state["patch_embed.proj.weight"]
    for invalid, message in ((kernel[..., ::2, ::2], "kernel size mismatch"), (kernel * torch.nan, "NaN")):
        torch.save(state | {"patch_embed.proj.weight": invalid}, path)
        with pytest.raises(HarnessError, match=message):
            Backbone("test_vit", pretrained=False, weights=path)
