import ctypes
import mmap
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from slabloader.datasets import ArrayDataset, Convert
from tests.datasets.helpers import assert_same, gathered

FLOATS = ["float16", "float32", "float64"]
INTEGERS = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
RGB = {"divide": 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def random_bits(shape, dtype):
    """Every kind of value, NaNs, infinities and subnormals included."""
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    return (
        np.random.default_rng(0)
        .integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
        .view(dtype)
        .reshape(shape)
    )


def numpy_steps(row, dtype, permute=None, divide=None, mean=None, std=None):
    row = (row if permute is None else row.transpose(permute)).astype(dtype)
    along_first_axis = (-1,) + (1,) * (row.ndim - 1) if row.ndim else ()
    if divide is not None:
        row = row / divide
    if mean is not None:
        row = row - np.array(mean, dtype).reshape(along_first_axis)
    if std is not None:
        row = row / np.array(std, dtype).reshape(along_first_axis)
    return row


def check(array, repeat=1, **steps):
    indices = list(range(len(array)))[::-1]
    dataset = ArrayDataset(Convert(array, **steps))
    with np.errstate(all="ignore"):
        rows = np.ascontiguousarray(np.stack([numpy_steps(array[i], **steps) for i in indices]))
        assert_same(default_collate([dataset[i] for i in indices]), [torch.from_numpy(rows)])
        assert_same(gathered(dataset, indices * repeat), [torch.from_numpy(np.concatenate([rows] * repeat))])


@pytest.mark.parametrize("source", [*INTEGERS, *FLOATS, ">i2", ">f4"])
@pytest.mark.native
def test_every_pair_of_dtypes(source):
    images = random_bits((3, 7, 11, 3), source)
    for dtype in FLOATS:
        check(images, dtype=dtype)
        check(images, dtype=dtype, divide=3.7, mean=0.1)
        check(images, dtype=dtype, permute=(2, 0, 1), **RGB)
        check(images[:, 0, 0], dtype=dtype, **RGB)
        check(images[:, 0, 0, 0], dtype=dtype, std=3)
    if images.dtype.kind == "f":  # casting a float that is out of range is undefined, in NumPy too
        images = np.linspace(0, 100, images.size).astype(source).reshape(images.shape)
    for dtype in INTEGERS:
        check(images, dtype=dtype, permute=(-1, 0, 1))
        check(images[:, 0, 0, 0], dtype=dtype)


@pytest.mark.parametrize("source", ["uint8", "int16"])
@pytest.mark.native
def test_random_layouts_and_steps(source):
    random = np.random.default_rng(5)
    for _ in range(150):
        array = random_bits((3, *random.choice([1, 2, 3, 4, 9, 20], random.integers(1, 5))), source)
        array = array[tuple(slice(None, None, random.choice([1, 1, 1, 2, -1])) for _ in array.shape)]
        permute = tuple(random.permutation(array.ndim - 1))
        channels = array.shape[1 + permute[0]]
        mean, std = ([None, 0.3, random.random(channels) + 0.1][random.integers(3)] for _ in range(2))
        divide = [None, 255][random.integers(2)]
        check(array, dtype=FLOATS[random.integers(3)], permute=permute, divide=divide, mean=mean, std=std)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.native
def test_large_batches_stream_on_threads(channels, dtype):
    images = random_bits((4, 47, 47, channels), "uint8")
    steps = {"divide": 255, "mean": np.arange(channels) / 7, "std": np.arange(1, channels + 1) / 3}
    check(images, repeat=260 // channels, dtype=dtype, permute=(2, 0, 1), **steps)


@pytest.mark.parametrize("repeat", [1, 200])
@pytest.mark.native
def test_a_wide_table_with_a_mean_for_each_feature(repeat):
    features = np.linspace(1, 2, 2500)
    check(random_bits((3, 2500), "int16"), repeat, dtype="float32", mean=features, std=features)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.native
def test_nothing_is_read_past_the_last_pixel(channels):
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    )
    images = memory[mmap.PAGESIZE - 128 * channels : mmap.PAGESIZE].reshape(2, 8, 8, channels)
    images[:] = random_bits(images.shape, "uint8")
    check(images, dtype="float32", permute=(2, 0, 1), divide=255)


def test_rows_slices_and_tensors():
    images = random_bits((5, 2, 2, 3), "uint8")
    expected = np.stack([numpy_steps(image, "float32", (2, 0, 1), **RGB) for image in images])
    column = Convert(images, dtype=np.float32, permute=(2, 0, 1), **RGB)
    assert (len(column), column.shape) == (5, (5, 3, 2, 2))
    assert_same(list(column), list(expected))
    assert_same(column[1:4], expected[1:4])
    operands = {name: torch.tensor(value) for name, value in RGB.items()}
    column = Convert(torch.from_numpy(images), dtype=torch.float32, permute=(2, 0, 1), **operands)
    assert_same(column[torch.tensor([4])], torch.from_numpy(expected[4:]))


def test_the_source_is_never_changed():
    source = np.ones((2, 3), np.float32)
    assert Convert(source, dtype="float32", divide=2)[0].tolist() == [0.5] * 3
    assert (source == 1).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dtype": torch.bfloat16}, TypeError, "batch_transform"),
        ({"dtype": None}, TypeError, "not None"),
        ({"dtype": "floaty"}, TypeError, "'floaty'"),
        ({"dtype": "int32", "divide": 2}, ValueError, "floating-point"),
        ({"permute": (0, 3, 1, 2)}, ValueError, "Leave out the axis of the samples"),
        ({"permute": (0, 0, 1)}, ValueError, "each axis"),
        ({"permute": "chw"}, TypeError, "tuple of axes"),
        ({"mean": [1, 2, 3]}, ValueError, r"shape \(4, 5, 3\) have 4 channels.*permute"),
        ({"mean": np.ones((2, 2))}, ValueError, "4 channels"),
        ({"divide": [1, 2]}, ValueError, "use std"),
        ({"std": [1, 1, 0, 1]}, ValueError, "not zero"),
        ({"dtype": "float16", "divide": 65535}, ValueError, "finite"),
        ({"mean": "0.5"}, TypeError, "numbers"),
        ({"array": [1, 2]}, TypeError, "not a list"),
        ({"array": np.array(["a"])}, TypeError, "real numbers"),
        ({"array": torch.ones(2, requires_grad=True)}, TypeError, "detach"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Convert(**{"array": np.zeros((2, 4, 5, 3), np.uint8), "dtype": "float32", **arguments})


@pytest.mark.parametrize("kernels", ["portable", pytest.param("sse2", marks=pytest.mark.native)])
def test_the_kernels_of_other_processors(kernels):
    """The kernels are chosen when the library loads, so this takes a new process."""
    if kernels == "sse2" and platform.machine() != "x86_64":
        pytest.skip("needs x86-64")
    script = (
        "from tests.datasets import test_convert as t\n"
        "for source in ('uint8', 'int64', 'float64'): t.test_every_pair_of_dtypes(source)\n"
        "t.test_large_batches_stream_on_threads(3, 'float32')\n"
        "from slabloader.collate._views import kernel_name\n"
        f"assert kernel_name() == {kernels!r}"
    )
    environment = {**os.environ, "SLABLOADER_KERNELS": kernels}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)
