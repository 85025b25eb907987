"""How a map-style dataset wants to be read, seen through torch's own wrappers."""

import inspect
from typing import Any

from torch.utils.data import ConcatDataset, Subset

_SUBSET_READERS = (Subset.__getitem__, Subset.__getitems__)


def reads_batches(dataset: Any) -> bool:
    """Subset has __getitems__, but only loops unless its own dataset has it too."""
    kind = type(dataset)
    if isinstance(dataset, Subset) and (kind.__getitem__, kind.__getitems__) == _SUBSET_READERS:
        return reads_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


def is_async(dataset: Any) -> bool:
    """Whether __getitem__ only makes a coroutine."""
    getitem = getattr(type(dataset), "__getitem__", None)
    if getitem is Subset.__getitem__:
        return is_async(dataset.dataset)
    if getitem is ConcatDataset.__getitem__:
        return all(map(is_async, dataset.datasets))
    return inspect.iscoroutinefunction(getitem)
