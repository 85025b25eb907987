"""How a column reaches another process.

A memmap goes as a place in its file. Large data in memory goes to a spawned worker as one memfd that all
workers map copy-on-write. (By value, each would hold a copy; torch's way for tensors fills /dev/shm.)
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.arrays.dtypes import as_array, is_plain_tensor
from slabloader.datasets.backend import MemoryFile, can_pass_descriptors, file_behind

_LARGE = 1 << 20  # Less is not worth a descriptor.
_CHUNK = 1 << 22

# By the id of a live column. A copy must outlast the pickle, until the process has started; it is kept as
# long as its column, which lets every worker and epoch share it.
_copies: dict[int, MemoryFile] = {}


class Call:
    """Pickles as a call of the function, so a stored pickle names that and not this class."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def pack_column(column: Any) -> Any:
    spawning = can_pass_descriptors()
    if type(column) in (np.ndarray, np.memmap):
        return _pack_array(column, column, spawning)
    # Torch shares what the user has put in shared memory, and keeps expanded tensors small.
    if spawning and is_plain_tensor(column) and not column.is_shared() and 0 not in column.stride():
        return Call(_as_tensor, _pack_array(as_array(column), column, spawning), column.dtype)
    return column


def unpack_column(packed: Any) -> Any:
    """A shallow copy takes a state as it is, with no pickle in between to make the calls."""
    return packed.function(*map(unpack_column, packed.arguments)) if isinstance(packed, Call) else packed


def in_file(
    path: str, start: int, mode: str, size: int, first_item: int, shape: Any, strides: Any, dtype: Any
) -> Call:
    """`first_item` is counted from `start`. It is not 0 where strides are negative."""
    memory = Call(np.memmap, path, np.uint8, mode, start, (size,))
    return Call(np.ndarray, shape, dtype, memory, first_item, strides)


def _in_memory(file: MemoryFile, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.ndarray(shape, dtype, file.map(file.stat().st_size, private=True))


def _as_tensor(array: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).view(dtype)


def _pack_array(array: NDArray[Any], column: object, spawning: bool) -> Any:
    if array.dtype.hasobject or not array.size:
        return array
    worth_sharing = spawning and array.nbytes >= _LARGE
    memmap = _memmap_under(array)
    if (worth_sharing or memmap is not None) and (place := _place_in_file(array, memmap)):
        return place
    return Call(_in_memory, _shared_copy(array, column), array.shape, array.dtype) if worth_sharing else array


def _memmap_under(array: Any) -> np.memmap[Any, Any] | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and array.base is not None else None


def _place_in_file(array: NDArray[Any], memmap: np.memmap[Any, Any] | None) -> Call | None:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    first_item = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.itemsize
    lowest = array.ctypes.data - first_item
    place: tuple[str, int, str] | None = None
    if file_behind is not None:
        place = file_behind(lowest, size)
    elif memmap is not None and memmap.filename and memmap.mode != "c":  # "c" may differ from its file.
        start = memmap.offset + lowest - memmap.ctypes.data
        place = str(memmap.filename), start, "r" if memmap.mode == "r" else "r+"
    return in_file(*place, size, first_item, array.shape, array.strides, array.dtype) if place else None


def _shared_copy(array: NDArray[Any], column: object) -> MemoryFile:
    rows = max(1, _CHUNK * len(array) // array.nbytes)
    row_bytes = array.nbytes // len(array)
    chunks = [(start * row_bytes, array[start : start + rows]) for start in range(0, len(array), rows)]
    copy = _copies.get(id(column))
    if copy is None:
        weakref.finalize(column, _copies.pop, id(column), None)
    elif copy.stat().st_size == array.nbytes and all(
        copy.read(offset, chunk.nbytes) == chunk.tobytes() for offset, chunk in chunks
    ):
        return copy
    file = MemoryFile.create("slabcolumn")
    for offset, chunk in chunks:
        file.write(offset, chunk.tobytes())
    _copies[id(column)] = file
    return file
