"""The checksum that states of version 2 hold. It must never change.

It runs a sample's own code, so it is given only what is read again after such a state, and then dropped.
"""

import marshal
import os
from typing import Any
from zlib import crc32

import numpy as np
import torch

from slabloader.errors import is_from_a_handler
from slabloader.introspect.stored import Memory

_MOST_BYTES, _MOST_ITEMS, _DEEPEST = 1024, 32, 8
_NUMBERS = frozenset({int, float, bool, type(None)})


def checksum_v2(value: Any, crc: int = 0, depth: int = _DEEPEST) -> int:
    kind = type(value)
    try:
        if kind in _NUMBERS:
            return crc32(marshal.dumps(value, 2), crc)
        if kind is str or kind is bytes:
            return crc32(marshal.dumps(_spread(value, _MOST_BYTES), 2), crc)
        if (
            kind is not list
            and issubclass(kind, torch.Tensor)
            and value.layout is torch.strided
            and not value.is_nested
        ):
            return _of_tensor(value, crc)
        # It is a tensor, left bare.
        if kind.__name__ == "Field" and kind.__module__.startswith("slabloader"):
            return _of_memory(value.address, value.nbytes, crc)
        for part in _spread(value if kind is list else _parts(value), _MOST_ITEMS) if depth else ():
            crc = checksum_v2(part, crc, depth - 1)
    except Exception as error:
        if is_from_a_handler(error):
            raise
    return crc


def _parts(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, list | tuple):
        return value
    if issubclass(kind, dict):
        return list(dict.values(value))
    if issubclass(kind, torch.Tensor):
        return (
            value.unbind()
            if value.is_nested
            else [value.to_sparse_coo()._indices(), value.to_sparse_coo()._values()]
        )
    if issubclass(kind, np.ndarray | np.generic):
        chosen = np.asarray(value).flat[:: value.size // _MOST_BYTES | 1]
        return chosen.tolist() if chosen.dtype.hasobject else [chosen.tobytes()]
    if issubclass(kind, bytearray | memoryview):
        return [bytes(_spread(value, _MOST_BYTES))]
    if issubclass(kind, int | float | str | bytes | os.PathLike):
        return [str(value)]
    if hasattr(kind, "getpixel"):  # An image is read along its diagonal.
        return [value.getpixel((value.width * at // 8, value.height * at // 8)) for at in range(8)]
    attributes = [getattr(value, name, None) for name in getattr(kind, "__slots__", ()) if name[:2] != "__"]
    attributes += vars(value).values() if kind.__dictoffset__ else ()
    return attributes or [text for text in [repr(value)] if " at 0x" not in text]


def _spread(sequence: Any, most: int) -> Any:
    return sequence if len(sequence) <= most else sequence[:: len(sequence) // most | 1]


def _of_tensor(tensor: torch.Tensor, crc: int) -> int:
    if not tensor.is_contiguous():
        tensor = tensor[tuple(slice(None, None, size // 8 + 1) for size in tensor.shape)].contiguous()
    return _of_memory(tensor.data_ptr(), tensor.nbytes, crc) if tensor.is_cpu else crc


def _of_memory(address: int, size: int, crc: int) -> int:
    if not address or not size:
        return crc
    memory = Memory.from_address(address)
    return crc32(memory[: size : size // _MOST_BYTES | 1], crc)  # type: ignore[arg-type]
