"""Keeps a row that is not written into its batch at once from changing, if the dataset reuses its buffers.

Whether it does cannot be told until the row has been overwritten. So the compiled collator notes the bytes of
each, and what it cannot read is copied. Neither runs any code of a tensor's subclass. A tensor that cannot be
copied so, or only by a call to its device, is watched instead, and overwriting it is an error.
"""

import contextlib
import functools
from typing import Any

import numpy as np
import torch

from slabloader.collate.fallback import Labels, Path, field_name, sample_name
from slabloader.errors import CollateError
from slabloader.slabs.subclasses import as_subclass
from slabloader.torch_internals import tensor_version, without_subclasses

Watched = dict[int, tuple[int, int]]  # A row has its tensor's address, and how often that had changed.
_HOLD_BUFFERS = (list, np.ndarray, torch.Tensor)


@functools.lru_cache(maxsize=256)
def _is_storage_and_attributes(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not getattr(kind, "__slots__", ())


def snapshot(item: Any, row: int, watched: Watched, depth: int = 4) -> Any:
    if isinstance(item, torch.Tensor):
        with without_subclasses():
            return _snapshot_of_tensor(item, row, watched)
    if isinstance(item, np.ndarray):
        return item.copy(order="K") if type(item) is not np.ndarray else _snapshot_of_array(item)
    if type(item) is not list:
        return item
    if depth and item and isinstance(item[0], _HOLD_BUFFERS):
        return [snapshot(part, row, {}, depth - 1) for part in item]
    return item.copy()


def _snapshot_of_array(array: np.ndarray[Any, Any]) -> Any:
    """Negative strides are kept, since a copy without them would hide why torch refuses the array."""
    if any(stride % (array.itemsize or 1) for stride in array.strides):
        return array
    flipped = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    return np.flip(np.flip(array, flipped).copy(order="K"), flipped) if flipped else array.copy(order="K")


def _snapshot_of_tensor(tensor: torch.Tensor, row: int, watched: Watched) -> torch.Tensor:
    kind = type(tensor)
    if tensor.is_cpu and (kind is torch.Tensor or _is_storage_and_attributes(kind)):
        copy = tensor.clone()
        return as_subclass(copy, kind, vars(tensor)) if kind is not torch.Tensor or vars(tensor) else copy
    with contextlib.suppress(LookupError, RuntimeError):  # An inference tensor counts no changes.
        watched[row] = _place(tensor), tensor_version(tensor)
    return tensor


def _place(tensor: torch.Tensor) -> int:
    with contextlib.suppress(RuntimeError):  # It may have no storage.
        return tensor.data_ptr() or id(tensor)
    return id(tensor)


def restored(item: Any, noted: bytes, path: Path, labels: Labels, row: int) -> Any:
    """Copies an array or a tensor that has been overwritten, with the bytes that it had."""
    copy = snapshot(item, row, {})
    with without_subclasses():
        if copy is item or copy.nbytes != len(noted):
            raise CollateError(
                f"{field_name(path)}: {sample_name(labels, row)} was changed while later samples were "
                "loaded, and its values are lost. Return a copy of it."
            )
        if isinstance(copy, np.ndarray):
            np.asarray(copy)[...] = np.frombuffer(noted, copy.dtype).reshape(copy.shape)
            return copy
        old = torch.frombuffer(bytearray(noted), dtype=item.dtype).view(item.shape)
        old = old.conj() if item.is_conj() else old
        copy.data.copy_(-old if item.is_neg() else old)
    return copy


def refuse_overwritten(watched: Watched, path: Path, labels: Labels) -> None:
    first_at: dict[int, int] = {}
    for row, (place, version) in watched.items():
        if watched[first := first_at.setdefault(place, row)][1] != version:
            raise CollateError(
                f"{field_name(path)}: {sample_name(labels, row)} was written into the tensor of "
                f"{sample_name(labels, first)}, whose values are lost. Return a clone() of that tensor."
            )
