"""Chooses the kernel for one column of a gather."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.arrays.convert import Convert
from slabloader.datasets.arrays.dtypes import TORCH_DTYPES, is_plain_tensor
from slabloader.datasets.backend import kernels
from slabloader.datasets.images.column import Images, key_owners, rendering_of

# It takes the indices, the destination's address and the threads.
Write = Callable[[NDArray[np.int64], int, int], None]

_NUMPY_CHUNK_BYTES = 1 << 18  # This keeps NumPy's temporaries in the cache.
_MAX_TABLE_CHANNELS = 256  # Larger tables leave the cache, and take long to build.


class Column(NamedTuple):
    row_shape: tuple[int, ...]
    dtype: torch.dtype
    write: Callable[..., None]  # It is a Write.
    key: int | None = None  # If given, `write` also takes this one of each row's keys. See draws.py.
    reads_files: bool = False


def plan_columns(sources: Sequence[Any]) -> list[Column] | None:
    """None if a gather would differ from `default_collate` of the rows."""
    columns = [column for source in sources if (column := _plan_column(source)) is not None]
    if len(columns) != len(sources):
        return None
    owners = key_owners(sources)
    drawing = [at for at, column in enumerate(columns) if column.key is not None and owners[at] == at]
    if any(rendering_of(sources[at]).leader for at in drawing):  # Its leader has been taken out.
        return None
    return [
        column if column.key is None else column._replace(key=drawing.index(owner))
        for column, owner in zip(columns, owners, strict=True)
    ]


def _plan_column(source: Any) -> Column | None:
    if type(source) is Images:
        images = rendering_of(source)
        if images.row_shape is None:
            return None
        key = 0 if images.draws else None
        return Column(images.row_shape, images.dtype, images.write_batch, key, images.reads_files)
    if type(source) is Convert:
        write = _following(source.array, lambda: _converting(source))
        return Column(source.shape[1:], TORCH_DTYPES[source.dtype], write)
    if type(source) in (np.ndarray, np.memmap):
        if source.dtype not in TORCH_DTYPES or (source.ndim == 1 and source.dtype == np.uint64):
            return None  # Torch refuses uint64 scalars.
        if _may_keep_channels_last(source.shape[1:], source.strides[1:], source.itemsize):
            return None
        return Column(source.shape[1:], TORCH_DTYPES[source.dtype], _array_rows(source).write)
    if not is_plain_tensor(source) or source.ndim == 0:
        return None
    if _may_keep_channels_last(source.shape[1:], source.stride()[1:], 1):
        return None
    return Column(
        tuple(source.shape[1:]), source.dtype, _following(source, lambda: _tensor_rows(source).write)
    )


def _may_keep_channels_last(shape: tuple[int, ...], strides: tuple[int, ...], item: int) -> bool:
    """torch.stack keeps that layout for rows of 4 or 5 axes, where a gather gives C order."""
    if len(shape) not in (4, 5):
        return False
    steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    return steps != sorted(steps, reverse=True) or any(step < item for step in steps)


def _following(source: Any, plan: Callable[[], Write]) -> Write:
    """A tensor's memory can move under a plan: `share_memory_` does it, as does starting a spawned worker."""
    planned = plan()
    if not isinstance(source, torch.Tensor):
        return planned
    address, shape, dtype = source.data_ptr(), source.shape, source.dtype

    def write(indices: NDArray[np.int64], destination: int, threads: int) -> None:
        nonlocal planned, address
        if source.data_ptr() != address:
            if source.shape != shape or source.dtype != dtype or not source.is_cpu:
                raise RuntimeError(
                    "A tensor of the dataset changed its shape, dtype or device during an epoch."
                )
            planned, address = plan(), source.data_ptr()
        planned(indices, destination, threads)

    return write


def _tensor_rows(tensor: torch.Tensor) -> "kernels.Rows":
    item = tensor.element_size()
    return kernels.Rows(
        tensor, tensor.data_ptr(), tensor.shape, [stride * item for stride in tensor.stride()], item
    )


def _array_rows(array: NDArray[Any], per_channel: bool = False) -> "kernels.Rows":
    address = array.__array_interface__["data"][0]
    return kernels.Rows(array, address, array.shape, array.strides, array.itemsize, per_channel)


def _converting(convert: Convert) -> Write:
    source = convert.permuted()
    operands = (convert.divide, convert.mean, convert.std)
    if source.dtype == convert.dtype and all(operand is None for operand in operands):
        return _array_rows(source).write
    per_channel = any(operand is not None and operand.ndim for operand in operands)
    channels = source.shape[1] if per_channel else 1
    rows = _array_rows(source, per_channel)
    types = (source.dtype.str[1:], convert.dtype.str[1:])
    if source.dtype.isnative and kernels.has_arithmetic(*types):
        mean, std = (None if x is None else np.resize(x, channels) for x in (convert.mean, convert.std))
        rows.use_arithmetic(*types, convert.divide, mean, std)
    elif source.itemsize == 1 and channels <= _MAX_TABLE_CHANNELS:
        rows.use_table(_table(convert, source.dtype, channels))
    else:
        return _converting_in_numpy(convert, source)
    return rows.write


def _table(convert: Convert, source_dtype: np.dtype[Any], channels: int) -> NDArray[Any]:
    """Runs the steps on 256 rows, one for each byte, so the table equals NumPy by construction."""
    every_byte = np.repeat(np.arange(256, dtype=np.uint8), channels).view(source_dtype)
    with np.errstate(all="ignore"):  # The data need not hold the bytes that overflow.
        results = convert.apply_steps(every_byte.reshape((256, channels) + (1,) * (len(convert.permute) - 1)))
    return np.ascontiguousarray(results.reshape(256, channels).T)


def _converting_in_numpy(convert: Convert, source: NDArray[Any]) -> Write:
    row_shape = source.shape[1:]
    row_bytes = math.prod(row_shape) * convert.dtype.itemsize

    def write(indices: NDArray[np.int64], destination: int, threads: int) -> None:
        if not row_bytes or not len(indices):
            return
        memory = (ctypes.c_char * (len(indices) * row_bytes)).from_address(destination)
        batch = np.frombuffer(memoryview(memory), convert.dtype).reshape(len(indices), *row_shape)
        step = max(1, _NUMPY_CHUNK_BYTES // row_bytes)
        for start in range(0, len(indices), step):
            batch[start : start + step] = convert.apply_steps(source[indices[start : start + step]])

    return write
