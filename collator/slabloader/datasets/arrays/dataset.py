"""ArrayDataset: the per-sample reading, which gather.py must equal."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from slabloader.datasets.arrays.pickling import pack_column, unpack_column
from slabloader.datasets.images.column import Images, key_owners, rendering_of


class ArrayDataset(Dataset[Any]):
    """Rows of arrays, memmaps, tensors, `Convert`s or `Images`, which the loader gathers in C.

    `ArrayDataset(a, b)` gives tuples, and `ArrayDataset(x=a, y=b)` gives dicts. `dataset[i]` gives views of
    the columns, or copies where torch could not wrap a view. Only the rows of a batch are read from a memmap.

    A `TensorDataset` is gathered too, and so is a `Subset` of either. The loader reads sample by sample
    instead, with the same result, if a subclass has its own `__getitem__`, if a column is not plain numbers
    in an array or a CPU tensor, or if torch would keep its channels-last layout.

    Under spawn and forkserver, a memmap is pickled as its path, unless its file is gone or it holds private
    changes. An array of 1 MiB or more is copied once into anonymous shared memory, which all workers map. A
    `TensorDataset` uses `/dev/shm` instead.
    """

    __module__ = "slabloader"

    def __init__(self, /, *columns: Any, **named_columns: Any) -> None:
        if columns and named_columns:
            raise TypeError("ArrayDataset takes its columns all by position or all by name, not a mix.")
        if not columns and not named_columns:
            raise TypeError("ArrayDataset needs at least one column, as in ArrayDataset(images, labels).")
        self.columns = columns or tuple(named_columns.values())
        self.names = tuple(named_columns) or None
        labels = self.names or range(len(columns))
        lengths = [_length(label, column) for label, column in zip(labels, self.columns, strict=True)]
        for label, length in zip(labels, lengths, strict=True):
            if length != lengths[0]:
                raise ValueError(
                    f"ArrayDataset: column {label!r} has {length} rows, but column {labels[0]!r} has "
                    f"{lengths[0]}. Every column needs one row per sample, on its first axis."
                )
        _check_draws(labels, self.columns)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: Any) -> Any:
        columns = self.columns
        if any(isinstance(column, Images) for column in columns):
            rows = _read_leaders_first(columns, index)
        else:
            rows = [_read(column, index) for column in columns]
        return tuple(rows) if self.names is None else dict(zip(self.names, rows, strict=True))

    def describe(self, index: int) -> str | None:
        """The sample's image files, if it has any. The loader names bad samples by this."""
        paths = [column.describe(index) for column in self.columns if isinstance(column, Images)]
        return ", ".join(dict.fromkeys(filter(None, paths))) or None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "columns": [pack_column(column) for column in self.columns]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, columns=tuple(unpack_column(column) for column in state["columns"]))


def _check_draws(labels: Sequence[Any], columns: Sequence[Any]) -> None:
    undeclared = {}
    for at, (label, column, owner) in enumerate(zip(labels, columns, key_owners(columns), strict=True)):
        if not isinstance(column, Images) or not (rendering := rendering_of(column)).draws or owner != at:
            continue
        if rendering.leader is not None:
            raise ValueError(
                f"ArrayDataset: column {label!r} follows a column that is not in this dataset. Add that one."
            )
        if not rendering.is_independent:
            undeclared[id(rendering)] = label
    if len(undeclared) > 1:
        raise ValueError(
            f"ArrayDataset: the columns {list(undeclared.values())} would each get their own random crops "
            "and flips. To keep one aligned with another, as a mask with its image, make it with "
            "Images(..., follows=images). For crops of its own, give follows=False."
        )


def _read_leaders_first(columns: Sequence[Any], index: Any) -> list[Any]:
    """A follower takes the key of its leader's last read."""
    owners, rows = key_owners(columns), [None] * len(columns)
    for at in sorted(range(len(columns)), key=lambda at: (owners[at], owners[at] != at)):
        rows[at] = _read(columns[at], index)
    return rows


def _length(label: object, column: Any) -> int:
    if isinstance(column, dict):
        raise TypeError(
            f"ArrayDataset: column {label!r} is a dict. For named columns, use ArrayDataset(**it)."
        )
    is_scalar = getattr(column, "ndim", None) == 0
    if (
        is_scalar
        or isinstance(column, str)
        or not all(hasattr(column, f"__{m}__") for m in ("len", "getitem"))
    ):
        found = "has no dimensions" if is_scalar else f"is a {type(column).__name__}"
        raise TypeError(
            f"ArrayDataset: column {label!r} {found}. Expected an array or tensor with one row per sample."
        )
    return len(column)


def _read(column: Any, index: Any) -> Any:
    """A view where torch can wrap one. It warns about read-only rows, and refuses the others copied here."""
    row = column[index]
    if type(row) not in (np.ndarray, np.memmap):
        return row
    if row.flags.writeable and row.dtype.isnative and _has_torch_strides(row):
        return row
    return np.array(row, dtype=row.dtype.newbyteorder("="), order="C")


def _has_torch_strides(row: np.ndarray[Any, Any]) -> bool:
    size = row.itemsize or 1
    return all(stride >= 0 and stride % size == 0 for stride in row.strides)
