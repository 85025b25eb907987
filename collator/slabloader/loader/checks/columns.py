"""A little of each field of a worker's batches, by which one field can be held against another worker's."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

Row = tuple[Any, ...]  # a few values of one sample's field

_MOST_FIELDS, _MOST_ROWS, _MOST_VALUES, _DEEPEST = 16, 8, 8, 4
_SCALARS = (int, float, str, bytes, np.number, os.PathLike)


def columns_of(batch: Any, samples: int | None) -> dict[str, list[Row]]:
    """By each field's path. `samples` is None for a sample that is not in a batch."""
    return dict(itertools.islice(_fields("", batch, samples, _DEEPEST), _MOST_FIELDS))


def are_distinct(rows: list[Row]) -> bool:
    return len(set(rows)) == len(rows)


def _fields(path: str, value: Any, samples: int | None, depth: int) -> Iterator[tuple[str, list[Row]]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        if rows := _rows(value, samples):
            yield path, rows
    elif isinstance(value, _SCALARS):
        yield path, [(value,)]
    elif isinstance(value, list | tuple) and len(value) == samples and isinstance(value[0], _SCALARS):
        yield path, [(each,) for each in value[:_MOST_ROWS] if isinstance(each, _SCALARS)]
    elif depth and isinstance(value, dict | list | tuple):
        parts = dict.items(value) if isinstance(value, dict) else enumerate(value)
        for key, part in itertools.islice(parts, _MOST_FIELDS):
            yield from _fields(f"{path}[{key!r}]", part, samples, depth - 1)


def _rows(array: Any, samples: int | None) -> list[Row]:
    """Nothing is copied but the values that are taken."""
    if isinstance(array, np.ndarray):
        if array.dtype.kind not in "iuf" or not array.flags.c_contiguous:
            return []
        array = np.asarray(array)
    else:
        is_dense = array.layout is torch.strided and not (array.is_nested or array.is_quantized)
        if not (is_dense and array.is_cpu and array.is_contiguous()):
            return []
        array = array.as_subclass(torch.Tensor)
    if 0 in array.shape:
        return []
    table = array.reshape(samples if array.shape[:1] == (samples,) else 1, -1)
    step = table.shape[1] // _MOST_VALUES | 1
    return list(map(tuple, table[:_MOST_ROWS, step // 2 :: step].tolist()))
