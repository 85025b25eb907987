"""Reads what an object stores, through the interpreter's own types, so that none of its class's code runs.

A property, a `__getattr__` or the `__iter__` of a subclass may open a file, decode an image or draw a number.
For the same reason, callers go by `type(value)`: isinstance() can ask the value for its `__class__`.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

CONTAINERS = (dict, collections.OrderedDict, list, tuple, collections.deque)
# `Memory.from_address` reads a tensor, since Tensor.numpy() would forbid its owner to resize it. One type
# serves all sizes, because ctypes keeps each type that it makes.
Memory = ctypes.c_char * (1 << 44)
_generic_get_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def member(kind: type, name: str) -> Any:
    """What the class or one of its bases defines under that name, or else None."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def attributes_of(value: Any, most: int | None = None) -> dict[str, Any]:
    """The first `most` entries of its `__dict__`, and then its slots. Stored checksums rely on that order."""
    kind: type = type(value)
    found = dict(itertools.islice(dict.items(dict_of(value)), most)) if kind.__dictoffset__ else {}
    for slot in _slots_of(kind):
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[slot.__name__] = slot.__get__(value)
    return found


def dict_of(value: Any) -> dict[str, Any]:
    """Unlike vars(), this cannot be answered by a property. The class must have a `__dictoffset__`."""
    return _generic_get_dict(ctypes.py_object(value), None)  # type: ignore[no-any-return]


@functools.lru_cache(256)
def _slots_of(kind: type) -> list[Any]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values())
    return [each for each in members if type(each) is types.MemberDescriptorType]


def container_of(value: Any) -> Any:
    """The built-in container from which its class derives, or else None."""
    for base in CONTAINERS:
        if issubclass(type(value), base):
            return base
    return None


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """Each key or position with its item. Anything but a container has none."""
    if (base := container_of(value)) is None:
        return ()
    return dict.items(value) if base is dict else enumerate(base.__iter__(value))


def closure_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield name, cell.cell_contents
