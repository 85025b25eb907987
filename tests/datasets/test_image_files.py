"""Images on files: decoding against Pillow, bad files, and the cache."""

import copy
import os
import pickle
import struct
import subprocess
import sys
import time
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from slabloader import ArrayDataset, DataLoader, Images, SharedList
from tests.datasets.helpers import assert_same
from tests.datasets.image_files import by_pillow, encoded, odd_files, photo, photos, write

ODD = odd_files()
JPEG = ODD["420.jpg"]


@pytest.fixture
def decodes(monkeypatch):
    """The JPEG files that this process has opened, which it does only to decode them."""
    names = []

    def noting(name, *arguments, stock=open, **options):
        names.extend([name] * str(name).endswith(".jpg"))
        return stock(name, *arguments, **options)

    monkeypatch.setattr("builtins.open", noting)
    return names


@pytest.fixture
def paths(tmp_path):
    written = photos(tmp_path, 8)
    let_settle()
    return written


def let_settle():
    """Files that were written just now are not cached."""
    time.sleep(0.04)


@pytest.mark.parametrize("name", ODD)
def test_any_part_of_any_file_is_pillows(name):
    expected = by_pillow(ODD[name])
    assert np.array_equal(Images([ODD[name]], dtype="uint8", exif=False)[0], expected)
    image = Image.fromarray(expected.transpose(1, 2, 0))
    same = (np.asarray(image)[None], [ODD[name]])
    for options in (
        {"crop": "random", "padding": 3},
        {"crop": "random_resized"},
        {"crop": "random", "resize": 31},
    ):
        rows = []
        for source in same:
            torch.manual_seed(0)
            rows.append(Images(source, size=(9, 20), flip=0.5, exif=False, **options)[[0] * 12])
        assert_same(*rows)


@pytest.mark.native
def test_ordinary_jpegs_are_not_decoded_by_pillow(monkeypatch):
    images = Images(
        [ODD[name] for name in ("420.jpg", "grey.jpg", "restarts.jpg", "turned.jpg")], resize=(8, 8)
    )
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert images[:].shape == (4, 3, 8, 8)


def test_damaged_jpegs_give_pillows_pixels_or_an_error():
    random, scan = np.random.default_rng(0), JPEG.index(b"\xff\xda")
    # A warning, and then an error: the table of the second is damaged.
    files = [JPEG.replace(b"\xff\xc4\x00\x1f\x00", b"junk\xff\xc4\x00\x1f\x03")]
    for _ in range(150):
        damaged = bytearray(JPEG)
        damaged[random.integers(scan - 300, len(JPEG) - 2)] = random.integers(256)
        files.append(bytes(damaged))
    for data in files:
        try:
            expected = by_pillow(data)
        except OSError:
            with pytest.raises(OSError, match="Image 0"):
                Images([data])[0]
        else:
            assert np.array_equal(Images([data], dtype="uint8")[0], expected)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>",
        JPEG[:2],
        JPEG[:200],
        JPEG[:-200],
        JPEG[:-200] + JPEG,  # a download that began again
        JPEG[:-200] + b"\xff\xc2" + JPEG[-200:],
        ODD["progressive.jpg"][:-200],
        ODD["progressive.jpg"][: ODD["progressive.jpg"].rindex(b"\xff\xc4") + 8] + b"\xff\xd9",
        ODD["alpha.png"][:-900],
    ],
    ids=len,
)
@pytest.mark.parametrize("cache", [False, True])
def test_a_bad_file_is_named_wherever_the_crop_lies(tmp_path, data, cache):
    images = Images(write(tmp_path, {"bad.jpg": data}), size=2, crop="random", cache=cache)
    for _ in range(8):
        with pytest.raises(OSError, match=str(tmp_path / "bad.jpg")):
            images[0]


def test_an_image_that_is_too_small_is_named(paths):
    with pytest.raises(ValueError, match=r"0\.jpg has height and width \(40, 64\), too small"):
        Images(paths, size=41, crop="random")[0]


def test_the_pixel_limit_is_checked_on_the_header(monkeypatch):
    at = JPEG.index(b"\xff\xc0") + 5
    jpeg = JPEG[:at] + struct.pack(">HH", 60_000, 60_000) + JPEG[at + 4 :]
    png = ODD["alpha.png"]
    header = b"IHDR" + struct.pack(">II", 2_000_000, 2_000_000) + png[24:29]
    png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    thin = encoded(photo(0, 1, 5000), "PNG")
    for data, options in [(jpeg, {}), (png, {}), (thin, {"resize": 256})]:
        with pytest.raises(ValueError, match=r"Image 0.* over the limit of 178,956,970 pixels"):
            Images([data], size=4, crop="center", cache=True, **options)[0]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ValueError, match="limit of 200 pixels"):
        Images([JPEG])[0]


def test_sources_as_people_give_them(paths):
    texts, contents = list(map(str, paths)), [path.read_bytes() for path in paths]
    options = {"size": 8, "crop": "center"}
    for source in (
        tuple(texts),
        np.array(texts),
        np.array(paths),
        np.array(texts, np.bytes_),
        list(np.array(texts, np.bytes_)),
        np.array(texts, np.dtypes.StringDType() if hasattr(np.dtypes, "StringDType") else str),
        iter(paths),
        SharedList(paths),
        contents,
        list(map(memoryview, contents)),
        [*paths[:4], *contents[4:]],
    ):
        assert_same(Images(source, **options)[:], Images(paths, **options)[:])
    assert len(Images([], cache=True)) == 0


def test_without_pillow_files_are_refused_and_arrays_are_resized():
    program = """
import sys, numpy, pytest
sys.modules["PIL"] = None
from slabloader import Images
with pytest.raises(ImportError, match="`images` extra"):
    Images([b""])
assert Images(numpy.full((1, 4, 4), 255, "uint8"), resize=2)[0].tolist() == [[[1, 1], [1, 1]]]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "options",
    [{"crop": "random_resized"}, {"crop": "random", "padding": 60}, {"crop": "center", "resize": 20}],
    ids=str,
)
@pytest.mark.parametrize("as_bytes", [False, True])
def test_the_cache_changes_no_pixel_and_decodes_once(paths, decodes, options, as_bytes):
    source, epochs = [path.read_bytes() for path in paths] if as_bytes else paths, []
    for cache in (False, True):
        images = Images(source, size=24, flip=0.5, cache=cache, **options)
        torch.manual_seed(0)
        decodes.clear()
        epochs.append([images[:] for _ in range(3)])
    assert_same(*epochs)
    assert images.stats()["cached"] == 8 and len(decodes) == (0 if as_bytes else 8)


def test_other_processes_and_copies_share_the_cache(paths, decodes, start):
    def rank(pipe):
        pipe.recv()
        Images(paths, size=8, crop="random", cache=True)[:]
        pipe.send(decodes)

    _, pipe = start(rank)
    images = Images(paths, size=8, crop="center", cache=True)
    list(DataLoader(ArrayDataset(images), 2, num_workers=2))
    pipe.send("the cache is full")
    assert pipe.recv() == []
    assert_same(pickle.loads(pickle.dumps(images))[:], copy.deepcopy(images)[:])
    assert decodes == []
    assert Images(paths, resize=16, cache=True).stats()["cached"] == 0


def test_a_changed_file_gives_no_stale_pixels(tmp_path):
    first, second = (encoded(photo(seed), "BMP") for seed in (0, 1))  # of one length
    (path,) = write(tmp_path, {"a.bmp": first})
    let_settle()
    images, before = Images([path], dtype="uint8", cache=True), path.stat()
    assert np.array_equal(images[0], by_pillow(first)) and images.stats()["cached"] == 1
    path.write_bytes(second)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(images[0], by_pillow(second))
    let_settle()
    assert np.array_equal(images[0], by_pillow(second)) and np.array_equal(images[0], by_pillow(second))
    assert images.stats()["cached"] == 2
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"a\.bmp"):
        images[0]
    source = [first]
    images = Images(source, dtype="uint8", cache=True)
    images[0]
    source[0] = second
    assert np.array_equal(images[0], by_pillow(second))


def test_a_file_that_could_still_change_unseen_is_not_cached(paths, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: paths[0].stat().st_ctime_ns + 1000)
    images = Images(paths, cache=True)
    images[0]
    assert images.stats()["cached"] == 0


def test_a_full_cache_warns_once_and_changes_nothing(paths, caplog):
    images = Images(paths, size=8, crop="center", cache="20KiB")
    for _ in range(2):
        assert_same(images[:], Images(paths, size=8, crop="center")[:])
    assert images.stats()["cached"] == 2 and images.stats()["bytes"] <= 20 << 10
    assert caplog.text.count("no more room") == 1
