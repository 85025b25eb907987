"""A checksum of a batch, by which what is loaded again is held against what was delivered.

It is taken for every batch, so it reads a bounded, evenly spread part of each value. It never runs a
value's own code, which could decode, draw or count: it reads what is stored, through the built-in base
classes, and passes over the rest. It goes into stored states, so for the same batch it must be the same in
every process, and a change needs a new version of the format.
"""

import collections
import datetime
import decimal
import functools
import io
import itertools
import marshal
import pathlib
import types
from collections.abc import Callable, Sequence
from typing import Any
from zlib import crc32

import numpy as np
import torch

from slabloader.errors import is_from_a_handler
from slabloader.introspect.stored import Memory, attributes_of

_MOST_VALUES, _MOST_ITEMS, _MOST_FIELDS, _DEEPEST = 1024, 16, 64, 8
_MOST_CHARACTERS = 256
# Larger memory is read in short runs. Each costs a cache miss, so there is one for each 32 KiB.
_READ_WHOLE, _RUN, _FEWEST_RUNS, _MOST_RUNS, _BYTES_PER_RUN = 2048, np.dtype("V16"), 64, 1024, 32 << 10
_NUMBERS = frozenset({int, float, bool, complex})

Found = list[Any]  # It holds numbers, text and bytes, which marshal writes alike in every release.
Reader = Callable[[Any, Found, int, int], None]


def evidence(value: Any, crc: int = 0, depth: int = _DEEPEST) -> int | None:
    """Returns the checksum of `value`, going on from `crc`, or None if nothing in it could be read."""
    found: Found = []
    _read(value, found, _MOST_VALUES, depth)
    return crc32(marshal.dumps(found, 2), crc) if found else None


def checksum(value: Any, crc: int = 0, depth: int = _DEEPEST) -> int:
    """This is for callers that need not tell an unreadable value from another."""
    return crc if (known := evidence(value, crc, depth)) is None else known


def _read(value: Any, found: Found, budget: int, depth: int) -> None:
    kind: type = type(value)
    try:
        _reader_of(kind)(value, found, budget, depth)
    except Exception as error:
        if is_from_a_handler(error):
            raise


def _spread(sequence: Any, most: int) -> Any:
    return sequence if len(sequence) <= most else sequence[:: len(sequence) // most | 1]


def _read_all(parts: Sequence[Any], found: Found, budget: int, depth: int) -> None:
    if not (depth and parts):
        return
    if type(parts[0]) in _NUMBERS and _NUMBERS.issuperset(map(type, parts)):
        found += parts
        return
    share = budget // len(parts) or 1
    for part in parts:
        if type(part) is str and len(part) <= _MOST_CHARACTERS:
            found.append(part)
        else:
            _read(part, found, share, depth - 1)


def _sequence(base: Any) -> Reader:
    def read(value: Any, found: Found, budget: int, depth: int) -> None:
        step = base.__len__(value) // min(budget, _MOST_ITEMS) | 1
        _read_all(base.__getitem__(value, slice(None, None, step)), found, budget, depth)

    return read


def _first(items_of: Callable[[Any], Any]) -> Reader:
    def read(value: Any, found: Found, budget: int, depth: int) -> None:
        _read_all([*itertools.islice(items_of(value), min(budget, _MOST_FIELDS))], found, budget, depth)

    return read


def _leaf(plain: Callable[[Any], Any]) -> Reader:
    return lambda value, found, budget, depth: found.append(plain(value))


def _text(base: Any) -> Reader:
    def spread(value: Any) -> Any:
        return base.__getitem__(value, slice(None, None, base.__len__(value) // _MOST_CHARACTERS | 1))

    return _leaf(spread)


def _runs(buffer: Any, size: int) -> bytes:
    count = min(max(size // _BYTES_PER_RUN, _FEWEST_RUNS), _MOST_RUNS)
    step = (size - _RUN.itemsize) // (count - 1)
    # An odd step does not keep to one column of the rows.
    return np.ndarray((count,), _RUN, buffer, 0, (step - 1 | 1,)).tobytes()


def _memory(address: int, size: int, found: Found) -> None:
    if address and size:
        memory = Memory.from_address(address)
        found.append(memory[:size] if size <= _READ_WHOLE else _runs(memory, size))


def _field(field: Any, found: Found, budget: int, depth: int) -> None:
    _memory(field.address, field.nbytes, found)


def _tensor(tensor: torch.Tensor, found: Found, budget: int, depth: int) -> None:
    if type(tensor) is not torch.Tensor:
        tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)  # This asks no __torch_function__.
    if tensor.is_nested:
        _read_all(_spread(tensor.unbind(), _MOST_ITEMS), found, budget, depth)
    elif tensor.layout is torch.sparse_coo:
        _read_all([tensor._indices(), tensor._values()], found, budget, depth)
    elif tensor.layout is not torch.strided:
        _read_all([tensor.values()], found, budget, depth)
    elif tensor.is_cpu:
        if not tensor.is_contiguous():
            corners = tuple(slice(None, None, size // 8 + 1) for size in tensor.shape)
            tensor = tensor.detach()[corners].contiguous()
        _memory(tensor.data_ptr(), tensor.nbytes, found)


def _array(value: Any, found: Found, budget: int, depth: int) -> None:
    array = np.asarray(value)
    if array.dtype.hasobject:
        _read_all(array.flat[:: array.size // min(budget, _MOST_ITEMS) | 1].tolist(), found, budget, depth)
    elif array.nbytes > _READ_WHOLE and array.flags.c_contiguous:
        found.append(_runs(array, array.nbytes))
    elif array.nbytes > _READ_WHOLE:
        found.append(array.flat[:: array.size // _MOST_CHARACTERS | 1].tobytes())
    elif array.nbytes:
        found.append(array.tobytes())


def _pixels(core: Any, found: Found, budget: int, depth: int) -> None:
    """Reads Pillow's own C object, which holds what has been decoded."""
    width, height = core.size
    found += [core.getpixel((width * at // 8, height * at // 8)) for at in range(8)]


def _image(image: Any, found: Found, budget: int, depth: int) -> None:
    """One that has not been decoded yet is known by its file."""
    stored = attributes_of(image, _MOST_FIELDS)
    core = stored.get("_im", stored.get("im"))
    _read(core if core is not None else stored.get("filename") or stored.get("fp"), found, budget, depth)


def _nothing(value: Any, found: Found, budget: int, depth: int) -> None:
    pass


_attributes = _first(lambda value: attributes_of(value, _MOST_FIELDS).values())
_BY_BASE: dict[type, Reader] = {
    int: _leaf(int.__int__),
    float: _leaf(float.__float__),
    complex: _leaf(complex.__repr__),
    str: _text(str),
    bytes: _text(bytes),
    bytearray: _text(bytearray),
    memoryview: _array,
    list: _sequence(list),
    tuple: _sequence(tuple),
    range: _leaf(repr),
    dict: _first(dict.values),
    collections.deque: _first(collections.deque.__iter__),
    torch.Tensor: _tensor,
    np.ndarray: _array,
    np.generic: _array,
    io.BytesIO: lambda file, *rest: _read(io.BytesIO.getvalue(file), *rest),
    datetime.datetime: _leaf(lambda value: datetime.datetime.__reduce__(value)[1][0]),
    datetime.date: _leaf(datetime.date.toordinal),
    datetime.timedelta: _leaf(datetime.timedelta.total_seconds),
    decimal.Decimal: _leaf(decimal.Decimal.__str__),
    pathlib.PurePath: _leaf(pathlib.PurePath.__str__),
    # What these hold belongs to the process, and not to a sample.
    **dict.fromkeys([type, types.ModuleType, types.FunctionType, types.NoneType, io.IOBase], _nothing),
}
# This module cannot import these classes.
_BY_NAME: dict[tuple[str, str], Reader] = {
    ("slabloader.slabs._field", "Field"): _field,
    ("PIL.Image", "Image"): _image,
    ("builtins", "ImagingCore"): _pixels,
}


@functools.lru_cache(256)
def _reader_of(kind: Any) -> Reader:
    if issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return _attributes  # It wraps other tensors, and every operation on it is its own code.
    readers = (_BY_BASE.get(base) or _BY_NAME.get((base.__module__, base.__name__)) for base in kind.__mro__)
    return next(filter(None, readers), _attributes)
