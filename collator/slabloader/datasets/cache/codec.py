"""Samples to bytes and back: a pickle in which arrays and tensors are compact, and quick to read.

Decoding gives each array fresh memory of its own. The bytes never leave the machine's memory, and are read
only by the version that wrote them.
"""

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from slabloader.datasets.arrays.dtypes import TORCH_DTYPES, as_array, is_plain_tensor

_SIZE = struct.Struct("=Q")
_LARGE = 8192  # From here a read call of its own costs less than a second copy.
_DTYPES = list(TORCH_DTYPES)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_SCALARS = {dtype.type for dtype in _DTYPES}
_HOOKS = ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__", "__slots__")


def dumps(sample: object, is_in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Without `is_in_band`, `pickle.loads` reads the result."""
    _Pickler(stream := io.BytesIO(), 5, buffer_callback=is_in_band).dump(sample)
    return stream.getvalue()


def encode(sample: object) -> tuple[bytes, list[memoryview]]:
    """A head, and the bytes of the large arrays, which follow it. They may be views of the sample."""
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LARGE:
            large.append(raw)
        return raw.nbytes < _LARGE

    # The sizes and their count come after the pickle, where it leaves them unread.
    return dumps(sample, is_small) + b"".join(map(_SIZE.pack, [*map(len, large), len(large)])), large


def decode(head: bytes, read_into: Callable[[int, Any], None], offset: int) -> Any:
    """`read_into` finds what follows the head at `offset`."""
    large = []
    if count := _SIZE.unpack_from(head, -8)[0]:
        for (size,) in _SIZE.iter_unpack(head[-8 * (count + 1) : -8]):
            large.append(np.empty(size, np.uint8))
            read_into(offset, large[-1])
            offset += size
    return pickle.loads(head, buffers=large)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return _scalar, (value.tobytes(), _CODES[value.dtype])
        if kind in (np.ndarray, np.memmap) and value.dtype in _CODES:
            return _array, _parts(value)
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.requires_grad:
            return NotImplemented
        # Torch would store all the memory that a tensor is a view of.
        if is_plain_tensor(value) and not vars(value):
            own_dtype = None if value.dtype in TORCH_DTYPES.values() else value.dtype
            return _tensor, (*_parts(as_array(value)), own_dtype)
        is_hooked = any(getattr(kind, it, None) is not getattr(torch.Tensor, it, None) for it in _HOOKS)
        if is_hooked or value.is_nested or value.is_quantized:
            return NotImplemented
        if not is_plain_tensor(plain := value.as_subclass(torch.Tensor)):
            return NotImplemented
        return _subclass, (plain, kind), vars(value), None, None, _set_attributes


def _parts(array: Any) -> tuple[Any, ...]:
    """Pickle would give a read-only buffer back as read-only, so that is copied."""
    flat = np.require(np.asarray(array), requirements=("C", "W")).reshape(-1)
    return pickle.PickleBuffer(flat.view(np.uint8).data), _CODES[array.dtype], array.shape


def _scalar(data: bytes, code: int) -> Any:
    return np.frombuffer(data, _DTYPES[code])[0]


def _array(data: Any, code: int, shape: tuple[int, ...]) -> Any:
    return np.ndarray(shape, _DTYPES[code], data)


def _tensor(data: Any, code: int, shape: tuple[int, ...], own_dtype: torch.dtype | None) -> torch.Tensor:
    """`own_dtype` is one that NumPy lacks."""
    tensor = torch.from_numpy(np.ndarray(shape, _DTYPES[code], data))
    return tensor if own_dtype is None else tensor.view(own_dtype)


def _subclass(plain: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    return plain.as_subclass(kind)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
