"""Telling whether two processes that give one key mean one dataset.

Class and length must agree. Attributes need not, as ranks differ in their rank, log file or handles. So
different attributes are only grounds to load one sample and compare it with the cached one.
"""

import hashlib
import random
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from slabloader.datasets.dtypes import as_array, is_plain_tensor

_DEPTH = 5
_PICKS = 4  # items looked at in each collection
_MAX_FIELDS = 32


def digest(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=size).digest()


def kind_of(dataset: object) -> int:
    """Without the module, which is `__main__` in one process and has a name in the next."""
    return int.from_bytes(digest(type(dataset).__qualname__, 8), "little")


def settings_of(dataset: object) -> int:
    """A rough digest of the attributes: 24 bits, never 0. It loads no sample."""
    try:
        text = repr(_sketch(dataset, _DEPTH, set()))
    except Exception:  # the attributes can be anything; they only decide whether to check
        text = ""
    return int.from_bytes(digest(text, 3), "little") or 1


def _sketch(value: Any, depth: int, seen: set[int]) -> object:
    if isinstance(value, str | bytes):
        return len(value), value[:256], value[-256:]
    if value is None or isinstance(value, int | float | range | PurePath | np.generic):
        return value
    if is_plain_tensor(value):
        value = as_array(value)
    if isinstance(value, np.ndarray):
        items = [] if value.dtype.hasobject else [value.flat[at] for at in _spread(value.size, 64)]
        return value.shape, str(value.dtype), items
    if depth == 0:
        return None
    if type(value) in (list, tuple) or type(value).__name__ == "SharedList":
        return len(value), [_sketch(value[at], depth - 1, seen) for at in _spread(len(value), _PICKS)]
    if type(value) is not dict:
        if id(value) in seen:
            return None
        seen.add(id(value))
    fields = value if type(value) is dict else getattr(value, "__dict__", {})
    chosen = zip(range(_MAX_FIELDS), fields.values(), strict=False)
    return getattr(type(value), "__qualname__", ""), [_sketch(field, depth - 1, seen) for _, field in chosen]


def _spread(length: int, count: int) -> list[int]:
    return sorted({(length - 1) * pick // (count - 1) for pick in range(count)}) if length else []


def contradicts(dataset: Any, index: int, cached: object) -> bool:
    """True only if `dataset[index]` is repeatable and is not `cached`. It uses up no random numbers."""
    python_state, numpy_state, torch_state = before = _generators()
    try:
        ours = dataset[index]
        if not _differ(ours, cached) or _differ(before, _generators()):
            return False
        return ours is not None and not _differ(ours, dataset[index])
    except Exception:  # a sample that will not load proves nothing
        return False
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _generators() -> tuple[Any, Any, Any]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _differ(one: Any, other: Any) -> bool:
    """False where it cannot be told."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        one, other = (as_array(tensor.as_subclass(torch.Tensor).detach().cpu()) for tensor in (one, other))
    if hasattr(one, "__array_interface__") and hasattr(other, "__array_interface__"):  # PIL's images too
        one, other = np.asarray(one), np.asarray(other)
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return True
        return not one.dtype.hasobject and one.tobytes() != other.tobytes()
    if type(one).__qualname__ != type(other).__qualname__:
        return True
    if isinstance(one, str | bytes | int | float | PurePath):
        return bool(one != other and one == one)  # NaN differs from nothing
    if isinstance(one, Mapping):
        return one.keys() != other.keys() or any(_differ(one[key], other[key]) for key in one)
    if isinstance(one, Sequence):
        return len(one) != len(other) or any(map(_differ, one, other))
    fields = getattr(one, "__dataclass_fields__", ())
    return any(_differ(getattr(one, name), getattr(other, name)) for name in fields)
