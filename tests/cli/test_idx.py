import gzip
import struct

import numpy as np
import pytest

from slabloader.cli import mnist
from slabloader.cli.errors import BadInput
from slabloader.cli.launch import existing_path
from tests.cli.conftest import IMAGES, LABELS, idx_bytes, write_set

GOOD = idx_bytes(IMAGES)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("train-{}-idx{}-ubyte.gz", gzip.compress),
        ("train-{}-idx{}-ubyte", bytes),
        ("train-{}-idx{}-ubyte.gz", bytes),
        ("train-{}-idx{}-ubyte", gzip.compress),
        ("train-{}.idx{}-ubyte", bytes),
        ("train-{}-idx{}-ubyte (1).gz", gzip.compress),
        ("t10k-{}-idx{}-ubyte", bytes),
        ("emnist-digits-train-{}-idx{}-ubyte", bytes),
        ("FashionMNIST/raw/train-{}-idx{}-ubyte", bytes),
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
        (b"", "not an IDX file.*b''"),
        (b"<!DOCTYPE html><html>", "not an IDX file.*DOCTYPE"),
        (b"version https://git-lfs.github.com/spec/v1", "git-lfs"),
        (GOOD[:9], "not an IDX file"),
        (GOOD[:-1], r"239 values for the shape \(12, 5, 4\)"),
        (GOOD + b"\n", "241 values"),
        (gzip.compress(GOOD)[:-20], "damaged gzip"),
        (gzip.compress(GOOD)[:-8] + bytes(8), "damaged gzip"),
        (b"\x1f\x8b" + bytes(30), "damaged gzip"),
        (GOOD[:4] + struct.pack(">3I", *[2**32 - 1] * 3) + bytes(5), "has 5 values"),
        (idx_bytes(IMAGES.astype(">f4"), 0x0D), "not an IDX file of bytes"),
        (idx_bytes(LABELS), "with 3 axes"),
        (idx_bytes(IMAGES[:0]), "has 0 values"),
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
    for path in write_set(tmp_path):
        path.unlink()
        with pytest.raises(BadInput, match=r"no pair of IDX files.*train-labels"):
            mnist.load(tmp_path)


def test_the_home_folder_is_found_and_a_wrong_path_is_named(tmp_path, monkeypatch):
    (folder := tmp_path / "my data").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert existing_path("~/my data/").samefile(folder)
    for typed in ("", "nowhere"):
        with pytest.raises(BadInput, match=f"'{typed}' does not exist in"):
            existing_path(typed)
