"""Images on arrays: the rows against NumPy and Pillow, and the arguments."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from slabloader import ArrayDataset, DataLoader, Images
from tests.datasets.helpers import assert_same, gathered
from tests.datasets.image_files import odd_files

PIXELS = np.random.default_rng(0).integers(256, size=(6, 20, 24, 3), dtype=np.uint8)
DTYPES = [torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_layout_is_cut_padded_and_flipped_as_numpy_does_it(dtype):
    random = np.random.default_rng(1)
    for turn in range(12):
        height, width, (down, across) = (
            *random.integers(5, 70, 2).tolist(),
            random.integers(-2, 3, 2).tolist(),
        )
        images = random.integers(256, size=(2, height, width, turn % 5 + 1), dtype=np.uint8)
        planar = np.ascontiguousarray(images.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
        constant = np.broadcast_to(images[:, :, :1], images.shape)
        images = [images, images[::-1, ::-1, ::-1, ::-1], planar, constant][turn % 4]
        padded = np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)], constant_values=251)
        rows = padded[:, 2 - down : height + 2 + down, 2 - across : width + 2 + across].transpose(0, 3, 1, 2)
        expected = torch.from_numpy(rows[..., :: -1 if turn % 2 else 1].copy())
        if dtype.is_floating_point:
            expected = expected.to(torch.promote_types(dtype, torch.float32)) / 255
        options = {"size": rows.shape[2:], "crop": "center", "flip": turn % 2, "fill": 251, "dtype": dtype}
        assert_same(next(iter(DataLoader(ArrayDataset(Images(images, **options)), 2))), [expected.to(dtype)])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_resize_is_pillows(interpolation):
    random, method = np.random.default_rng(0), Image.Resampling[interpolation.upper()]
    for height, width, *size in random.integers(5, 120, (40, 4)).tolist():
        pixels = random.choice(np.uint8([0, 255]), (1, height, width, 3))
        expected = np.asarray(Image.fromarray(pixels[0]).resize(size[::-1], method)).transpose(2, 0, 1)
        assert np.array_equal(
            Images(pixels, resize=size, interpolation=interpolation, dtype="uint8")[0], expected
        )


def checksum():
    torch.manual_seed(0)
    rows = [
        Images(source, size=(19, 23), flip=0.5, mean=0.4, std=0.3, **options)[:].flatten()
        for source in (PIXELS, PIXELS[..., :2], list(odd_files().values()))
        for options in (
            {"crop": "random", "padding": 3},
            {"crop": "center", "resize": 15},
            {"crop": "random_resized", "resize": 30, "interpolation": "bicubic"},
        )
    ]
    return zlib.crc32(torch.cat(rows).numpy())


def test_other_platforms_give_the_same():
    program = "from tests.datasets.test_images import checksum; print(checksum())"
    environment, root = os.environ | {"SLABLOADER_PORTABLE": "1"}, Path(__file__).parents[2]
    found = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=root)
    assert int(found) == checksum()


@pytest.mark.native
@pytest.mark.parametrize(
    "source", [PIXELS, PIXELS[..., 0], torch.from_numpy(PIXELS)], ids=["rgb", "grey", "tensor"]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"flip": 1, "dtype": "uint8"},
        {"size": (25, 9), "crop": "center", "dtype": torch.bfloat16},
        {"size": 20, "crop": "random", "padding": (1, 2, 3, 4), "flip": 0.5, "mean": 0.5, "std": 0.2},
        {"size": 12, "crop": "random", "resize": 14, "dtype": np.float16},
        {"size": [16, 18], "crop": "random_resized", "flip": 0.5},
        {"resize": (7, 9)},
    ],
    ids=str,
)
def test_a_batch_equals_its_samples_and_draws_as_much(source, options):
    images = Images(source, **options)
    dataset, indices = ArrayDataset(images, np.arange(6), images), [5, -1, 0, 3, 3, 2]
    torch.manual_seed(0)
    ours = gathered(dataset, indices), torch.get_rng_state()
    torch.manual_seed(0)
    assert_same(ours, (default_collate([dataset[index] for index in indices]), torch.get_rng_state()))


def test_values_are_divided_and_then_normalised():
    mean, std = torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1), np.float32(0.25)
    rows = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
    assert_same(Images(PIXELS, dtype="uint8", flip=1)[:], rows.flip(3))
    assert_same(Images(PIXELS, mean=mean, std=std)[:], (rows / 255 - mean) / 0.25)
    assert_same(Images(PIXELS, mean=mean, dtype="bfloat16")[:], (rows / 255 - mean).bfloat16())


def test_every_shift_and_flip_comes_about_as_often():
    image = np.arange(1, 26, dtype=np.uint8).reshape(1, 5, 5)
    images = Images(image, size=5, crop="random", padding=1, flip=0.5, dtype="uint8")
    torch.manual_seed(0)
    rows, counts = gathered(ArrayDataset(images), [0] * 9000)[0].unique(dim=0, return_counts=True)
    padded = np.pad(image[0], 1)
    crops = [padded[y : y + 5, x : x + 5][:, ::step] for y in range(3) for x in range(3) for step in (1, -1)]
    assert {row.numpy().tobytes() for row in rows} == {crop.tobytes() for crop in crops}
    assert counts.min() > 420 and counts.max() < 580


def test_nothing_is_drawn_for_fixed_steps():
    before = torch.get_rng_state()
    Images(PIXELS, size=8, crop="center", resize=10, flip=1)[0]
    assert torch.equal(before, torch.get_rng_state())


def test_a_read_only_memmap_and_many_channels_resize(tmp_path):
    np.save(tmp_path / "pixels.npy", np.tile(PIXELS, 2))
    wide = Images(np.load(tmp_path / "pixels.npy", mmap_mode="r"), resize=10, dtype="uint8")[1]
    assert wide.shape == (6, 10, 12)
    assert_same(wide[3:], Images(PIXELS, resize=10, dtype="uint8")[1])


def test_indexing():
    images = Images(PIXELS)
    assert_same(images[np.int32(-1)], images[torch.tensor(5)])
    assert_same(images[[4, 1]], images[4:0:-3])
    assert_same(images[np.arange(6) < 2], images[:2])
    assert images[:0].shape == (0, 3, 20, 24) and len(list(images)) == 6
    for index, error in [(6, IndexError), ((0, 1), IndexError), (0.5, TypeError), ("a", TypeError)]:
        with pytest.raises(error):
            images[index]
    with pytest.raises(AttributeError):
        images.flip = 0.5


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("train", {}, "list its files"),
        (3, {}, "source must be a uint8 array"),
        ({"a.jpg"}, {}, "is a set"),
        ([("a.jpg", 0)], {}, "item 0 of source is a tuple.*labels as another column"),
        (["a.jpg", None], {}, "item 1 of source is a NoneType"),
        (list(PIXELS), {}, "np.stack"),
        (PIXELS / 255, {}, "holds float64"),
        (PIXELS[0, 0], {}, r"shape \(24, 3\)"),
        (PIXELS.transpose(0, 3, 1, 2), {}, r"source.transpose\(0, 2, 3, 1\)"),
        (np.zeros((2, 4, 8, 8), np.uint8), {}, "looks channel first"),
        (PIXELS[0], {}, "one colour image"),
        (PIXELS, {"crop": "centre", "size": 8}, "one of 'center'"),
        (PIXELS, {"crop": "random"}, "needs a size"),
        (PIXELS, {"size": 8}, "crop is None"),
        (PIXELS, {"crop": "center", "size": 8.5}, "size must be .* whole numbers"),
        (PIXELS, {"crop": "center", "size": (8, 0)}, "size must be from 1"),
        (PIXELS, {"crop": "random", "size": 22}, "too small for a random crop"),
        (PIXELS, {"crop": "random", "size": 8, "padding": -1}, "padding must be from 0"),
        (PIXELS, {"crop": "center", "size": 8, "padding": 4}, 'padding is for crop="random"'),
        (PIXELS, {"scale": (0.5, 1)}, "scale and ratio are for"),
        (PIXELS, {"crop": "random_resized", "size": 8, "scale": (1, 0.5)}, "scale must be a positive range"),
        (PIXELS, {"crop": "random_resized", "size": 8, "ratio": (0, 1)}, "ratio must be a positive range"),
        (PIXELS, {"flip": True}, "such as 0.5"),
        (PIXELS, {"flip": float("nan")}, "such as 0.5"),
        (PIXELS, {"dtype": "bool"}, "dtype must be one of"),
        (PIXELS, {"dtype": "uint8", "mean": 0.5}, "floating-point dtype"),
        (PIXELS, {"mean": (0.5, 0.5)}, "2 numbers, but the images have 3 channels"),
        (PIXELS, {"mean": "0.5"}, "made of numbers"),
        (PIXELS, {"mean": (124, 116, 104)}, "measured from 0 to 255.*Divide"),
        (PIXELS, {"mean": (0.9, 116, 104)}, "measured from 0 to 255"),
        (PIXELS, {"std": (58, 57, 57)}, "measured from 0 to 255"),
        (PIXELS, {"interpolation": "lanczos"}, "one of 'bilinear'"),
        (PIXELS, {"fill": 256}, "from 0 to 255"),
        (PIXELS, {"fill": 0.5}, "whole numbers"),
        (PIXELS, {"fill": -1, "interpolation": "nearest", "dtype": "uint8"}, "from 0 to 255"),
        (PIXELS, {"fill": (1, 2)}, "2 numbers"),
        (PIXELS, {"exif": "no"}, "True or False"),
        (PIXELS, {"follows": True}, "another Images column or False"),
        (PIXELS.astype(int), {}, 'For labels, give interpolation="nearest"'),
        (PIXELS, {"std": 0}, "not zero"),
        (PIXELS, {"cache": 4}, '"4GiB"'),
        (PIXELS, {"cache": "plenty"}, "cache"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Images(source, **options)
