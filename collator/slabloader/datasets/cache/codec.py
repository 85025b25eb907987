"""Samples to bytes and back: a pickle, with arrays and tensors taken out of its hands.

An encoded sample is a head (the pickle, small arrays included) followed by the bytes of its large arrays.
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
from numpy.typing import NDArray

from slabloader.datasets.arrays.dtypes import TORCH_DTYPES, as_array, is_plain_tensor

ReadInto = Callable[[int, NDArray[Any]], None]

_HEAD_SIZE = struct.Struct("=Q")
_LARGE = 8192  # from here a read call of its own costs less than a second copy
_DTYPES = list(TORCH_DTYPES)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_SCALARS = {dtype.type for dtype in _DTYPES}
_ARRAY, _SCALAR, _TENSOR = range(3)  # any other kind is the name of a dtype that only torch has
_TENSOR_HOOKS = ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__", "__slots__")


def encode(sample: object) -> tuple[bytes, list[NDArray[Any]]]:
    """The head, and the contiguous arrays that follow it. They may be views of the sample."""
    stream = io.BytesIO()
    encoder = _Encoder(stream)
    encoder.dump(sample)
    return stream.getvalue(), encoder.large


def decode(head: bytes, read_into: ReadInto, tail: int) -> Any:
    """`tail` is the offset, for `read_into`, of the first byte after the head."""
    decoder = _Decoder(io.BytesIO(head))
    decoder.read_into, decoder.tail, decoder.seen = read_into, tail, {}
    return decoder.load()


def pack(sample: object, prefix: bytes = b"") -> bytes:
    """The whole of an encoded sample in one piece, after `prefix`."""
    head, large = encode(sample)
    return b"".join([prefix, _HEAD_SIZE.pack(len(head)), head, *(part.data for part in large)])


def unpack(data: bytes, start: int = 0) -> Any:
    def read_into(offset: int, target: Any) -> None:
        memoryview(target).cast("B")[:] = memoryview(data)[offset : offset + target.nbytes]

    head = start + _HEAD_SIZE.size
    tail = head + _HEAD_SIZE.unpack_from(data, start)[0]
    return decode(data[head:tail], read_into, tail)


class _Encoder(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5)
        self.large: list[NDArray[Any]] = []
        self._large_bytes = 0
        self._seen: dict[int, tuple[object, Any]] = {}  # holds each value, so that its id stays its own

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return _SCALAR, _CODES[value.dtype], (), value.tobytes()
        if kind is not np.ndarray and kind is not torch.Tensor and kind is not np.memmap:
            return None
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._record(value)
        return self._seen[id(value)][1]

    def _record(self, value: Any) -> Any:
        kind: int | str = _ARRAY
        if isinstance(value, torch.Tensor):
            if vars(value) or not is_plain_tensor(value):
                return None
            dtype, value = value.dtype, as_array(value)
            kind = _TENSOR if TORCH_DTYPES[value.dtype] is dtype else str(dtype).removeprefix("torch.")
        if value.dtype not in _CODES:
            return None
        if value.nbytes < _LARGE:
            return kind, _CODES[value.dtype], value.shape, bytearray(value.tobytes())
        self.large.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        self._large_bytes += value.nbytes
        return kind, _CODES[value.dtype], value.shape, self._large_bytes - value.nbytes

    def reducer_override(self, value: Any) -> Any:
        """For tensor subclasses, such as MONAI's: torch would store all the memory that one is a view of."""
        kind = type(value)
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.requires_grad:
            return NotImplemented
        if any(getattr(kind, hook, None) is not getattr(torch.Tensor, hook, None) for hook in _TENSOR_HOOKS):
            return NotImplemented
        if (
            value.is_nested
            or value.is_quantized
            or not is_plain_tensor(plain := value.as_subclass(torch.Tensor))
        ):
            return NotImplemented
        return _subclass, (plain, kind), vars(value), None, None, _set_attributes


def _subclass(plain: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    return plain.as_subclass(kind)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


class _Decoder(pickle.Unpickler):
    read_into: ReadInto
    tail: int
    seen: dict[int, Any]  # by the id of a record, which pickle's memo keeps alive

    def persistent_load(self, record: Any) -> Any:
        kind, code, shape, data = record
        if kind == _SCALAR:
            return np.frombuffer(data, _DTYPES[code])[0]
        if (value := self.seen.get(id(record))) is not None:
            return value
        if type(data) is int:
            value = np.empty(shape, _DTYPES[code])
            self.read_into(self.tail + data, value)
        else:
            value = np.ndarray(shape, _DTYPES[code], data)
        if kind != _ARRAY:
            value = torch.from_numpy(value)
            value = value if kind == _TENSOR else value.view(getattr(torch, kind))
        self.seen[id(record)] = value
        return value
