"""The training-free detectors, against literal implementations and on forgeries that they must find."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.data import astronaut
from sklearn.metrics import f1_score, roc_auc_score

from harness.data.batch import stack_jpeg_inputs
from harness.data.jpeg import read_jpeg_data
from harness.detector import list_forward_inputs
from harness.nn import compute_score_logits
from tests.detectors.support import load_detector_class
from tests.reference import classical as reference

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NAMES = ["dq", "ela", "splicebuster", "zero"]
CLASSES = {name: load_detector_class(name) for name in NAMES}
zero, splicebuster = (
    SimpleNamespace(**CLASSES[name].forward.__globals__) for name in ("zero", "splicebuster")
)
PHOTO = astronaut()
PATCH = np.s_[128:256, 192:320]


def compress_image(image, quality):
    Image.fromarray(image).save(stream := io.BytesIO(), "JPEG", quality=quality)
    return np.array(Image.open(stream)), stream.getvalue()


def predict_scores(name, image, encoded=None, **options):
    images = torch.from_numpy(image).permute(2, 0, 1)[None] / 255
    inputs = stack_jpeg_inputs([read_jpeg_data(image, encoded)], list_forward_inputs(CLASSES[name]), "cpu")
    return CLASSES[name](**options)(images, **inputs)[0, 0].sigmoid().numpy()


def paste_patch(host, patch, window=PATCH):
    image, mask = host.copy(), np.zeros(host.shape[:2], bool)
    image[window], mask[window] = patch, True
    return image, mask


def create_double_compressed_splice(first_quality, second_quality):
    image, mask = paste_patch(compress_image(PHOTO, first_quality)[0], PHOTO[PATCH])
    return *compress_image(image, second_quality), mask


def create_noise(height, width, std=3):
    return np.random.default_rng(0).normal(128, std, (height, width, 3)).round().astype(np.uint8)


def test_logits_preserve_the_order_of_scores_and_the_threshold():
    scores = np.array([[0, 1e-9, 1e-6, 0.4999, 0.5, 0.5001, 1 - 1e-6, 1]])
    logits = compute_score_logits(lambda _: scores, torch.zeros(1, 3, 1, 8)).flatten()
    assert logits.isfinite().all() and (logits.sigmoid().diff() > 0).all()
    assert logits.sigmoid().numpy() == pytest.approx(scores[0], abs=2e-6)
    assert logits.sigmoid()[4] == 0.5


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (15, 15), (5, 300), (140, 190)])
def test_flat_images_score_zero(name, shape):
    for color in [(0, 0, 0), (255, 255, 255), (200, 31, 77)]:
        scores = predict_scores(name, np.full((*shape, 3), color, np.uint8))
        assert scores.shape == shape and scores == pytest.approx(0, abs=2e-6)


@pytest.mark.parametrize("name", ["dq", "splicebuster", "zero"])
@pytest.mark.parametrize("shape", [(1, 40), (14, 40), (15, 17), (72, 72), (80, 80)])
def test_tiny_images_score_zero(name, shape):
    assert predict_scores(name, create_noise(*shape)).max() < 2e-6


@pytest.mark.parametrize("name", ["dq", "zero"])
def test_uncompressed_images_score_zero(name):
    resampled_photo = np.array(Image.fromarray(PHOTO).resize((300, 300)))
    for image in (create_noise(200, 200), resampled_photo):
        assert predict_scores(name, image).max() < 2e-6


def test_ela_matches_the_reference():
    image = PHOTO[100:153, 200:271]
    assert predict_scores("ela", image) == pytest.approx(reference.compute_ela_scores(image), abs=2e-6)


def test_ela_finds_an_uncompressed_patch():
    image, _, mask = create_double_compressed_splice(70, 95)
    assert roc_auc_score(mask.ravel(), predict_scores("ela", image).ravel()) == pytest.approx(0.85, abs=0.02)


@pytest.mark.parametrize("qualities", [(60, 90), (70, 95), (90, 70)])
def test_dq_matches_the_reference(qualities):
    image, encoded = compress_image(compress_image(PHOTO[:251, 100:397], qualities[0])[0], qualities[1])
    blocks = read_jpeg_data(image, encoded).coefficients.reshape(32, 8, 38, 8).transpose(0, 2, 1, 3)
    expected = np.kron(reference.compute_dq_block_scores(blocks), np.ones((8, 8)))[:251, :297]
    assert expected.any()
    np.testing.assert_allclose(predict_scores("dq", image, encoded), expected, atol=2e-6)


@pytest.mark.parametrize("qualities", [(60, 90), (70, 95)])
def test_dq_finds_a_singly_compressed_patch(qualities):
    image, encoded, mask = create_double_compressed_splice(*qualities)
    assert roc_auc_score(mask.ravel(), predict_scores("dq", image, encoded).ravel()) > 0.95


def test_dq_finds_a_patch_in_a_decoded_jpeg():
    image, mask = paste_patch(compress_image(PHOTO, 80)[0], PHOTO[PATCH])
    assert roc_auc_score(mask.ravel(), predict_scores("dq", image).ravel()) > 0.9


def test_zero_votes_match_the_reference():
    image = compress_image(PHOTO[100:200, 200:264], 85)[0][3:86, 5:]
    image[40:60, :20] = image[40:60, :1]
    image[:20, 30:] = image[:1, 30:]
    image[60:, 30:] = create_noise(23, 29)
    votes = zero.compute_votes(image)
    np.testing.assert_array_equal(votes, reference.compute_zero_votes(image))
    assert zero.find_main_grid(votes) == 8 * 5 + 3


@pytest.mark.parametrize(("vote_count", "area"), [(0, 640), (63, 63), (700, 900), (1000, 9000), (900, 30000)])
def test_zero_false_alarms_match_exact_arithmetic(vote_count, area):
    expected = float(reference.compute_zero_false_alarms(vote_count, area, 10**6))
    assert zero.compute_false_alarms(vote_count, area, 10**6) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("distance", "is_found"), [(9, True), (10, False)])
def test_zero_regions_match_the_reference(distance, is_found):
    votes = np.full((100, 120), -1, np.int8)
    votes[7:27, 7:27] = votes[7:27, 26 + distance : 46 + distance] = 5  # each too small by itself
    votes[50:80, 7:37] = 6
    votes[40:93:2, 60:113:3] = 7  # too sparse
    mask = zero.find_regions(votes, [5, 6, 7])
    np.testing.assert_array_equal(mask, reference.find_zero_regions(votes, [5, 6, 7]))
    assert (mask[15, 30], mask[60, 20], mask[60, 90]) == (is_found, True, False)


def test_zero_finds_a_patch_only_off_the_main_grid():
    host = compress_image(PHOTO[:320, :384], 85)[0]
    image, mask = paste_patch(host, host[3:131, 165:293])
    assert f1_score(mask.ravel(), predict_scores("zero", image).ravel() > 0.5) > 0.9
    assert predict_scores("zero", paste_patch(host, host[8:136, 160:288])[0]).max() < 0.5


def test_zero_finds_an_uncompressed_patch_only_with_missing_grids():
    image, mask = paste_patch(compress_image(PHOTO[:320, :384], 75)[0], create_noise(128, 128, std=1.5))
    assert predict_scores("zero", image).max() < 0.5
    assert f1_score(mask.ravel(), predict_scores("zero", image, missing_grids=True).ravel() > 0.5) > 0.7


@pytest.mark.parametrize(("shape", "size", "stride"), [((131, 150), 64, 4), ((213, 230), 128, 8)])
def test_splicebuster_matches_the_reference(shape, size, stride):
    image = create_noise(*shape, std=2)
    image[6 : size // 2, 6 : size // 2] = 255
    image[-30:-10, 40:60] = 0
    image[50:53, 70:73] = 0  # too small to count as saturated
    expected_features = reference.compute_splicebuster_features(image, size, stride)
    features, is_valid = splicebuster.compute_features(image @ splicebuster.GRAY_WEIGHTS, stride)
    assert not is_valid.all()
    np.testing.assert_allclose(features, list(expected_features.values()), atol=1e-12)

    start_indices = np.random.RandomState(0).randint(len(features), size=30)
    distances = reference.compute_splicebuster_distances(features, start_indices)
    scores = dict(zip(expected_features, (distances - distances.min()) / np.ptp(distances), strict=True))
    corners = [np.arange(4, length - 4 - size + 1, stride) for length in shape]
    tops, lefts = (
        [starts[np.abs(starts + (size - 1) / 2 - index).argmin()] for index in range(length)]
        for starts, length in zip(corners, shape, strict=True)
    )
    expected = [[scores.get((top, left), 0) for left in lefts] for top in tops]
    np.testing.assert_allclose(predict_scores("splicebuster", image), expected, atol=1e-5)


def test_splicebuster_discards_singular_fits():
    points = np.random.default_rng(0).normal(size=(200, 25))
    points[:, 0] = points[:, 1]
    assert splicebuster.fit_mixture(points) is None


def test_splicebuster_finds_a_patch_with_other_noise():
    host = create_noise(512, 640, std=2)
    window = np.s_[150:350, 200:400]
    patch = gaussian_filter(create_noise(200, 200, std=4).astype(float), (0.7, 0.7, 0)).round()
    image, mask = paste_patch(host, patch, window)
    scores = predict_scores("splicebuster", image)
    assert roc_auc_score(mask.ravel(), scores.ravel()) > 0.95
    assert scores[250, 300] > 0.5 > scores[~mask].max()
    np.testing.assert_array_equal(scores, predict_scores("splicebuster", image))
