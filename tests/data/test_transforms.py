import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.metrics import f1_score

from harness.data.image_io import read_image
from harness.data.loader import BatchLoader
from harness.data.transforms import apply_attack
from harness.synthesis.source_images import list_bundled_photos
from tests.support import (
    add_detector,
    create_custom_dataset,
    find_table,
    get_score_row,
    list_job_directories,
    replace_in_file,
    save_image,
)

PHOTO = read_image(list_bundled_photos()["astronaut"][0])[:200, 100:260]


def run_attack(text, image=PHOTO, seed=0):
    return apply_attack(image, text, np.random.default_rng(seed))


def recompress_image(image, kind, quality):
    Image.fromarray(image).save(file := io.BytesIO(), kind, quality=quality)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize("quality", [50, 90, 100])
def test_compression_matches_pillow_at_a_fixed_quality(quality):
    for seed in (0, 1):
        assert np.array_equal(
            run_attack(f"jpeg {quality}", seed=seed), recompress_image(PHOTO, "JPEG", quality)
        )
        assert np.array_equal(
            run_attack(f"webp {quality}", seed=seed), recompress_image(PHOTO, "WEBP", quality)
        )


@pytest.mark.parametrize("kernel", [11, 29])
def test_blur_has_opencvs_sigma(kernel):
    sigma = 0.3 * ((kernel - 1) / 2 - 1) + 0.8
    expected = gaussian_filter(PHOTO.astype(float), sigma, radius=kernel // 2, mode="mirror", axes=(0, 1))
    assert np.abs(run_attack(f"blur {kernel}") - expected).max() < 1.5


@pytest.mark.parametrize("snr", [20, 30])
def test_noise_has_its_signal_to_noise_ratio(snr):
    signal = PHOTO // 2 + 64
    noise = run_attack(f"noise {snr} dB", signal).astype(float) - signal
    assert 10 * np.log10(np.mean(signal.astype(float) ** 2) / np.mean(noise**2)) == pytest.approx(
        snr, abs=0.1
    )


def test_chained_attacks_apply_from_left_to_right():
    assert np.array_equal(
        run_attack("rescale 0.5 + jpeg 60"), run_attack("jpeg 60", run_attack("rescale 0.5"))
    )
    assert run_attack("rescale 0.5").shape == (100, 80, 3)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("stages.main.attacks=jpg 90", "did you mean 'jpeg'?"),
        ("stages.main.attacks=jpeg", "jpeg takes a whole quality from 1 to 100"),
        ("stages.main.attacks=jpeg 0.9", "jpeg takes a whole quality"),
        ("stages.main.attacks=blur 4", "an odd kernel size"),
        ("stages.main.attacks=jpeg 50-90", "list each level"),
        ("stages.main.attacks=[{jpeg: 90}]", "such as 'jpeg 90'"),
        ("stages.main.attacks=[JPEG90, jpeg 90]", "listed twice"),
        ("train.augment=jpeg 50-101", "jpeg takes"),
    ],
)
def test_invalid_attack_is_reported(run, setting, message):
    assert message in run("--set", setting, status=2).stderr


def test_attacks_apply_before_resizing_and_keep_the_clean_threshold(run):
    for path in [*Path("images").iterdir(), *Path("masks").iterdir()]:
        save_image(path, Image.open(path).resize((48, 48), Image.Resampling.NEAREST))
    add_detector("red", "(images[:, :1] - 0.5) * 8")
    replace_in_file("study.yaml", "[tiny]", "[red]")
    clean = get_score_row(run().record, "red")
    replace_in_file("study.yaml", "test_on: [mine]", "test_on: [mine], attacks: [jpeg 5, noise 10]")
    record = run().record
    assert get_score_row(record, "red", attack=None) == clean and len(list_job_directories()) == 1
    test = create_custom_dataset().test
    images = [
        Image.fromarray(recompress_image(read_image(cached.sample.image), "JPEG", 5)) for cached in test
    ]
    red = np.array([image.resize((16, 16), Image.Resampling.BILINEAR) for image in images])[..., 0] / 255
    flagged = 1 / (1 + np.exp(-(red - 0.5) * 8)) > clean["cut"]
    expected = f1_score(
        test.gather_pixels(range(8))[:, 3].reshape(8, -1), flagged.reshape(8, -1), average="samples"
    )
    row = get_score_row(record, "red", attack="jpeg 5")
    assert (row["cut"], row["value"]) == (clean["cut"], pytest.approx(expected))
    assert expected != clean["value"]
    header, shown, *_ = find_table("no attack", "leaderboards/study.md")
    assert header[1:] == ["no attack", "JPEG 5", "noise 10 dB"] and f"{expected:.3f}" in shown[2]
    Path("runs").rename("earlier")
    assert run().record["scores"] == record["scores"]


@pytest.mark.parametrize("augment", ["jpeg 10-30", "rescale 0.3-0.6 + noise 10"])
def test_attack_augmentation_changes_half_the_images_and_no_mask(project, augment):
    def collect_epoch(number, *attacks, size=4, resident=False):
        batches = BatchLoader(create_custom_dataset().train, size, torch.device("cpu"), resident=resident)
        images, masks, _ = zip(*batches.iterate_shuffled(0, number, ["hflip", *attacks]), strict=True)
        return [torch.cat(images), torch.cat(masks)]

    changed = []
    for number in range(1, 9):
        (images, masks), (clean_images, clean_masks) = collect_epoch(number, augment), collect_epoch(number)
        assert torch.equal(masks, clean_masks)
        changed += (images != clean_images).flatten(1).any(1).tolist()
    assert 0.35 < np.mean(changed) < 0.65
    assert torch.equal(collect_epoch(8, augment, size=6, resident=True)[0], images)
