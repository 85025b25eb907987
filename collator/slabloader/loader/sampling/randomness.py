"""Snapshots of random generators, as bytes that are the same on every version and fit a state_dict.

A worker takes one after every batch, and the official getters are too slow for small batches. So the
Mersenne Twisters of Python and NumPy are read and written in place, once a probe has confirmed the layout.
"""

import array
import ctypes
import functools
import json
import random
import struct
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from slabloader.torch_internals import numpy_bit_generator, numpy_global_generator, python_global_generator

Snapshot = dict[str, bytes]
_Access = tuple[Callable[[], bytes], Callable[[bytes], object]]  # They read and write one generator's state.
_Function = TypeVar("_Function", bound=Callable[..., Any])

GLOBAL = {
    "python": python_global_generator(),
    "numpy": numpy_global_generator(),
    "torch": torch.default_generator,
}
GLOBALS = tuple(GLOBAL)

_KEY_BYTES = 624 * 4
_JSON = json.JSONEncoder(default=np.ndarray.tolist, check_circular=False)
_DOUBLE, _POSITION = struct.Struct("d"), struct.Struct("i")
_NUMPY_TAIL = struct.Struct("=iid")  # It has the position, whether a Gaussian is cached, and its value.
_USED_UP, _NUMPY_USED_UP = _POSITION.pack(624), _NUMPY_TAIL.pack(624, 0, 0.0)


def _memory(address: int, size: int) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * size).from_address(address)


def _body(value: Any) -> "ctypes.Array[ctypes.c_char]":
    """Returns the memory of an object, without its count of references."""
    return _memory(id(value) + object.__basicsize__, type(value).__basicsize__ - object.__basicsize__)


def _python_by_getter(generator: random.Random) -> bytes:
    _, words, gauss = generator.getstate()
    return array.array("I", words).tobytes() + (b"" if gauss is None else _DOUBLE.pack(gauss))


def _python_by_setter(generator: random.Random, state: bytes) -> None:
    words, gauss = state[: _KEY_BYTES + 4], state[_KEY_BYTES + 4 :]
    generator.setstate((3, tuple(array.array("I", words)), _DOUBLE.unpack(gauss)[0] if gauss else None))


def _python_in_place(generator: Any) -> _Access:
    start = id(generator) + object.__basicsize__
    position, key = _memory(start, 4), _memory(start + 4, _KEY_BYTES)

    def read() -> bytes:
        gauss = generator.gauss_next
        return key.raw + position.raw + (b"" if gauss is None else _DOUBLE.pack(gauss))

    def write(state: bytes) -> None:
        if len(state) == _KEY_BYTES + 4 and 0 <= _POSITION.unpack_from(state, _KEY_BYTES)[0] <= 624:
            key.raw, position.raw, generator.gauss_next = state[:_KEY_BYTES], state[_KEY_BYTES:], None
        else:
            _python_by_setter(generator, state)

    return read, write


def _python_lies_as_expected() -> bool:
    probe = random.Random(1)
    probe.gauss(0, 1)
    return len(_body(probe)) >= 4 + _KEY_BYTES and _python_in_place(probe)[0]() == _python_by_getter(probe)


def _numpy_by_getter(generator: np.random.RandomState) -> bytes:
    state: Any = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return b"J" + _JSON.encode(state).encode()
    tail = _NUMPY_TAIL.pack(state["state"]["pos"], state["has_gauss"], state["gauss"])
    return b"M" + bytes(state["state"]["key"].tobytes()) + tail


def _numpy_by_setter(generator: np.random.RandomState, state: bytes) -> None:
    if state.startswith(b"J"):
        generator.set_state(json.loads(state[1:]))
    else:
        key = np.frombuffer(state, np.uint32, 624, 1)
        position, has_gauss, gauss = _NUMPY_TAIL.unpack(state[1 + _KEY_BYTES :])
        generator.set_state(("MT19937", key, position, has_gauss, gauss))


def _numpy_in_place(generator: np.random.RandomState, gauss_offset: int) -> _Access:
    bits, usual = numpy_bit_generator(generator), 1 + _KEY_BYTES + _NUMPY_TAIL.size
    twister = _memory(bits.ctypes.state_address, _KEY_BYTES + 4)
    cached, gauss = _memory(id(generator) + gauss_offset - 8, 4), _memory(id(generator) + gauss_offset, 8)

    def read() -> bytes:
        if numpy_bit_generator(generator) is not bits:
            return _numpy_by_getter(generator)
        return b"".join((b"M", twister.raw, cached.raw, gauss.raw))

    def write(state: bytes) -> None:
        is_plain = len(state) == usual and 0 <= _POSITION.unpack_from(state, 1 + _KEY_BYTES)[0] <= 624
        if is_plain and numpy_bit_generator(generator) is bits:
            with bits.lock:  # Another thread may be drawing, without the GIL.
                twister.raw, cached.raw, gauss.raw = state[1:-12], state[-12:-8], state[-8:]
        else:
            _numpy_by_setter(generator, state)

    return read, write


def _find_numpys_gaussian() -> int | None:
    probe = np.random.RandomState(1)
    probe.standard_normal()  # This caches a second value, by which its place is found.
    expected = _numpy_by_getter(probe)
    offset = _memory(id(probe), type(probe).__basicsize__).raw.find(expected[-8:])
    return offset if offset >= 8 and _numpy_in_place(probe, offset)[0]() == expected else None


_PYTHON_IN_PLACE, _GAUSS_OFFSET = _python_lies_as_expected(), _find_numpys_gaussian()


def _bit_generator(bits: Any) -> _Access:
    """A dataset may hold hundreds, of which a batch moves a few. The others' states are not built again."""
    kind: type = type(bits)
    memory, known, state = _body(bits) if _holds_its_state(kind) else None, b"", b""

    def read() -> bytes:
        nonlocal known, state
        if (now := memory.raw if memory else b"") != known or not now:
            state, known = _JSON.encode(bits.state).encode(), now
        return state

    return read, lambda saved: setattr(bits, "state", json.loads(saved))


@functools.cache
def _holds_its_state(kind: type) -> bool:
    """Whether each draw changes the memory of the bit generator itself, and not memory that it points to."""
    if kind not in (np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64):
        return False
    probe, seen = np.random.Generator(kind(1)), set()
    for _ in range(20):
        probe.random(dtype=np.float32)
        seen.add(_body(probe.bit_generator).raw)
    return len(seen) == 20


def _access(generator: Any) -> _Access:
    if isinstance(generator, torch.Generator):
        return (
            lambda: generator.get_state().numpy().tobytes(),
            lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        )
    if isinstance(generator, np.random.Generator):
        return _bit_generator(generator.bit_generator)
    if isinstance(generator, random.Random):
        if _PYTHON_IN_PLACE:
            return _python_in_place(generator)
        return lambda: _python_by_getter(generator), lambda state: _python_by_setter(generator, state)
    if _GAUSS_OFFSET is not None and _is_twister(generator):
        return _numpy_in_place(generator, _GAUSS_OFFSET)
    return lambda: _numpy_by_getter(generator), lambda state: _numpy_by_setter(generator, state)


def _is_twister(generator: np.random.RandomState) -> bool:
    return type(numpy_bit_generator(generator)) is np.random.MT19937


def twister_filler(generator: Any) -> Callable[[bytes], object] | None:
    """Returns a function that sets all the words of a Mersenne Twister, or None for another generator."""
    _, write = _access(generator)
    if isinstance(generator, random.Random):
        return lambda words: write(words + _USED_UP)
    if isinstance(generator, np.random.RandomState) and _is_twister(generator):
        return lambda words: write(b"M" + words + _NUMPY_USED_UP)
    return None


_GLOBAL_ACCESS = {name: _access(generator) for name, generator in GLOBAL.items()}
_read_python, _read_numpy, _read_torch = (read for read, _ in _GLOBAL_ACCESS.values())


class Generators:
    """The three global generators, and any others given by name."""

    def __init__(self, own: Mapping[str, Any] | None = None) -> None:
        self.hold(own or {})

    def hold(self, own: Mapping[str, Any]) -> None:
        self.own, self._access = own, {name: _access(generator) for name, generator in own.items()}

    def snapshot(self) -> Snapshot:
        snapshot = {"python": _read_python(), "numpy": _read_numpy(), "torch": _read_torch()}
        for name, (read, _) in self._access.items():
            snapshot[name] = read()
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        for name, state in snapshot.items():
            if name in _GLOBAL_ACCESS:
                _GLOBAL_ACCESS[name][1](state)
            elif (access := self._access.get(name)) is not None and access[0]() != state:
                access[1](state)

    def isolated(self, function: _Function) -> _Function:
        """Wraps a function that runs a sampler, so that it draws from these generators."""
        return function

    def private(self) -> Snapshot:
        """Returns the part of a snapshot that no other Generators can see."""
        return {}


def differing(snapshot: Snapshot, other: Snapshot) -> Snapshot:
    """Returns the part of `snapshot` that `other` does not share."""
    return {name: state for name, state in snapshot.items() if other.get(name) != state}
