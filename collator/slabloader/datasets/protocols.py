"""How a map-style dataset wants to be read, seen through torch's own wrappers."""

import inspect
import sys
from typing import Any

from torch.utils.data import ConcatDataset, Sampler, Subset

_SUBSET_READERS = (Subset.__getitem__, Subset.__getitems__)


def reads_batches(dataset: Any) -> bool:
    """Subset has __getitems__, but only loops unless its own dataset has it too."""
    kind = type(dataset)
    if isinstance(dataset, Subset) and (kind.__getitem__, kind.__getitems__) == _SUBSET_READERS:
        return reads_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


def is_plain_data(dataset: Any) -> bool:
    """A TensorDict or a tensorclass. Its state_dict is all its rows, which reading does not change."""
    return "tensordict" in sys.modules and bool(sys.modules["tensordict"].is_tensor_collection(type(dataset)))


def class_keeps_state(dataset: Any) -> bool:
    """Runs no code of the dataset's, such as a __getattr__."""
    methods = (getattr(type(dataset), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not is_plain_data(dataset)


def is_told_the_epoch(value: object) -> bool:
    """A sampler does not count, since it runs in the trainer."""
    return hasattr(type(value), "set_epoch") and Sampler not in type(value).__mro__


def is_async(dataset: Any) -> bool:
    """Whether __getitem__ only makes a coroutine."""
    getitem = getattr(type(dataset), "__getitem__", None)
    if getitem is Subset.__getitem__:
        return is_async(dataset.dataset)
    if getitem is ConcatDataset.__getitem__:
        return all(map(is_async, dataset.datasets))
    return inspect.iscoroutinefunction(getitem)
