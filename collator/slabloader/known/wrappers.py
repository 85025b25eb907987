"""Torch's Subset and ConcatDataset, which only pass an index on."""

import bisect
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from slabloader.datasets.backend import kernels
from slabloader.known.guard import Guard
from slabloader.known.plan import Declined, Indices

_MOST_PARTS = 4096  # Planning must not take time that grows without bound.


def innermost(dataset: Any) -> Any:
    """What lies inside any Subsets, whether or not those can be trusted."""
    while issubclass(type(dataset), Subset) and "dataset" in vars(dataset):
        dataset = vars(dataset)["dataset"]
    return dataset


def inside_subsets(dataset: Any, guard: Guard) -> tuple[Any, list[Any]]:
    """The dataset, and the indices of the Subsets around it, outermost first."""
    subsets = []
    while issubclass(type(dataset), Subset):
        guard.reader(dataset, Subset)
        subsets.append(guard.attribute(dataset, "indices"))
        if not _holds_integers(subsets[-1]):
            raise Declined("the indices of its Subset are not a list, a range or an array of integers")
        dataset = guard.attribute(dataset, "dataset")
    return dataset, subsets


def through(subsets: list[Any], indices: Indices) -> Indices:
    """Raises IndexError or TypeError for an index that is not good."""
    for chosen in subsets:
        if type(chosen) in (list, tuple):
            indices = kernels.look_up(chosen, indices)
            continue
        kernels.check_indices(indices, len(chosen))
        if type(chosen) is range:
            indices = np.asarray(chosen.start + chosen.step * (indices % max(len(chosen), 1)))
        else:
            table = chosen.numpy() if type(chosen) is torch.Tensor else chosen
            indices = np.asarray(table[indices], dtype=np.int64)
    return indices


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


class Tree:
    """A dataset, seen as the `parts` that its wrappers lead to."""

    def __init__(self, dataset: Any, guard: Guard) -> None:
        self.parts: dict[int, Any] = {}  # by id
        self._root = self._node(dataset, guard)

    def _node(self, dataset: Any, guard: Guard) -> tuple[list[Any], Any, list[int] | None]:
        """The Subsets on the way, and then a part, or the nodes of a ConcatDataset and where each ends."""
        dataset, subsets = inside_subsets(dataset, guard)
        if not issubclass(type(dataset), ConcatDataset):
            self.parts[id(dataset)] = dataset
            return subsets, dataset, None
        guard.reader(dataset, ConcatDataset)
        parts, ends = guard.attribute(dataset, "datasets"), guard.attribute(dataset, "cumulative_sizes")
        if type(parts) is not list or type(ends) is not list or len(self.parts) + len(parts) > _MOST_PARTS:
            raise Declined(f"its ConcatDataset is not a list of at most {_MOST_PARTS} parts")
        guard.contents(parts)
        return subsets, [self._node(part, guard) for part in parts], ends

    @property
    def subsets(self) -> list[Any] | None:
        """None unless nothing but Subsets lie around one part."""
        subsets, _, ends = self._root
        return subsets if ends is None else None

    def locate(self, index: Any) -> tuple[Any, int] | None:
        """The part and its own index. None for an index that only the wrappers themselves can judge."""
        subsets, inner, ends = self._root
        try:
            while True:
                for chosen in subsets:
                    index = chosen[_plain(index)]
                index = _plain(index)
                if ends is None:
                    return inner, index
                if index < 0:
                    return None
                number = bisect.bisect_right(ends, index)
                index -= ends[number - 1] if number else 0
                subsets, inner, ends = inner[number]
        except (IndexError, TypeError):
            return None


def _plain(index: Any) -> int:
    if type(index) is int:
        return index
    is_tensor = type(index) is torch.Tensor and not index.ndim and index.dtype in (torch.int32, torch.int64)
    if is_tensor or isinstance(index, np.integer):
        return int(index)
    raise TypeError
