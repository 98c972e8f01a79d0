from collections import Counter

import numpy as np
import pytest
from PIL import Image

from harness.config.data import DatasetConfig
from harness.data.cache import CacheStore
from harness.data.dataset import index_dataset, load_dataset
from harness.data.image_io import read_image
from harness.utils.grouping import find_connected_groups
from tests.support import read_sample


@pytest.fixture
def load(data_root, tmp_path):
    def load_card(name, **settings):
        data = DatasetConfig.model_validate(settings)
        return load_dataset(name, data, index_dataset(name, data, data_root), CacheStore(tmp_path, 64))

    return load_card


@pytest.mark.real_data("casia1")
def test_casia1_has_its_published_counts_and_groups(load):
    images = load("casia1").test
    assert Counter(cached.sample.attributes["kind"] for cached in images) == {
        "splicing": 461,
        "copy-move": 459,
    }
    groups = find_connected_groups({cached.sample.name: cached.sample.sources for cached in images})
    assert (len(groups), max(map(len, groups))) == (222, 71)


@pytest.mark.real_data("casia1")
def test_casia1_repaired_masks_cover_the_changed_pixels(data_root):
    samples = index_dataset("casia1", DatasetConfig(authentic=True), data_root).listing.samples
    originals = {sample.sources[0]: sample.image for sample in samples if not sample.mask}
    repaired = [sample for sample in samples if sample.repair]
    assert len(repaired) == 2
    for sample in repaired:
        image, mask = read_sample(sample)
        photos = [read_image(originals[source]) for source in sample.sources]
        changes = [
            np.abs(image.astype(int) - photo).mean(axis=2) for photo in photos if photo.shape == image.shape
        ]
        assert any(changed[mask].mean() > 20 * changed[~mask].mean() for changed in changes)


@pytest.mark.real_data("casia1")
@pytest.mark.parametrize("by", ["image", "group"])
def test_casia1_splices_split_into_the_papers_sizes(load, by):
    dataset = load(
        "casia1", where={"kind": "splicing"}, split={"train": 341, "val": 20, "test": 100, "by": by}
    )
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (341, 20, 100)
    assert dataset.train.sources.isdisjoint(dataset.test.sources) == (by == "group")


@pytest.mark.real_data("columbia")
def test_columbia_masks_are_green_over_red(load):
    images = load("columbia").test
    assert len(images) == 180
    assert images.gather_pixels(range(180))[:, 3].mean() == pytest.approx(0.26, abs=0.01)
    for cached in images:
        colours = np.asarray(Image.open(cached.sample.mask))
        assert (read_sample(cached.sample)[1] != (colours[..., 1] > colours[..., 0])).mean() < 1e-3


@pytest.mark.real_data("cocoglide")
def test_cocoglide_masks_cover_the_changed_pixels(load):
    dataset = load("cocoglide", authentic=True)
    assert len(dataset.test) + dataset.dataset_index.missing_count == 512
    forgeries = {cached.sample.sources: cached.sample for cached in dataset.test}
    for original in dataset.authentic.samples[:8]:
        image, mask = read_sample(forgeries[original.sample.sources])
        changed = np.abs(image.astype(int) - read_image(original.sample.image)).mean(axis=2)
        assert changed[mask].mean() > 2 * changed[~mask].mean()
