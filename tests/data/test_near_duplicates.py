import hashlib
import io
from collections import Counter
from functools import cache

import cv2
import numpy as np
import pytest
from PIL import Image

from harness.data import near_duplicates
from harness.data.image_io import read_image
from harness.data.masks import read_mask
from harness.data.near_duplicates import (
    FORGED,
    NEGATIVE,
    POSITIVE,
    SIGNATURE_BYTES,
    SIGNATURE_DTYPE,
    SIGNATURE_VERSION,
    STRONG,
    compute_signature,
    label_duplicates,
)
from harness.synthesis.source_images import list_bundled_photos

IMAGE_SIZE = 256


def resize_bicubic(image, width, height):
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))


@cache
def load_photos():
    return {
        name: resize_bicubic(read_image(files[0]), IMAGE_SIZE, IMAGE_SIZE)
        for name, files in list_bundled_photos().items()
    }


def create_box(top, bottom, left, right):
    mask = np.zeros((IMAGE_SIZE, IMAGE_SIZE), bool)
    mask[top:bottom, left:right] = True
    return mask


def paste_region(host, donor, mask):
    return np.where(mask[..., None], donor, host)


def sign_image(image, mask=None):
    return compute_signature(image, np.zeros(image.shape[:2], bool) if mask is None else mask)


def get_labels(signatures):
    return label_duplicates(np.stack(signatures)).tolist()


def to_uint8(values):
    return np.rint(values).clip(0, 255).astype(np.uint8)


def compress_jpeg(image, quality):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def create_noise(seed, height, width):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def create_gradients(count):
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] / IMAGE_SIZE
    for index in range(count):
        shading = rng.uniform(-40, 40, 3) @ np.stack([x, y, x * y], axis=1)
        yield to_uint8(
            rng.uniform(60, 200, 3)
            + shading[..., None]
            + rng.normal(0, index % 2, (IMAGE_SIZE, IMAGE_SIZE, 3))
        )


def render_text(text, origin, scale, thickness):
    return (
        cv2.putText(np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8), text, origin, 0, scale, 255, thickness)
        > 127
    )


def test_signs_are_those_of_exact_cell_means():
    grey = create_noise(0, 70, 90)[..., 0] // 16
    mask = np.zeros(grey.shape, bool)
    mask[20:41, 33:50] = True

    def get_cell_corners(pixels):  # with every pixel cut into 33×33 parts, cells hold whole parts
        cells = pixels.repeat(33, 0).repeat(33, 1).reshape(33, 70, 33, 90).sum(axis=(1, 3), dtype=int)
        return cells[:-1, :-1], cells[:-1, 1:], cells[1:, :-1], cells[1:, 1:]

    a, b, c, d = get_cell_corners(grey)
    responses = (a + d - b - c) / grey.size
    tiles = compute_signature(np.dstack([grey] * 3), mask).view(SIGNATURE_DTYPE)["coarse"][0, 0]
    planes = np.unpackbits(tiles.mT).reshape(4, 32, 32)
    assert (planes[POSITIVE] == (responses >= 0.25)).all()
    assert (planes[NEGATIVE] == (responses <= -0.25)).all()
    assert (planes[STRONG] == (abs(responses) >= 8)).all()
    assert (planes[FORGED] == (sum(get_cell_corners(mask)) > 0)).all()


def test_signatures_change_only_with_the_version():
    """Published splits follow from these bytes. The digest was recorded from this implementation."""
    digest = hashlib.sha256()
    for height, width in [(256, 384), (40, 4100)]:
        image = np.frombuffer(hashlib.shake_128(b"host").digest(height * width * 3), np.uint8)
        mask = np.tri(height, width, -20, bool)
        digest.update(compute_signature(image.reshape(height, width, 3), mask))
    assert (SIGNATURE_VERSION, digest.hexdigest()[:16]) == (1, "119a1869db74a3d9")


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda image: compress_jpeg(image, 40), id="jpeg"),
        pytest.param(lambda image: cv2.blur(image, (5, 5)), id="blur"),
        pytest.param(
            lambda image: to_uint8(image + np.random.default_rng(0).normal(0, 5, image.shape)), id="noise"
        ),
        pytest.param(lambda image: to_uint8(image * 0.7 + 40), id="contrast"),
        pytest.param(lambda image: image // 8 * 8, id="colours"),
        pytest.param(lambda image: resize_bicubic(image, 150, 100), id="resized"),
    ],
)
def test_host_matches_after_post_processing(transform):
    # The rocket is mostly smooth sky: it is lost under this JPEG and this noise, and has its own test.
    originals = [photo for name, photo in load_photos().items() if name != "rocket"]
    copies = [transform(image) for image in originals]
    assert get_labels([sign_image(image) for image in originals + copies]) == 2 * [*range(len(originals))]


def test_host_with_a_smooth_center_matches():
    rocket = load_photos()["rocket"]
    assert get_labels([sign_image(rocket), sign_image(resize_bicubic(rocket, 150, 100))]) == [0, 0]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_host_matches_in_every_pose(turns, mirrored):
    host, mask = load_photos()["coffee"], create_box(0, 256, 0, 170)
    forgery = paste_region(host, load_photos()["gravel"], mask)
    posed = [np.rot90(array[:, ::-1] if mirrored else array, turns) for array in (forgery, mask)]
    assert get_labels([sign_image(host), sign_image(*posed), sign_image(load_photos()["china"])]) == [0, 0, 2]


def test_host_matches_an_upscaled_copy():
    host = load_photos()["china"]
    assert get_labels([sign_image(host), sign_image(resize_bicubic(host, 4099, 2050))]) == [0, 0]


@pytest.mark.parametrize(
    "mask", [create_box(0, 256, 0, 160), create_box(36, 220, 36, 220)], ids=["side", "middle"]
)
def test_forgeries_match_their_host_and_not_their_donor(mask):
    hosts = [load_photos()[name] for name in ("astronaut", "chelsea", "coffee", "ihc", "motorcycle")]
    forgeries = [sign_image(paste_region(host, load_photos()["gravel"], mask), mask) for host in hosts]
    assert get_labels(forgeries + [sign_image(host) for host in hosts]) == 2 * [0, 1, 2, 3, 4]


def test_two_forgeries_match_without_their_original():
    host, left, top = load_photos()["chelsea"], create_box(0, 256, 0, 100), create_box(0, 100, 0, 256)
    forgeries = [
        (paste_region(host, load_photos()["brick"], left), left),
        (paste_region(host, load_photos()["coins"], top), top),
    ]
    assert get_labels([sign_image(*forgery) for forgery in forgeries]) == [0, 0]


@pytest.mark.parametrize(
    "mask", [create_box(0, 0, 0, 0), ~create_box(30, 150, 30, 150), create_box(0, 256, 0, 256)]
)
def test_host_matches_despite_a_wrong_mask(mask):
    host = load_photos()["motorcycle"]
    forgery = paste_region(host, load_photos()["grass"], create_box(30, 150, 30, 150))
    assert get_labels([sign_image(host), sign_image(forgery, mask)]) == [0, 0]


def test_small_pasted_region_does_not_match_its_donor():
    donor, mask = load_photos()["gravel"], create_box(0, 256, 0, 100)
    assert get_labels(
        [sign_image(donor), sign_image(paste_region(load_photos()["coffee"], donor, mask), mask)]
    ) == [0, 1]


@pytest.mark.parametrize(
    ("where", "paint"),
    [
        pytest.param(create_box(0, 0, 0, 0), 0, id="nothing"),
        pytest.param(~create_box(70, 186, 0, 256), 0, id="letterbox"),
        pytest.param(~create_box(50, 206, 50, 206), 255, id="border"),
        pytest.param(~create_box(38, 218, 38, 218), "gravel", id="patterned frame"),
        pytest.param(create_box(190, 250, 170, 250), "gravel", id="logo"),
        pytest.param(create_box(200, 256, 0, 256), "gravel", id="banner"),
        pytest.param(render_text("STOCK PHOTO", (8, 140), 1.1, 3), 255, id="watermark"),
    ],
)
def test_unrelated_images_with_a_common_overlay_do_not_match(where, paint):
    others = [photo for name, photo in load_photos().items() if name != "gravel"]
    images = [*others[::2], *(photo // 12 for photo in others[1::2]), *create_gradients(12)]
    paint = load_photos()[paint] if isinstance(paint, str) else np.uint8(paint)
    assert get_labels([sign_image(paste_region(image, paint, where)) for image in images]) == [
        *range(len(images))
    ]


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (1, 500), (16, 16), (20, 300), (32, 32)])
def test_small_noise_images_do_not_match(shape):
    assert get_labels([sign_image(create_noise(seed, *shape)) for seed in range(100)]) == [*range(100)]


def test_minimum_size_images_match():
    mask = np.zeros((24, 24), bool)
    mask[2:9, 3:12] = True
    host = create_noise(0, 24, 24)
    assert get_labels(
        [sign_image(host), sign_image(paste_region(host, create_noise(1, 24, 24), mask), mask)]
    ) == [0, 0]


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_images_to_compare(count):
    assert label_duplicates(np.zeros((count, SIGNATURE_BYTES), np.uint8)).tolist() == [*range(count)]


def test_groups_are_transitive_and_independent_of_order(monkeypatch):
    monkeypatch.setattr(near_duplicates, "_BATCH_SIZE", 2)
    left, signatures = create_box(0, 256, 0, 128), []
    for turns, name in enumerate(["chelsea", "ihc", "motorcycle"]):
        host = load_photos()[name]
        # The two forgeries have no untouched part in common, so only the original links them.
        signatures += [
            sign_image(paste_region(host, load_photos()["grass"], mask), mask) for mask in (left, ~left)
        ]
        assert get_labels(signatures[-2:]) == [0, 1]
        signatures.append(sign_image(np.rot90(host, turns)))
    for seed in range(5):
        order = np.random.default_rng(seed).permutation(9)
        hosts = (order // 3).tolist()
        assert get_labels([signatures[row] for row in order]) == [hosts.index(host) for host in hosts]


def test_copies_and_blank_images_need_few_comparisons(monkeypatch):
    compared, compare = [], near_duplicates._prefilter_pairs

    def count_comparisons(first, second):
        compared.append(len(first))
        return compare(first, second)

    monkeypatch.setattr(near_duplicates, "_prefilter_pairs", count_comparisons)
    copy, blank = sign_image(load_photos()["coffee"]), sign_image(np.full((64, 64, 3), 90, np.uint8))
    assert get_labels([copy] * 1000 + [blank] * 2000) == [0] * 1000 + [*range(1000, 3000)]
    assert sum(compared) < 3000


@pytest.mark.parametrize("grid", ["coarse", "fine"])
def test_prefilter_accepts_all_matches_and_rejects_random_pairs(grid):
    """Pairs that share some tiles of one grid, under masks of any size, so that many lie near a limit."""
    rng, count = np.random.default_rng(0), 3000
    records = rng.integers(0, 256, (2 * count, SIGNATURE_BYTES), np.uint8).view(SIGNATURE_DTYPE)[:, 0]
    for planes in (records["coarse"], records["fine"]):
        planes[:, :, NEGATIVE], planes[:, :, FORGED] = ~planes[:, :, POSITIVE], 0
    first, second, poses = np.arange(count), np.arange(count, 2 * count), rng.integers(8, size=count)

    def run_prefilter():
        prefilter_tiles = near_duplicates._extract_prefilter_tiles(records)
        return near_duplicates._prefilter_pairs(prefilter_tiles[first, 0], prefilter_tiles[second, poses])

    def sample_tiles(max_probability):
        tile_count = records[grid].shape[3]
        return rng.random((count, 1, tile_count, tile_count, 1)) < rng.uniform(
            0, max_probability, (count, 1, 1, 1, 1)
        )

    assert not run_prefilter().any()
    planes = records[grid]
    planes[first, 0] = np.where(
        sample_tiles(0.7), near_duplicates._apply_poses(planes, second, poses), planes[first, 0]
    )
    planes[first, 0, FORGED] = 255 * sample_tiles(1)[:, 0]
    planes[:, :, STRONG] = 0
    same = near_duplicates._match_pairs(records, first, second, poses)
    assert 500 < same.sum() < count - 500 and run_prefilter()[same].all()


def count_group_sizes(pairs, forged=None):
    return Counter(
        get_labels([compute_signature(read_image(image), read_mask(mask, forged)) for image, mask in pairs])
    )


@pytest.mark.real_data("columbia")
def test_columbia_has_many_small_groups(data_root):
    images = sorted((data_root / "columbia").rglob("4cam_splc/*.tif"))
    sizes = count_group_sizes(
        [(path, path.parent / "edgemask" / f"{path.stem}_edgemask.jpg") for path in images], "green"
    )
    assert (sizes.total(), len(sizes), max(sizes.values())) == (180, 79, 5)


@pytest.mark.real_data("comofod")
def test_comofod_has_42_groups(data_root):
    images = sorted((data_root / "comofod").rglob("[0-9][0-9][0-9]_F.png"))
    sizes = count_group_sizes([(path, path.with_name(path.name.replace("_F", "_B"))) for path in images])
    assert (sizes.total(), len(sizes), max(sizes.values())) == (200, 42, 13)


@pytest.mark.real_data("casia1")
def test_casia_copy_moves_match_their_named_originals(data_root):
    root = data_root / "casia1"
    originals = {path.stem[3:].replace("_", ""): path for path in root.rglob("Au_ani_*.jpg")}
    masks = {path.stem.removesuffix("_gt"): path for path in root.rglob("Sp_S_*_ani*_gt.png")}
    forgeries = [path for path in root.rglob("Sp_S_*.jpg") if path.stem in masks]
    actual = get_labels(
        [sign_image(read_image(path)) for path in originals.values()]
        + [sign_image(read_image(path), read_mask(masks[path.stem])) for path in forgeries]
    )
    hosts = [*originals, *(path.stem.split("_")[4] for path in forgeries)]
    assert len(forgeries) > 20
    assert actual == [hosts.index(host) for host in hosts]
