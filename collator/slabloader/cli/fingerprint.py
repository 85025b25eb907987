"""Compares batches by type, shape and a digest of every byte, so that none has to be kept."""

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from slabloader.introspect.digest import digest

Fingerprint = list[tuple[str, str]]  # Each field has its path, and a description of what is there.


def fingerprint(batch: Any) -> Fingerprint:
    return list(_fields(batch, "batch", ()))


def first_difference(
    expected: Sequence[Fingerprint], found: Sequence[Fingerprint], source: str = "torch"
) -> str | None:
    for number, (theirs, ours) in enumerate(zip(expected, found, strict=False)):
        for (path, wanted), (other_path, got) in itertools.zip_longest(theirs, ours, fillvalue=("", "")):
            if path != other_path:
                return (
                    f"batch {number} has {other_path or 'nothing'} where {source}'s has {path or 'nothing'}"
                )
            if wanted != got:
                return f"in batch {number}, {path} is {got}, but {source}'s is {wanted}"
    if len(expected) != len(found):
        return f"there are {len(found)} batches, but {source} gives {len(expected)}"
    return None


def _fields(value: Any, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    kind = type(value).__name__
    if id(value) in parents:
        yield path, f"the enclosing {kind}"
    elif isinstance(value, torch.Tensor | np.ndarray):
        shape = "nested" if getattr(value, "is_nested", False) else tuple(value.shape)
        yield path, f"{kind} {value.dtype} {shape} with digest {_short(value)}"
    elif isinstance(value, str | bytes | numbers.Number | np.generic | None):
        text = repr(value)
        yield path, text if len(text) <= 60 else f"{kind} with digest {_short(text)}"
    elif (parts := _parts(value)) is not None:
        yield path, f"{kind} of {len(parts)}"
        for step, part in parts:
            yield from _fields(part, path + step, (*parents, id(value)))
    else:
        yield path, f"{kind} with digest {_short(value)}"


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, Mapping | Sequence):
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [(f"[{key!r}]", part) for key, part in pairs]
    try:
        state = value.__reduce_ex__(2)[2]  # This is what would cross to another process.
    except Exception:
        return None
    return [(f".{name}", part) for name, part in state.items()] if isinstance(state, dict) else None


def _short(value: object) -> str:
    return digest(value).hex()[:12]
