"""Has other people's collate code make its large tensors in slabs, so that they need no second copy.

That code runs unchanged, and torch still computes the values. Only the memory comes from us: for the results
of `cat` (and so of `stack`), `clone` and `zeros`, and for the shared storage that a worker asks torch for.
Each such slab is LENT until the code has let go of it. A tensor that grows moves out of its slab.
"""

import contextlib
import functools
import math
import operator
import os
import sys
import threading
from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from slabloader.collate.fallback import MAX_DEPTH
from slabloader.slabs.backend import CAN_GROW, DTYPES, LENT, SMALL_BYTES, Pool, allocate
from slabloader.slabs.subclasses import is_ordinary_subclass
from slabloader.torch_internals import Interception, active_mode, replace_shared_allocator, without_subclasses

_BYTES_PER_CALL = 64 << 10  # An intercepted call costs about as much as copying this.
_PAUSE = 64  # So many batches go without interception, after one in which it did not pay.
_MOST_DROPPED = 2  # A call may drop so many results, beyond one for each that it still has.
_in_worker = False


class _Thread(threading.local):
    pool: "Pool | None" = None
    calls = nbytes = placed = pause = 0
    stacked: tuple[Sequence[Any], torch.Tensor] | None = None  # These rows view that tensor.
    forked: Sequence[tuple[Any, bytes]] = ()  # During a fork, this has each lent field and its contents.


_this = _Thread()


def _before_fork() -> None:
    fields = [getattr(storage, "slab_field", None) for storage in list(LENT.values())]
    _this.forked = [(field, field.contents()) for field in fields if field is not None]


def _after_fork_in_parent() -> None:
    _this.forked = ()


def _after_fork_in_child() -> None:
    """It gets its own copy of what is LENT, and takes no slabs, since it would never return them."""
    forked = _this.forked
    vars(_this).clear()
    for field, contents in forked:
        field.leave_slab(contents)
    LENT.clear()


def lend(tensor: torch.Tensor) -> torch.Tensor:
    if _in_worker and tensor.nbytes > SMALL_BYTES:
        storage = tensor.untyped_storage()
        LENT[storage.data_ptr()] = storage
    return tensor


def lend_all(batch: Any, depth: int = 0) -> None:
    """Lends a batch that the program's code gets next. It looks into the containers that collation makes."""
    if not _in_worker or depth > MAX_DEPTH:
        return
    if isinstance(batch, torch.Tensor) and is_ordinary_subclass(type(batch)):
        batch = torch.Tensor.as_subclass(batch, torch.Tensor)
    if type(batch) is torch.Tensor:
        if batch.layout is torch.strided and hasattr(batch.untyped_storage(), "slab_field"):
            lend(batch)
    elif isinstance(batch, Mapping | list | tuple | UserList | deque):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            if type(part) is not str:
                lend_all(part, depth + 1)


def _empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes <= SMALL_BYTES or _this.pool is None or dtype not in DTYPES or not CAN_GROW or active_mode():
        return None
    # Code that drops result after result, as `cat` in a loop does, would leave a spare slab of each size.
    # It is not intercepted again, since our small allocations between its large ones fragment the heap.
    if _this.placed - len(LENT) > len(LENT) + _MOST_DROPPED:
        _this.pause = sys.maxsize
        return None
    _this.nbytes += nbytes
    _this.placed += 1
    return lend(allocate(_this.pool, shape, dtype).tensor())


def _is_in_c_order(tensor: torch.Tensor) -> bool:
    """Tells whether torch would surely not keep a channels-last layout for it."""
    return tensor.ndim not in (4, 5) or tensor.stride(1) > tensor.stride(-1)


def _cat(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor | None:
    _this.calls += 1
    if _this.stacked is not None:
        (rows, whole), _this.stacked = _this.stacked, None
        if dim == 0 and len(rows) == len(tensors) and all(map(operator.is_, rows, tensors)):
            return whole.flatten(0, 1)
    if not tensors or sum([tensor.nbytes for tensor in tensors]) <= SMALL_BYTES:
        return None
    first = tensors[0]
    if not -first.ndim <= dim < first.ndim or not _is_in_c_order(first):
        return None
    dim, length = dim % first.ndim, 0
    before, after, dtype = first.shape[:dim], first.shape[dim + 1 :], first.dtype
    for tensor in tensors:
        shape = tensor.shape
        fits = len(shape) > dim and shape[:dim] == before and shape[dim + 1 :] == after
        if not fits or tensor.dtype is not dtype or tensor.requires_grad:
            return None
        length += shape[dim]
    out = _empty((*before, length, *after), dtype)
    return out if out is None else torch.cat(tensors, dim, out=out)


def _clone(tensor: torch.Tensor, **options: Any) -> torch.Tensor | None:
    _this.calls += 1
    if options or tensor.requires_grad or not tensor.is_contiguous() or 1 in tensor.shape:
        return None  # An axis of size 1 can have any stride, and a clone keeps it.
    out = _empty(tensor.shape, tensor.dtype)
    return out if out is None else out.copy_(tensor)


def _zeros(size: list[int], dtype: Any = None, layout: Any = None, device: Any = None, **rest: Any) -> Any:
    _this.calls += 1
    if layout not in (None, torch.strided) or str(device) != "cpu" or any(rest.values()):
        return None
    out = _empty(size, dtype or torch.get_default_dtype()) if min(size, default=0) > 0 else None
    return out if out is None else out.zero_()


def _shared_storage(nbytes: int) -> torch.UntypedStorage | None:
    if _this.pool is None:
        return None
    tensor = _empty((nbytes,), torch.uint8)
    return torch.UntypedStorage(nbytes) if tensor is None else tensor.untyped_storage()


@functools.cache
def _interception() -> Interception:
    return Interception({"cat": _cat, "clone": _clone, "zeros": _zeros})


def call_collate(fn: Callable[[Any], Any], samples: Any, pool: "Pool | None") -> Any:
    """Code that keeps what it makes gets no more slabs, so that it cannot use up the pool."""
    this = _this
    if not _in_worker or pool is None or this.pool is not None or LENT:
        return fn(samples)
    try:
        this.pool, this.placed = pool, 0
        if this.pause:
            this.pause -= 1
            return fn(samples)
        this.calls = this.nbytes = 0
        with _interception().active():
            batch = fn(samples)
        if not this.pause and this.nbytes < max(this.calls, 1) * _BYTES_PER_CALL:
            this.pause = _PAUSE
        return batch
    finally:
        this.pool = None


@contextlib.contextmanager
def stacking(pool: "Pool | None", rows: Sequence[Any], whole: torch.Tensor | None) -> Iterator[None]:
    """In this block, a stack of `rows` lands in a slab. If they view `whole`, that is the result."""
    with without_subclasses():
        is_small = whole is None and len(rows) * rows[0].nbytes <= SMALL_BYTES
    if is_small:
        yield
        return
    before, _this.pool, _this.placed = _this.pool, pool, _this.placed if _this.pool else 0
    _this.stacked = (rows, whole) if whole is not None and whole.is_contiguous() else None
    try:
        with _interception().active():
            yield
    finally:
        _this.pool, _this.stacked = before, None


def begin_lending() -> None:
    """Only workers call this, since elsewhere there is no second copy to save."""
    global _in_worker
    if LENT is not None and not _in_worker:
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
        )
        _in_worker = True
    replace_shared_allocator(_shared_storage)
