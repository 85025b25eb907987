"""Ordinary files are read as their owners mean them: upright, at their depth, and with their labels."""

import io
import struct
import time

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from slabloader import ArrayDataset, DataLoader, Images
from tests.datasets.helpers import assert_same
from tests.datasets.image_files import by_pillow, encoded, photo, png, write

RAMP = np.linspace(0, 65535, 12 * 20).astype(np.uint16).reshape(12, 20)
LABELS = np.random.default_rng(0).integers(21, size=(12, 20), dtype=np.uint8)
AS_LABELS = {"interpolation": "nearest", "dtype": "int64"}


def read(data, **options):
    """The row, which must be the same alone and in a batch, and before, into and out of the cache."""
    plain, cached = (Images([data], cache=cache, **options) for cache in (False, True))
    row = plain[0]
    for images in (cached, cached, plain):
        assert_same(images[0], row)
        assert_same(next(iter(DataLoader(ArrayDataset(images))))[0][0], row)
    assert cached.stats()["cached"] == 1
    return row.numpy()


def tags(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_comes_upright(kind, orientation):
    data = encoded(photo(0, 12, 20), kind, exif=tags(orientation))
    # Pillow 10.0 turns a TIFF as it loads and leaves the tag, so exif_transpose would turn it twice.
    same = encoded(photo(0, 12, 20), "PNG", exif=tags(orientation)) if kind == "TIFF" else data
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(same)))).transpose(2, 0, 1)
    assert upright.shape == ((3, 20, 12) if 5 <= orientation <= 8 else (3, 12, 20))
    assert np.array_equal(read(data, dtype="uint8"), upright)
    assert np.array_equal(read(data, dtype="uint8", exif=False), by_pillow(data))
    top, left = (upright.shape[1] - 4) // 2, (upright.shape[2] - 4) // 2
    middle = upright[:, top : top + 4, left : left + 4]
    assert np.array_equal(read(data, size=4, crop="center", dtype="uint8"), middle)


def test_tags_after_the_pixels_count_and_damaged_ones_do_not():
    late = png(LABELS, 8, 0, after=[(b"eXIf", tags(6).tobytes().removeprefix(b"Exif\0\0"))])
    assert np.array_equal(read(late, **AS_LABELS)[0], np.rot90(LABELS, -1))
    for kind in ("JPEG", "PNG"):
        damaged = encoded(photo(0), kind, exif=b"Exif\0\0not a table of tags")
        assert np.array_equal(read(damaged, dtype="uint8"), by_pillow(damaged))


def test_columns_that_read_alike_share_a_cache_and_others_do_not(tmp_path):
    paths = write(tmp_path, {"a.png": encoded(photo(0).convert("P"), "PNG", exif=tags(3))})
    time.sleep(0.05)  # a file that was written just now is not cached
    choices = [{}, {"exif": False}, {"interpolation": "bicubic"}, {"interpolation": "nearest"}, AS_LABELS]
    cached = [Images(paths, resize=20, cache=True, **options) for options in choices]
    for images, options in zip(cached, choices, strict=True):
        assert images.stats()["cached"] == 0
        assert_same(images[0], Images(paths, resize=20, **options)[0])
    assert Images(paths, resize=20, flip=1, cache=True).stats()["cached"] == 1


def tiff(data, bits, photometric=1):
    fields = {256: 20, 257: 12, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 12, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in fields.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", 8) + entries + bytes(4)


DEEP = {
    "png": png(RAMP.astype(">u2"), 16, 0),
    "tiff": tiff(RAMP.astype("<u2").tobytes(), 16),
    "tiff whose zero is white": tiff((65535 - RAMP).astype("<u2").tobytes(), 16, photometric=0),
    "big-endian tiff": encoded(Image.fromarray(RAMP.astype(">u2")), "TIFF"),
    "pgm": b"P5 20 12 65535\n" + RAMP.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("name", DEEP)
def test_sixteen_bits_are_scaled_by_their_range(name):
    shades = np.stack([RAMP] * 3).astype(np.float32) / 65535
    assert np.array_equal(read(DEEP[name]), shades)
    assert np.array_equal(read(DEEP[name], mean=0.5, std=0.25, flip=1), (shades[..., ::-1] - 0.5) / 0.25)
    assert np.array_equal(read(DEEP[name], dtype="uint8")[0], np.rint(RAMP / 257))
    padded = np.pad(shades, [(0, 0), (1, 1), (1, 1)], constant_values=1)
    assert np.array_equal(read(DEEP[name], size=(14, 22), crop="center", fill=255), padded)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_sixteen_bits_are_resized_at_their_depth(interpolation):
    resample = Image.Resampling[interpolation.upper()]
    expected = np.asarray(Image.fromarray(RAMP.astype(np.float32)).resize((31, 7), resample)).clip(0, 65535)
    assert np.abs(read(DEEP["png"], resize=(7, 31), interpolation=interpolation) * 65535 - expected).max() < 1


def test_other_depths():
    twelve = RAMP >> 4
    packed = np.packbits(np.unpackbits(twelve.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:])
    for data in (tiff(packed.tobytes(), 12), b"P5 20 12 4095\n" + twelve.astype(">u2").tobytes()):
        assert np.abs(read(data) - twelve / 4095).max() < 1e-5
    for channels, colour_type in [(3, 2), (2, 4), (4, 6)]:
        data = png(np.dstack([RAMP] * channels).astype(">u2"), 16, colour_type)
        assert np.abs(read(data) - RAMP / 65535).max() <= 1 / 255


def test_a_batch_may_mix_depths():
    images = Images([DEEP["png"], png(LABELS, 8, 0)], size=(12, 20), crop="center")
    ((batch,),) = DataLoader(ArrayDataset(images), 2)
    assert np.allclose(batch[:, 0], [RAMP / 65535, LABELS / 255])


@pytest.mark.parametrize(
    ("dtype", "options", "cause"),
    [("f4", {}, "floating-point"), ("f4", AS_LABELS, "floating-point"), ("i4", {}, "32-bit integers")],
)
def test_numbers_without_a_range_are_refused(tmp_path, dtype, options, cause):
    paths = write(tmp_path, {"depth.tif": encoded(Image.fromarray(RAMP.astype(dtype)), "TIFF")})
    with pytest.raises(ValueError, match=rf"depth\.tif holds .*{cause}"):
        Images(paths, **options)[0]


def palette(labels):
    image = Image.fromarray(labels)
    image.putpalette(np.random.default_rng(0).bytes(768))
    return image


@pytest.mark.filterwarnings("error")
def test_a_palette_with_transparency_gives_its_colours():
    data = encoded(palette(LABELS), "PNG", transparency=bytes(range(21)))
    assert np.array_equal(read(data, dtype="uint8"), by_pillow(encoded(palette(LABELS), "PNG")))


MASKS = {
    "grey": (png(LABELS, 8, 0), LABELS),
    "grey with alpha": (png(np.dstack([LABELS, LABELS + 1]), 8, 4), LABELS),
    "palette": (encoded(palette(LABELS), "PNG", transparency=0), LABELS),
    "palette of 4 bits": (encoded(palette(LABELS % 16), "PNG", bits=4), LABELS % 16),
    "gif": (encoded(palette(LABELS), "GIF", optimize=False), LABELS),
    "one bit": (encoded(Image.fromarray(LABELS > 9), "PNG"), (LABELS > 9).astype(np.uint8)),
    "16 bits": (DEEP["png"], RAMP),
    "big-endian": (DEEP["big-endian tiff"], RAMP),
    "32 bits": (encoded(Image.fromarray(RAMP * np.int32(-7)), "TIFF"), RAMP * np.int32(-7)),
    "jpeg": (encoded(Image.new("L", (20, 12), 7)), np.full((12, 20), 7)),
}


@pytest.mark.parametrize("name", MASKS)
def test_labels_stay_as_they_are(name):
    data, labels = MASKS[name]
    assert_same(read(data, **AS_LABELS), labels[None].astype(np.int64))
    expected = np.asarray(Image.fromarray(labels.astype(np.int32)).resize((9, 30), Image.Resampling.NEAREST))
    for fill in (255, -100):
        row = read(data, resize=(30, 9), size=(32, 11), crop="center", fill=fill, **AS_LABELS)
        assert np.array_equal(row[0], np.pad(expected, 1, constant_values=fill))


def test_nearest_takes_pillows_pixels_at_any_size():
    for height, width, *size in np.random.default_rng(0).integers(5, 250, (150, 4)).tolist():
        labels = np.arange(height * width, dtype=np.int32).reshape(height, width)
        expected = Image.fromarray(labels).resize(size[::-1], Image.Resampling.NEAREST)
        assert np.array_equal(Images(labels[None], resize=size, **AS_LABELS)[0][0], expected)


def test_a_label_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"label 65535, which torch\.uint8 cannot"):
        Images([DEEP["png"]], interpolation="nearest", dtype="uint8")[0]


def test_a_colour_file_keeps_its_channels_among_labels():
    files = [encoded(photo(0, 12, 20), "PNG"), MASKS["grey"][0]]
    for step in (1, -1):
        images = Images(files[::step], size=(12, 20), crop="center", interpolation="nearest", dtype="uint8")
        colour, grey = [batch[0] for (batch,) in DataLoader(ArrayDataset(images))][::step]
        assert np.array_equal(colour, by_pillow(files[0])) and torch.equal(grey, torch.tensor(LABELS[None]))
