import math
import runpy
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load, save

from harness import HarnessError
from harness.inference.checkpoints import skip_pretrained_weights
from tests.detectors.support import load_detector_class

LORA_SWEEP = Path(__file__).parents[2] / "scripts" / "sweep_lora.py"
TimmSeg = load_detector_class("timm-seg")
timm_seg = sys.modules[TimmSeg.__module__]


def create_detector(backbone, seed=0, **options):
    torch.manual_seed(seed)
    detector = TimmSeg(backbone, pretrained=False, width=16, **options)
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(module.weight)  # timm starts residual branches at zero, hiding gradients
    return detector


def create_batch(height=40, width=36):
    masks = torch.zeros(2, 1, height, width)
    masks[0, :, 5:20, 8:30] = masks[1, :, 15:, :12] = 1
    return torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(1)), masks


def find_keys_updated_by_training(detector):
    before = {key: tensor.clone() for key, tensor in detector.state_dict().items()}
    optimizer = torch.optim.Adam(
        [parameter for parameter in detector.parameters() if parameter.requires_grad], 1e-2
    )
    for _ in range(2):
        optimizer.zero_grad()
        detector.train().loss(*create_batch()).backward()
        optimizer.step()
    return {key for key, tensor in detector.state_dict().items() if not torch.equal(tensor, before[key])}


def test_loss_matches_reference_loop():
    logits, masks = torch.randn(1, 1, 12, 14), torch.zeros(1, 1, 12, 14)
    masks[..., 4:, :9] = 1  # it touches the image border, which is not a boundary
    total = weights = 0
    for row, column in product(range(12), range(14)):
        nearby = masks[0, 0, max(row - 3, 0) : row + 4, max(column - 3, 0) : column + 4]
        weight = 5 if nearby.min() != nearby.max() else 1
        forged = 1 / (1 + math.exp(-logits[0, 0, row, column]))
        total -= weight * math.log(forged if masks[0, 0, row, column] else 1 - forged)
        weights += weight
    assert timm_seg.edge_weighted_cross_entropy(logits, masks, 5).item() == pytest.approx(total / weights)


def test_full_tuning_updates_every_tensor():
    detector = create_detector("test_resnet", noise=True, matching=True, zoom=2)
    assert find_keys_updated_by_training(detector) == detector.state_dict().keys()


def test_best_matches_equal_reference_loop_and_detect_a_copy():
    maps = torch.randn(1, 64, 6, 9, generator=torch.Generator().manual_seed(0))
    maps[..., 5, 7] = maps[..., 1, 0]
    maps[..., 3, 4] = maps[..., 3, 3]  # too near to count
    actual, centred = timm_seg.compute_best_matches(maps)[0], (maps - maps.mean(dim=(2, 3), keepdim=True))[0]
    cells = list(product(range(6), range(9)))
    for row, column in cells:
        distant = [centred[:, a, b] for a, b in cells if max(abs(a - row), abs(b - column)) > 2]
        best = sorted([*np.corrcoef([centred[:, row, column], *distant])[0, 1:], *[0] * 8])[::-1][:8]
        assert actual[:, row, column].tolist() == pytest.approx(-np.log(1.01 - np.array(best)), abs=1e-4)
    assert (actual[0] > 4).nonzero().tolist() == [[1, 0], [5, 7]]


@pytest.mark.parametrize(
    ("backbone", "size"), [("test_convnext", 1100), ("test_vit", 48), ("test_resnet", 16)]
)
def test_matching_compares_a_bounded_grid_at_any_size(monkeypatch, backbone, size):
    sizes, original = [], timm_seg.compute_best_matches
    monkeypatch.setattr(
        timm_seg, "compute_best_matches", lambda maps: sizes.append(maps.shape[2]) or original(maps)
    )
    with torch.no_grad():
        logits = create_detector(backbone, matching=True).eval()(torch.rand(1, 3, size, size))
    assert (
        logits.shape == (1, 1, size, size)
        and logits.isfinite().all()
        and len(sizes) == 2
        and max(sizes) <= 32
    )


def test_zoom_gives_each_pixel_the_mean_logit_of_its_enlargement():
    baseline, zoomed = (create_detector("test_convnext", zoom=zoom).eval() for zoom in (1, 2))
    images, _ = create_batch(21, 35)
    large = baseline(torch.nn.functional.interpolate(images, scale_factor=2, mode="bilinear"))
    torch.testing.assert_close(zoomed(images), large.view(2, 1, 21, 2, 35, 2).mean(dim=(3, 5)))


@pytest.mark.parametrize("axis", [2, 3])
def test_with_flips_a_mirrored_image_gets_the_mirrored_map(axis):
    baseline, averaged = (create_detector("test_convnext", flips=flips).eval() for flips in (False, True))
    images, masks = create_batch()
    torch.testing.assert_close(averaged(images.flip(axis)), averaged(images).flip(axis))
    assert not torch.allclose(baseline(images.flip(axis)), baseline(images).flip(axis), atol=1e-3)
    assert averaged.loss(images, masks) == baseline.loss(images, masks)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("tuning", ["frozen", "lora"])
def test_backbone_weights_and_batch_statistics_stay_frozen(backbone, tuning):
    detector = create_detector(backbone, tuning=tuning, noise=True)
    adapters = {key for key in detector.state_dict() if ".lora_" in key}
    assert bool(adapters) == (tuning == "lora")
    non_encoder_keys = {key for key in detector.state_dict() if not key.startswith("encoder.")}
    assert find_keys_updated_by_training(detector) == non_encoder_keys | adapters


def test_lora_initialises_as_the_frozen_network_and_round_trips():
    images, _ = create_batch()
    frozen, adapted = (create_detector("test_vit", tuning=tuning).eval() for tuning in ("frozen", "lora"))
    assert torch.equal(adapted(images), frozen(images))
    find_keys_updated_by_training(adapted)
    restored = create_detector("test_vit", seed=1, tuning="lora").eval()
    restored.load_state_dict(load(save(adapted.state_dict())))
    assert torch.equal(restored(images), adapted.eval()(images))


def test_lora_parameter_count_on_dinov2():
    with torch.device("meta"):
        encoder = TimmSeg("vit_small_patch14_dinov2.lvd142m", tuning="lora", lora_rank=4).encoder
    block = (384 + 1152) + (384 + 384) + 2 * (384 + 1536)
    patches = 3 * 14 * 14 + 384
    assert sum(parameter.numel() for parameter in encoder.parameters() if parameter.requires_grad) == 4 * (
        12 * block + patches
    )


def test_lora_reaches_a_projection_that_timm_would_read_without_calling():
    with torch.device("meta"):
        detector = TimmSeg("eva02_tiny_patch14_224", tuning="lora")
        detector.loss(*(torch.empty(2, channels, 28, 28) for channels in (3, 1))).backward()
    trained = {
        key: parameter.grad for key, parameter in detector.named_parameters() if parameter.requires_grad
    }
    assert any("qkv.lora_A" in key for key in trained)
    assert [key for key, gradient in trained.items() if gradient is None] == []


@pytest.mark.parametrize(
    "name",
    [
        "vit_tiny_patch16_dinov3_qkvb",  # attention reads qkv.weight, and layer scales start at 1e-5
        "test_resnet",  # the last BatchNorm of each block starts at zero
        "test_convnext",
        "davit_tiny",  # reads kernel_size from a layer that has an adapter
    ],
)
def test_every_adapter_affects_the_maps(name):
    find_dead_adapters = runpy.run_path(str(LORA_SWEEP))["find_dead_adapters"]
    assert find_dead_adapters(TimmSeg(name, pretrained=False, tuning="lora").encoder) == []


def test_qkv_adapter_equals_the_merged_weight_in_a_qkvb_model(tmp_path):
    name, images = "vit_tiny_patch16_dinov3_qkvb", torch.rand(1, 3, 32, 32)
    reference = timm.create_model(name, init_values=1.0).eval()
    attention = reference.blocks[5].attn
    torch.nn.init.normal_(attention.q_bias)
    torch.nn.init.normal_(attention.v_bias, std=0.1)
    torch.save(reference.state_dict(), path := tmp_path / "weights.pt")
    encoder = TimmSeg(name, weights=path, tuning="lora").encoder.eval()
    adapter = encoder.body.get_submodule("model.blocks.5.attn.qkv")
    with torch.no_grad():
        initial_map = encoder(images)[-1]
        attention.qkv.weight += adapter.lora_B.default.weight.normal_() @ adapter.lora_A.default.weight
        (expected,) = reference.forward_intermediates(images, indices=1, intermediates_only=True)
        torch.testing.assert_close(encoder(images)[-1], expected, rtol=1e-3, atol=1e-3)
    assert (expected - initial_map).abs().max() > 0.1


@pytest.mark.parametrize(
    ("name", "key"), [("test_resnet", "layer1.0.bn2.weight"), ("test_convnext", "blocks.0.gamma")]
)
def test_lora_raises_the_residual_scales_of_random_weights_only(name, key, tmp_path):
    def get_scale(**options):
        state = TimmSeg(name, pretrained=False, **options).encoder.state_dict()
        return next(tensor for full_key, tensor in state.items() if full_key.endswith(key)).max().item()

    torch.save(timm.create_model(name).state_dict(), path := tmp_path / "weights.pt")
    assert get_scale(tuning="lora") == pytest.approx(0.1)
    assert get_scale(tuning="lora", weights=path) == get_scale(tuning="frozen") == get_scale() < 1e-3


@pytest.mark.parametrize("tuning", ["frozen", "lora"])
def test_random_weights_are_frozen_only_on_request(tuning):
    with pytest.raises(HarnessError, match=r"no pretrained weights.*'pretrained: false'"):
        TimmSeg.check(64, backbone="resnetblur18", tuning=tuning)
    TimmSeg.check(64, backbone="resnetblur18", tuning=tuning, pretrained=False)


def test_stored_weights_with_zero_residual_scales_predict_as_trained():
    trained, (images, _) = TimmSeg("test_resnet", pretrained=False, tuning="lora").eval(), create_batch()
    torch.nn.init.zeros_(trained.encoder.body.get_parameter("layer1.0.bn2.weight"))
    for pretrained in (False, True):
        with skip_pretrained_weights():
            restored = TimmSeg("test_resnet", pretrained=pretrained, tuning="lora").eval()
        restored.load_state_dict(trained.state_dict())
        assert torch.equal(restored(images), trained(images))


def test_lora_without_peft_reports_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(HarnessError, match=r"pip install 'forgery-harness\[lora\]'"):
        TimmSeg.check(64, backbone="test_vit", tuning="lora")


def test_plain_transformer_is_decoded_at_stride_four():
    detector = create_detector("test_vit")
    assert detector.decoder(detector.encoder(torch.rand(1, 3, 32, 48))).shape == (1, 16, 8, 12)


@pytest.mark.parametrize("backbone", ["test_convnext", "test_vit"])
def test_map_is_per_image_and_padding_does_not_shift_it(backbone):
    detector, (images, _) = create_detector(backbone, noise=True).eval(), create_batch(49, 59)
    padded = torch.nn.functional.pad(images, (0, 5, 0, 15), mode="replicate")
    with torch.no_grad():
        logits = detector(images)
        assert torch.equal(logits, detector(padded)[..., :49, :59])
        torch.testing.assert_close(detector(images[1:]), logits[1:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "convnext_ato"}, "did you mean 'convnext_atto'"),
        ({"backbone": "resnetblur18"}, "no pretrained weights"),
        ({"weights": Path("absent.safetensors")}, "no such weights file: absent.safetensors"),
        ({"backbone": "test_nfnet", "tuning": "lora"}, r"cannot use LoRA.*only \d+% of its weights"),
    ],
)
def test_check_rejects(options, message):
    with pytest.raises(HarnessError, match=message):
        TimmSeg.check(64, **options)


def test_check_rejects_a_size_to_which_timm_cannot_adapt_the_weights(monkeypatch):
    # Which families these are changes with timm's release.
    def raise_size_mismatch(*arguments, **options):
        raise RuntimeError("size mismatch for pos_embed")

    monkeypatch.setattr("timm.models._builder.load_pretrained", raise_size_mismatch)
    with pytest.raises(HarnessError, match=r"cannot adapt the pretrained.*remove 'fixed_size'"):
        TimmSeg.check(64, backbone="convit_tiny", fixed_size=64)


def test_check_runs_at_the_protocol_size(monkeypatch):
    def raise_size_error(self, images):
        raise RuntimeError(f"{images.shape[-1]} is too large")

    monkeypatch.setattr(TimmSeg, "_compute_logits", raise_size_error)
    with pytest.raises(HarnessError, match=r"'test_vit' on 72×72 images \(72 is too large\)"):
        TimmSeg.check(72, backbone="test_vit")


def test_check_downloads_nothing(monkeypatch):
    loads = []
    monkeypatch.setattr(
        timm.models._builder, "load_pretrained", lambda *arguments, **_: loads.append(arguments)
    )
    TimmSeg.check(256)
    assert loads == []
