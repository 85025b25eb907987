"""Decides whether a dataset can be read a batch at a time, and then does so.

The invariant: a Gather gives exactly what `default_collate` makes of the dataset's own samples. Whatever
might not is refused, and the loader reads it sample by sample.
"""

from collections.abc import Callable
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from slabloader.datasets.arrays.columns import plan_columns
from slabloader.datasets.arrays.dataset import ArrayDataset
from slabloader.datasets.backend import kernels
from slabloader.datasets.draws import keys_for_batch
from slabloader.torch_internals import active_mode

Indices = np.ndarray[Any, np.dtype[np.int64]]
Allocate = Callable[[tuple[int, ...], torch.dtype], Any]

# Taken at import, so that patching one of the classes later counts as changing it too.
_STOCK_READERS: dict[type, dict[str, object]] = {
    base: {name: getattr(base, name, None) for name in ("__getitem__", "__getitems__", "__getattribute__")}
    for base in (Subset, TensorDataset, ArrayDataset)
}
_ATTRIBUTES = ("dataset", "indices", "tensors", "columns", "names", "__getitems__")


class Gather:
    """Writes the samples at `indices` into memory from `allocate`, and returns what `allocate` returned."""

    def __init__(
        self, chain: list[Any], columns: list[Any], names: tuple[str, ...] | None, length: int
    ) -> None:
        self._chain = chain  # the dataset, and those inside it if it is a Subset
        self._parts, self._layouts = _relied_on(chain)
        self._subsets = [vars(each)["indices"] for each in chain[:-1]]
        self._columns = columns
        self._names = names
        self._length = length
        self._draws = len({column.key for column in columns} - {None})
        self.reads_files = any(column.reads_files for column in columns)

    def __call__(
        self, indices: Indices, allocate: Allocate, threads: int, seed_of: Callable[[int], int] | None = None
    ) -> list[Any] | dict[str, Any]:
        """Under sample seeding, `seed_of(row)` is the seed that torch's generator would have for that row."""
        if mode := active_mode():
            raise TypeError(f"torch must collate these samples, because of {mode}")
        parts, layouts = _relied_on(self._chain)
        if len(parts) != len(self._parts) or any(map(is_not, parts, self._parts)) or layouts != self._layouts:
            self._plan_again()
        for chosen in self._subsets:
            indices = _look_up(chosen, indices)
        kernels.check_indices(indices, self._length)
        if not self._draws:
            return self._write(indices, allocate, threads, None)
        with keys_for_batch(len(indices), self._draws, seed_of) as keys:
            return self._write(indices, allocate, threads, keys)

    def _plan_again(self) -> None:
        """The program may relabel its data between two batches, and torch would read the new data at once."""
        if (plan := plan_gather(self._chain[0])) is None:
            raise TypeError("the dataset has changed, and must now be read sample by sample")
        vars(self).update(vars(plan))

    def _write(
        self, indices: Indices, allocate: Allocate, threads: int, keys: Any
    ) -> list[Any] | dict[str, Any]:
        count = len(indices)
        fields = []
        for row_shape, dtype, write, key, _ in self._columns:
            field = allocate((count, *row_shape), dtype)
            if key is not None:
                write(indices, field.address, threads, keys[:, key])
            else:
                write(indices, field.address, threads)
            fields.append(field)
        return fields if self._names is None else dict(zip(self._names, fields, strict=True))


def _relied_on(chain: list[Any]) -> tuple[list[Any], list[Any]]:
    """The objects that a plan was made from, and the layouts of the tensors, which can change in place."""
    parts: list[Any] = []
    for dataset in chain:
        kind, state = type(dataset), vars(dataset)
        parts += (kind.__getitem__, getattr(kind, "__getitems__", None), *map(state.get, _ATTRIBUTES))
    sources = state.get("columns" if isinstance(dataset, ArrayDataset) else "tensors")
    sources = sources if type(sources) in (tuple, list) else ()
    layouts = [
        (each.data_ptr(), each.shape, each.stride(), each.dtype, each.requires_grad)
        for each in sources
        if type(each) is torch.Tensor and each.layout is torch.strided and not each.is_nested
    ]
    return [*parts, *sources], layouts


def plan_gather(dataset: object) -> Gather | None:
    """Takes microseconds, whatever the dataset's size."""
    if kernels is None:
        return None
    chain = [dataset]
    while _reads_like(dataset, Subset, "dataset", "indices"):
        state = vars(dataset)
        if not _holds_integers(state["indices"]):
            return None
        chain.append(dataset := state["dataset"])
    if _reads_like(dataset, ArrayDataset, "columns", "names"):
        sources, names = vars(dataset)["columns"], vars(dataset)["names"]
    elif _reads_like(dataset, TensorDataset, "tensors"):
        sources, names = vars(dataset)["tensors"], None
        if type(sources) not in (tuple, list) or not all(map(torch.is_tensor, sources)):
            return None
    else:
        return None
    columns = plan_columns(sources)
    if columns is None or len({len(source) for source in sources}) != 1:
        return None
    return Gather(chain, columns, names, len(sources[0]))


def _reads_like(dataset: object, base: type, *attributes: str) -> bool:
    kind = type(dataset)
    if not issubclass(kind, base):
        return False
    state, readers = vars(dataset), _STOCK_READERS[base]
    return (
        all(getattr(kind, name, None) is stock and name not in state for name, stock in readers.items())
        and (readers["__getitems__"] is not None or getattr(dataset, "__getitems__", None) is None)
        and all(name in state and not hasattr(kind, name) for name in attributes)  # not a property
    )


def _holds_integers(indices: Any) -> bool:
    """Booleans and uint8 tensors are refused, as torch would read them as masks."""
    if type(indices) in (np.ndarray, np.memmap):
        return bool(indices.ndim == 1 and indices.dtype.kind in "iu" and np.can_cast(indices.dtype, np.int64))
    if type(indices) is torch.Tensor:
        return indices.ndim == 1 and indices.is_cpu and indices.dtype in (torch.int32, torch.int64)
    if type(indices) not in (list, tuple, range):
        return False
    # The first stands for all. A later item that is no integer raises TypeError when it is read.
    return not indices or type(indices[0]) is int or isinstance(indices[0], np.integer)


def _look_up(chosen: Any, indices: Indices) -> Indices:
    if type(chosen) in (list, tuple):
        return kernels.look_up(chosen, indices)
    kernels.check_indices(indices, len(chosen))
    if type(chosen) is range:
        return np.asarray(chosen.start + chosen.step * (indices % max(len(chosen), 1)))
    table = chosen.numpy() if type(chosen) is torch.Tensor else chosen
    return np.asarray(table[indices], dtype=np.int64)
