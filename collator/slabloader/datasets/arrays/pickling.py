"""How a column reaches another process.

A memmap goes as a place in its file. Large data in memory goes to a spawned worker as one memfd that all
workers map copy-on-write. (By value, each would hold a copy; torch's way for tensors fills /dev/shm.)
"""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.datasets.arrays.dtypes import as_array, is_plain_tensor
from slabloader.datasets.backend import MemoryFile, can_pass_descriptors, file_behind

_LARGE = 1 << 20  # less is not worth a descriptor
_CHUNK = 1 << 22

# By the id of a live column. A copy must outlast the pickle, until the process has started; it is kept as
# long as its column, which lets every worker and epoch share it.
_copies: dict[int, "_InMemory"] = {}


@dataclass
class _InFile:
    path: str
    start: int
    mode: Any
    size: int
    first_item: int  # counted from start; not 0 where strides are negative
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def open(self) -> NDArray[Any]:
        memory = np.memmap(self.path, np.uint8, self.mode, self.start, (self.size,))
        return np.ndarray(self.shape, self.dtype, memory, self.first_item, self.strides)


@dataclass
class _InMemory:
    file: MemoryFile
    size: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def open(self) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, self.file.map(self.size, private=True))


@dataclass
class _Tensor:
    array: Any
    dtype: torch.dtype

    def open(self) -> torch.Tensor:
        return torch.from_numpy(unpack_column(self.array)).view(self.dtype)


def pack_column(column: Any) -> Any:
    spawning = can_pass_descriptors()
    if type(column) in (np.ndarray, np.memmap):
        return _pack_array(column, column, spawning)
    # Torch shares what the user has put in shared memory, and keeps expanded tensors small.
    if spawning and is_plain_tensor(column) and not column.is_shared() and 0 not in column.stride():
        return _Tensor(_pack_array(as_array(column), column, spawning), column.dtype)
    return column


def unpack_column(packed: Any) -> Any:
    return packed.open() if isinstance(packed, _InFile | _InMemory | _Tensor) else packed


def _pack_array(array: NDArray[Any], column: object, spawning: bool) -> Any:
    if array.dtype.hasobject or not array.size:
        return array
    worth_sharing = spawning and array.nbytes >= _LARGE
    memmap = _memmap_under(array)
    if (worth_sharing or memmap is not None) and (place := _place_in_file(array, memmap)):
        return place
    return _shared_copy(array, column) if worth_sharing else array


def _memmap_under(array: Any) -> np.memmap[Any, Any] | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and array.base is not None else None


def _place_in_file(array: NDArray[Any], memmap: np.memmap[Any, Any] | None) -> _InFile | None:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    first_item = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.itemsize
    lowest = array.ctypes.data - first_item
    place: tuple[str, int, str] | None = None
    if file_behind is not None:
        place = file_behind(lowest, size)
    elif memmap is not None and memmap.filename and memmap.mode != "c":  # "c" may differ from its file
        start = memmap.offset + lowest - memmap.ctypes.data
        place = str(memmap.filename), start, "r" if memmap.mode == "r" else "r+"
    return _InFile(*place, size, first_item, array.shape, array.strides, array.dtype) if place else None


def _shared_copy(array: NDArray[Any], column: object) -> _InMemory:
    rows = max(1, _CHUNK * len(array) // array.nbytes)
    row_bytes = array.nbytes // len(array)
    chunks = [(start * row_bytes, array[start : start + rows]) for start in range(0, len(array), rows)]
    copy = _copies.get(id(column))
    if copy is None:
        weakref.finalize(column, _copies.pop, id(column), None)
    elif (copy.shape, copy.dtype) == (array.shape, array.dtype) and all(
        copy.file.read(offset, chunk.nbytes) == chunk.tobytes() for offset, chunk in chunks
    ):
        return copy
    file = MemoryFile.create("slabcolumn")
    for offset, chunk in chunks:
        file.write(offset, chunk.tobytes())
    copy = _copies[id(column)] = _InMemory(file, array.nbytes, array.shape, array.dtype)
    return copy
