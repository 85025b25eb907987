import gzip
import struct

import numpy as np
import pytest

from slabloader.cli import mnist
from slabloader.cli.errors import BadInput
from slabloader.cli.paths import existing_path
from tests.cli.conftest import IMAGES, LABELS, idx_bytes, write_set

GOOD = idx_bytes(IMAGES)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("train-{}-idx{}-ubyte.gz", gzip.compress),
        ("train-{}-idx{}-ubyte", bytes),
        ("train-{}-idx{}-ubyte.gz", bytes),
        ("train-{}-idx{}-ubyte", gzip.compress),
        ("train-{}-idx{}-ubyte.gz", lambda data: gzip.compress(gzip.compress(data))),
        ("train-{}.idx{}-ubyte", bytes),
        ("TRAIN-{}-IDX{}-UBYTE.GZ", gzip.compress),
        ("train-{}-idx{}-ubyte (1).gz", gzip.compress),
        ("t10k-{}-idx{}-ubyte", bytes),
        ("emnist-digits-train-{}-idx{}-ubyte", bytes),
        ("FashionMNIST/raw/train-{}-idx{}-ubyte", bytes),
        ("train-{0}-idx{1}-ubyte/train-{0}-idx{1}-ubyte", bytes),
    ],
)
def test_files_are_read_as_they_are_found_in_the_wild(tmp_path, name, pack):
    write_set(tmp_path, name, pack)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"from macOS")
    data = mnist.load(tmp_path)
    np.testing.assert_array_equal(data.images[..., 0], IMAGES)
    np.testing.assert_array_equal(data.labels, LABELS)


def test_the_training_set_goes_first_unless_a_file_is_named(tmp_path):
    write_set(tmp_path)
    test_files = write_set(tmp_path, "t10k-{}-idx{}-ubyte.gz", count=3)
    assert [len(mnist.load(path).labels) for path in (tmp_path, *test_files)] == [12, 3, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html><html>", "not an IDX file.*DOCTYPE"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (GOOD[:9], "ends within its header"),
        (GOOD[:-1], "should have 240 bytes of images, but has only 239"),
        (GOOD + b"\n", "but has more"),
        (gzip.compress(GOOD)[:-20], "damaged gzip"),
        (gzip.compress(GOOD)[:-8] + bytes(8), "damaged gzip"),
        (b"\x1f\x8b" + bytes(30), "damaged gzip"),
        (GOOD[:4] + struct.pack(">3I", *[2**32 - 1] * 3) + bytes(5), "but has only 5"),
        (idx_bytes(IMAGES.astype(">f4"), 0x0D), "type 0x0d"),
        (idx_bytes(LABELS), "axes"),
        (idx_bytes(IMAGES[:0]), "holds no images"),
        (idx_bytes(IMAGES[:7]), "7 images, but .* 12 labels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, content, message):
    images, _ = write_set(tmp_path)
    images.write_bytes(content)
    with pytest.raises(BadInput, match=message) as caught:
        mnist.load(tmp_path)
    assert str(images) in str(caught.value)


def test_missing_files_are_named(tmp_path):
    for path, message in zip(write_set(tmp_path), ("no file of images", "no IDX files"), strict=True):
        path.unlink()
        with pytest.raises(BadInput, match=message):
            mnist.load(tmp_path)


@pytest.mark.parametrize(
    "typed",
    [
        "{home}/my data/é/",
        "~/my data/é",
        "$HOME/my data/é",
        '"{home}/my data/é"',
        "\u201c{home}/my data/é\u201d",
        " '~/my data/é' \r",
        "{home}/my\\ data/é",
        ".\\my data\\é",
        "file://{home}/my%20data/%C3%A9",
    ],
)
def test_paths_as_people_type_them(tmp_path, monkeypatch, typed):
    (folder := tmp_path / "my data" / "é").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert existing_path(typed.format(home=tmp_path)).samefile(folder)


def test_a_name_that_exists_is_taken_literally(tmp_path):
    for name in ("data", "data "):
        (tmp_path / name).mkdir()
    assert existing_path(f"{tmp_path}/data ").name == "data "


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("", "empty"),
        ("https://example.org/x", "URL"),
        ("nowhere", "does not exist in"),
        ("x" * 999, "too long"),
    ],
    ids=range(4),
)
def test_paths_that_lead_nowhere(typed, message):
    with pytest.raises(BadInput, match=message):
        existing_path(typed)
