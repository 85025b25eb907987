"""A column that follows another stays aligned with it, however the two are read."""

import copy
import pickle
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import StackDataset

from slabloader import ArrayDataset, DataLoader, Images
from slabloader.datasets.images.rendering import Rendering
from tests.datasets.helpers import assert_same
from tests.datasets.image_files import encoded, write
from tests.datasets.test_images_in_the_loader import OneByOne, epochs

PIXELS = np.random.default_rng(0).integers(255, size=(12, 16, 20), dtype=np.uint8)
AS_LABELS = {"interpolation": "nearest", "dtype": "int64"}
CROPS = {
    "padded": {"size": 16, "crop": "random", "padding": 4, "flip": 0.5},
    "resized": {"size": 9, "crop": "random_resized", "resize": 24, "flip": 0.5},
}


def files(folder, arrays):
    paths = write(folder, {f"{at}.png": encoded(Image.fromarray(it), "PNG") for at, it in enumerate(arrays)})
    time.sleep(0.03)  # a file that was written just now is not cached
    return paths


def pair(image=PIXELS, mask=PIXELS + 1, crop="padded", cache=False):
    """Each label is its pixel plus one, and so is the padding."""
    images = Images(image, **CROPS[crop], **AS_LABELS, cache=cache)
    return images, Images(mask, follows=images, fill=1, cache=cache, **AS_LABELS)


@pytest.mark.parametrize("crop", CROPS)
@pytest.mark.parametrize("kind", ["arrays", "files", "cached files", "both"])
def test_a_mask_stays_on_its_image(kind, crop, tmp_path, monkeypatch):
    image = PIXELS if kind == "arrays" else files(tmp_path / "images", PIXELS)
    mask = PIXELS + 1 if kind in ("arrays", "both") else files(tmp_path / "masks", PIXELS + 1)
    images, masks = pair(image, mask, crop, cache=kind == "cached files")
    dataset = ArrayDataset(masks, np.arange(12), images, images, masks)
    expected = epochs(dataset, torch.utils.data.DataLoader)
    seeded = epochs(OneByOne(dataset), seeding="sample")
    for first_mask, _, first, second, second_mask in expected + seeded:
        assert torch.equal(first_mask, first + 1) and torch.equal(second_mask, second + 1)
        assert not torch.equal(first, second)
    assert_same(epochs(dataset, seeding="sample", concurrency=3), seeded)
    monkeypatch.delattr(Rendering, "row")  # so what follows is gathered
    assert_same(epochs(dataset), expected)
    assert_same(epochs(dataset, seeding="sample", num_workers=2 * (kind == "cached files")), seeded)


def test_a_mask_changes_no_crop_of_its_image():
    images, masks = pair()
    assert_same([it[:1] for it in epochs(ArrayDataset(images, masks))], epochs(ArrayDataset(images)))


class Pairs(OneByOne):
    def __init__(self, images, masks):
        self.dataset, self.masks = images, masks

    def __getitem__(self, index):
        return self.dataset[index], self.masks[index]


def test_slices_copies_chains_and_datasets_of_ones_own():
    images, masks = pair()
    dataset = ArrayDataset(images, masks)
    chained = ArrayDataset(images, Images(PIXELS + 1, follows=masks, fill=1, **AS_LABELS))
    for each in (chained, copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        for image, mask in (each[:], each[3], *epochs(each)):
            assert torch.equal(mask, image + 1)
    for options in ({}, {"seeding": "sample", "concurrency": 3}):
        assert all(torch.equal(mask, it + 1) for it, mask in epochs(Pairs(images, masks), **options))
    with pytest.raises(ValueError, match=r"read images\[i\] just before masks\[i\]"):
        epochs(StackDataset(masks, images), on_error="skip", max_bad_fraction=1)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("options", [CROPS["resized"], {"resize": (8, 8)}], ids=["random", "fixed"])
def test_a_mask_of_another_size_is_a_bad_sample(options, cache, tmp_path):
    images = Images(files(tmp_path / "images", PIXELS), cache=cache, **options)
    labels = [np.kron(it, np.ones((2, 2), np.uint8)) if at == 7 else it for at, it in enumerate(PIXELS)]
    dataset = ArrayDataset(images, Images(files(tmp_path / "masks", labels), follows=images, cache=cache))
    with pytest.raises(ValueError, match=r"masks/7\.png has .* \(32, 40\), but follows .*7\.png of \(16, 20"):
        dataset[7]
    loader = DataLoader(dataset, 5, on_error="skip", max_bad_fraction=0.5)
    assert sum(len(image) for image, _ in loader) == 11
    assert [bad.index for bad in loader.bad_samples] == [7]


def test_a_follower_may_repeat_its_leaders_arguments_and_give_no_others():
    images, _ = pair()
    masks = Images(PIXELS + 1, follows=images, fill=1, **CROPS["padded"], **AS_LABELS)
    assert torch.equal(images[2] + 1, masks[2])
    for options in ({"size": 8}, {"flip": 1}, {"crop": "center"}, {"resize": 30}, {"padding": 2}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}=.*the column that it follows has"):
            Images(PIXELS, follows=images, **options)
    for source, message in [(PIXELS[:5], "has 5 rows"), (PIXELS[:, :9], r"\(9, 20\), but follows")]:
        with pytest.raises(ValueError, match=message):
            Images(source, follows=images)


def test_columns_that_would_drift_apart_are_refused():
    images, masks = pair()
    other, own = (Images(PIXELS, **CROPS["padded"], **AS_LABELS, follows=it) for it in (None, False))
    with pytest.raises(ValueError, match=r"\['image', 'other'\] would each get their own.*follows=images"):
        ArrayDataset(image=images, mask=masks, other=other)
    with pytest.raises(ValueError, match="column 1 follows a column that is not in this dataset"):
        ArrayDataset(other, masks)
    first, _, second, _ = ArrayDataset(images, masks, own, Images(PIXELS))[:]
    assert not torch.equal(first, second)


def test_a_mask_whose_labels_would_be_blended_is_refused():
    images = Images(PIXELS, **CROPS["resized"])
    with pytest.raises(ValueError, match='Give interpolation="nearest"'):
        Images(PIXELS, follows=images, dtype="int64")
