"""A checksum of a batch, by which a replay is held against what was delivered.

It is taken for every batch of a stream, so it reads a bounded, evenly spread part of each value. It goes
into stored states: for the same batch it must be the same in every process and every later release.
"""

import ctypes
import marshal
from collections.abc import Mapping
from typing import Any
from zlib import crc32

import numpy as np
import torch

_MOST_BYTES, _MOST_ITEMS, _DEEPEST = 1024, 32, 8
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_Anywhere = ctypes.c_char * (1 << 44)  # one type for all sizes. Tensor.numpy() would forbid resize_().


def checksum(value: Any, crc: int = 0, depth: int = _DEEPEST) -> int:
    kind = type(value)
    if kind in _SCALARS:
        return crc32(marshal.dumps(_spread(value, _MOST_BYTES) if kind in (str, bytes) else value, 2), crc)
    if kind is not list and issubclass(kind, torch.Tensor):
        if value.layout is not torch.strided or not value.is_cpu or value.is_nested:
            return crc
        value = value.contiguous()
        return _of_memory(value.data_ptr(), value.nbytes, crc)
    if kind.__name__ == "Field" and kind.__module__.startswith("slabloader"):  # a tensor, left bare
        return _of_memory(value.address, value.nbytes, crc)
    for part in _spread(value if kind is list else _parts(value), _MOST_ITEMS) if depth else ():
        crc = checksum(part, crc, depth - 1)
    return crc


def _parts(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, int | float | str | bytes):
        return [str(value)]
    if hasattr(type(value), "__array_interface__"):  # NumPy's values, and images
        array = np.asarray(value)
        chosen = array.flat[:: array.size // _MOST_BYTES | 1]
        return chosen.tolist() if array.dtype.hasobject else [chosen.tobytes()]
    attributes = getattr(value, "__dict__", None)
    return [getattr(value, name, None) for name in getattr(value, "__slots__", ())] + [attributes]


def _spread(sequence: Any, most: int) -> Any:
    return sequence if len(sequence) <= most else sequence[:: len(sequence) // most | 1]


def _of_memory(address: int, size: int, crc: int) -> int:
    if not address or not size:
        return crc
    memory = _Anywhere.from_address(address)
    return crc32(memory[: size : size // _MOST_BYTES | 1], crc)  # type: ignore[arg-type]
