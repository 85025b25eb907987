"""A little of each field of a worker's batches, by which one field can be held against another worker's."""

import itertools
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

Row = tuple[Any, ...]  # a few values of one sample's field

_MOST_FIELDS, _MOST_ROWS, _MOST_VALUES, _DEEPEST = 16, 8, 8, 4
_SCALARS = (int, bool, float, str, bytes, pathlib.PosixPath, pathlib.WindowsPath)


def columns_of(batch: Any, samples: int | None) -> dict[str, list[Row]]:
    """By each field's path. `samples` is None for a sample that is not in a batch."""
    return dict(itertools.islice(_fields("", batch, samples, _DEEPEST), _MOST_FIELDS))


def are_distinct(rows: list[Row]) -> bool:
    return len(set(rows)) == len(rows)


def is_dense_tensor(value: Any) -> bool:
    """A subclass is passed over, since each look at it runs its __torch_function__."""
    is_tensor = type(value) is torch.Tensor
    return is_tensor and value.layout is torch.strided and not (value.is_nested or value.is_quantized)


def parts_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Those that a dict, a list or a tuple stores, whatever its subclass would give."""
    if issubclass(type(value), dict):
        return dict.items(value)
    base = next((each for each in (list, tuple) if issubclass(type(value), each)), None)
    return None if base is None else enumerate(base.__iter__(value))


def _is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in _SCALARS or (issubclass(kind, np.number | np.str_) and kind.__module__ == "numpy")


def _fields(path: str, value: Any, samples: int | None, depth: int) -> Iterator[tuple[str, list[Row]]]:
    if type(value) is np.ndarray or is_dense_tensor(value):
        if rows := _rows(value, samples):
            yield path, rows
    elif _is_scalar(value):
        yield path, [(value,)]
    elif type(value) in (list, tuple) and len(value) == samples and _is_scalar(value[0]):
        yield path, [(each,) for each in value[:_MOST_ROWS] if _is_scalar(each)]
    elif depth:
        for at, (key, part) in enumerate(itertools.islice(parts_of(value) or (), _MOST_FIELDS)):
            yield from _fields(f"{path}[{key if type(key) is str else at!r}]", part, samples, depth - 1)


def _rows(array: Any, samples: int | None) -> list[Row]:
    """Nothing is copied but the values that are taken."""
    if type(array) is np.ndarray:
        if array.dtype.kind not in "iuf" or not array.flags.c_contiguous:
            return []
    elif not (array.is_cpu and array.is_contiguous()):
        return []
    if 0 in array.shape:
        return []
    table = array.reshape(samples if array.shape[:1] == (samples,) else 1, -1)
    step = table.shape[1] // _MOST_VALUES | 1
    return list(map(tuple, table[:_MOST_ROWS, step // 2 :: step].tolist()))
