"""Datasets that only index arrays: torch's TensorDataset and our ArrayDataset.

The invariant: a Gather gives exactly what `default_collate` makes of the dataset's own samples.
"""

import functools
from typing import Any

import torch
from torch.utils.data import TensorDataset

from slabloader.datasets.arrays.columns import plan_columns
from slabloader.datasets.arrays.dataset import ArrayDataset
from slabloader.datasets.backend import kernels
from slabloader.datasets.draws import keys_for_batch
from slabloader.known.guard import Guard
from slabloader.known.plan import Allocate, Declined, Indices, Needs, Plan, SeedOf
from slabloader.known.wrappers import innermost, inside_subsets, through
from slabloader.torch_internals import active_mode


class Gather(Plan):
    has_batches = is_known = is_quick = True

    def __init__(self, dataset: Any, needs: Needs) -> None:
        self._guard = guard = Guard()
        dataset, self._subsets = inside_subsets(dataset, guard)
        super().__init__([(type(dataset).__name__, None)])
        is_ours = isinstance(dataset, ArrayDataset)
        guard.reader(dataset, ArrayDataset if is_ours else TensorDataset)
        sources = guard.attribute(dataset, "columns" if is_ours else "tensors")
        self._names = guard.attribute(dataset, "names") if is_ours else None
        if type(sources) not in (tuple, list) or not (is_ours or all(map(torch.is_tensor, sources))):
            raise Declined("its `tensors` are not a tuple of tensors")
        guard.contents(sources)
        columns = plan_columns(sources)
        if columns is None:
            raise Declined("torch's batch of one of its columns is more than a copy of plain rows")
        if len({len(source) for source in sources}) != 1:
            raise Declined("its columns differ in length")
        if needs.is_concurrent and any(column.reads_files for column in columns):
            raise Declined("a whole batch would wait for one file at a time, which `concurrency` avoids")
        guard.result(functools.partial(_layouts, [each for each in sources if type(each) is torch.Tensor]))
        self._columns, self._length = columns, len(sources[0])
        self._draws = len({column.key for column in columns} - {None})

    def holds(self) -> bool:
        return self._guard.holds()

    def __call__(self, indices: Indices, allocate: Allocate, threads: int, seed_of: SeedOf = None) -> Any:
        if active_mode():
            return None
        indices = through(self._subsets, indices)
        kernels.check_indices(indices, self._length)
        if not self._draws:
            return self._write(indices, allocate, threads, None)
        with keys_for_batch(len(indices), self._draws, seed_of) as keys:
            return self._write(indices, allocate, threads, keys)

    def _write(self, indices: Indices, allocate: Allocate, threads: int, keys: Any) -> Any:
        fields = []
        for row_shape, dtype, write, key, _ in self._columns:
            field = allocate((len(indices), *row_shape), dtype)
            if key is not None:
                write(indices, field.address, threads, keys[:, key])
            else:
                write(indices, field.address, threads)
            fields.append(field)
        return fields if self._names is None else dict(zip(self._names, fields, strict=True))


def _layouts(tensors: list[torch.Tensor]) -> list[Any]:
    """These can change in place."""
    return [(each.data_ptr(), each.shape, each.stride(), each.dtype, each.requires_grad) for each in tensors]


def plan_gather(dataset: Any, needs: Needs | None = None) -> Gather | None:
    """None for any other kind of dataset. It takes microseconds, whatever the dataset's size."""
    needs = needs or Needs()
    if kernels is None or not issubclass(type(innermost(dataset)), ArrayDataset | TensorDataset):
        return None
    if needs.why_no_batches:
        raise Declined(needs.why_no_batches)
    return Gather(dataset, needs)
