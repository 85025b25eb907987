"""Compares batches by type, shape and a checksum of every byte, so that none has to be kept."""

import itertools
import numbers
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Fingerprint = list[tuple[str, str]]  # (a field's path, what is there)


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
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        yield path, f"{kind} {value.dtype} {tuple(value.shape)} with checksum {_checksum(_bytes_of(value))}"
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield path, f"{kind} {value.dtype} {value.shape} with checksum {_checksum(value.tobytes())}"
    elif isinstance(value, str | bytes | numbers.Number | np.generic | None):
        text = repr(value)
        yield path, text if len(text) <= 60 else f"{kind} with checksum {_checksum(text.encode())}"
    elif (parts := _parts(value)) is not None:
        yield path, f"{kind} of {len(parts)}"
        for step, part in parts:
            yield from _fields(part, path + step, (*parents, id(value)))
    else:
        try:
            yield path, f"{kind} with checksum {_checksum(pickle.dumps(value))}"
        except Exception:  # such as an open file, which has no value to compare
            yield path, kind


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, torch.Tensor):
        value = value.unbind() if value.is_nested else [value.to_dense()]
    elif isinstance(value, np.ndarray):
        value = list(value.flat)
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, Sequence):
        return [(f"[{position}]", part) for position, part in enumerate(value)]
    try:
        state = value.__reduce_ex__(2)[2]  # what would cross to another process: attributes, slots or pixels
    except Exception:
        return None
    if isinstance(state, dict):
        return [(f".{name}", part) for name, part in state.items()]
    return None if state is None else [(".state", state)]


def _bytes_of(tensor: torch.Tensor) -> Any:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    flat = dense.cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def _checksum(data: Any) -> str:
    return f"{zlib.crc32(data):08x}"
