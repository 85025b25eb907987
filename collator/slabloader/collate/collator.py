"""A Collator plugs into torch's own DataLoader as its collate_fn."""

import collections
import contextlib
import functools
import multiprocessing
import multiprocessing.reduction
import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import get_worker_info

from slabloader.collate.recipe import WHOLE_BATCH, Recipe, report_fallback, stack_into
from slabloader.slabs.backend import LENT, PerProcessPool, Pool, connect_worker, copy_to_slabs, new_pool
from slabloader.slabs.pinning import can_pin, pinner, separated
from slabloader.slabs.spare import watcher
from slabloader.system.native import NATIVE, warn_portable
from slabloader.torch_internals import is_spawning

_SEPARATOR = "\x1f"  # It parts the field from the reason in the name of a fallback's counter.
_FIELD_BYTES = 140  # This leaves room for the reason in that name.


@functools.lru_cache(maxsize=1024)
def _counter_name(field: str, reason: str) -> str:
    return field.encode(errors="replace")[:_FIELD_BYTES].decode(errors="ignore") + _SEPARATOR + reason


class _Memory:
    """Shows a Collator's pools to the watcher of spare slabs."""

    def __init__(self, shared: "PerProcessPool | None") -> None:
        self._shared = shared
        self.private: Pool | None = None

    def pools(self) -> "list[Pool]":
        shared = self._shared.by_pid.get(os.getpid()) if self._shared else None
        return [pool for pool in (self.private, shared) if pool is not None]

    def let_go_of_pools(self) -> None:
        """They stay, since they hold the statistics, and workers may be writing to one."""


class Collator:
    """A `collate_fn` that gives the results of `default_collate`, written straight into reused slabs.

    Args:
        fn: A collate function to run instead. Its result may be anything that pickles, and keeps its types.
        pad: `{field: value or Pad(...)}`. A field is a key, a position or a tuple of them, and `()` is the
            sample itself. It cannot be combined with `fn`.
        pin_memory: Pin the slabs themselves. Leave the loader's own `pin_memory` off.

    C writes arrays and CPU tensors of one dtype and shape, tensor subclasses, numbers of one type, and ints
    among floats, nested up to 64 levels deep. A subclass's own `__torch_function__` decides its batch's type
    and metadata. Any other field goes to torch, with one warning: mixed types or dtypes, `requires_grad`,
    subclasses with their own dispatch or pickling, and types with a registered handler. So does every field
    under forward-mode AD or a default device.

    As in torch, the trainer promotes mixed dtypes, and a worker's batch has the first sample's dtype and is
    in C order. A worker promotes only where torch's cast would fail, wrap an integer or overflow a float.

    In a worker, what `fn` makes with `default_collate`, `torch.stack`, `torch.cat`, `clone` or `torch.zeros`
    is made in a slab. Any other tensor or array over 64 KiB is copied into one, and so is a buffer that `fn`
    keeps. The trainer copies arrays out again, so that a later fork gets its own. Under torch's loader a
    result that does not pickle stalls the loop, as it does without this.

    The collators of Hugging Face and PyTorch Geometric that slabloader knows are done in C.

    One Collator can serve several loaders. A copy or a pickle of it has the settings alone. One that is first
    made inside a worker gives the right batches, but they travel in torch's way. `slabloader.DataLoader`
    follows a Collator's settings and never calls it, so read `loader.stats()` there.
    """

    __module__ = "slabloader"  # Pickles name it so, wherever it moves.

    def __init__(
        self,
        fn: Callable[[Any], Any] | None = None,
        *,
        pad: Mapping[Any, Any] | None = None,
        pin_memory: bool = False,
    ) -> None:
        self.fn, self.pad, self.pin_memory = fn, pad, pin_memory
        self._open()

    def _open(self) -> None:
        self.recipe = Recipe(self.fn, self.pad)
        self._worker_pid = 0
        self._portable_batches = 0
        self._can_pin: bool | None = None  # The first batch asks, since a fork after that cannot use CUDA.
        self._shared_pools = PerProcessPool(pinner if self.pin_memory else None) if NATIVE else None
        self._memory = _Memory(self._shared_pools)
        if self._shared_pools is not None:
            self._shared_pools.current()
            watcher.watch(self._memory, is_starting=False)
        else:
            warn_portable()

    def __call__(self, samples: Any) -> Any:
        if get_worker_info() is not None:
            return self._collate_in_worker(samples)
        if self.pin_memory and self._can_pin is None:
            self._can_pin = can_pin(stacklevel=2)
        if not (self.pin_memory and self._can_pin):
            return self._collate(samples, self._local_pool(pins=False))
        pinner.collect()
        return pinner.pin(self._collate(samples, self._local_pool(pins=True)))

    def _local_pool(self, pins: bool) -> "Pool | None":
        if self._shared_pools is None:
            return None
        if pins:  # After a fork, copy-on-write could part private memory from its pinned pages.
            return self._shared_pools.current()
        if (pool := self._memory.private) is None or not pool.usable_here:
            pool = self._memory.private = new_pool(shared=False)
        return pool

    def _collate_in_worker(self, samples: Any) -> Any:
        parent = multiprocessing.parent_process()
        pool = self._shared_pools.by_pid.get(parent.pid or 0) if self._shared_pools and parent else None
        if self._worker_pid != os.getpid():
            self._worker_pid = os.getpid()
            stack_into(pool)
            if pool is not None:
                connect_worker(pool, self.pin_memory)
        if pool is None:
            return self._collate(samples, self._local_pool(pins=False))
        batch = self._collate(samples, pool)
        if self.recipe.fn is not None:
            # It is copied now, since fn may reuse its buffers before the queue's thread gets to them. What
            # cannot be pickled stays as it is: a function around this one may still take it out.
            with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                batch, nbytes = copy_to_slabs(batch, pool)
                if LENT:  # The first batch has been dropped, so fn has kept these.
                    batch, nbytes = copy_to_slabs(batch, pool, copies_lent=True)
                pool.count("bytes", nbytes)
        return batch

    def _collate(self, samples: Any, pool: "Pool | None") -> Any:
        batch, builder = self.recipe.collate(samples, pool)
        if self.pin_memory and self.recipe.fn is not None:
            batch = separated(batch)
        if pool is None:
            self._portable_batches += 1
            return batch
        pool.count("batches")
        if builder is not None:
            pool.count("bytes", builder.nbytes)
            for field, reason in builder.fallbacks:
                if pool.count(_counter_name(field, reason)):
                    report_fallback(field, reason)
        elif bypass := self.recipe.bypass:
            pool.count(_counter_name(WHOLE_BATCH, bypass))
        return batch

    def stats(self) -> dict[str, Any]:
        """`batches`, `bytes`, `pool_bytes` and `fallbacks`, over all workers.

        `fallbacks` is `{field: {reason: batches}}`, for about the first 250 pairs. A function of your own
        shows as `{"batch": {"collate_fn NAME": batches}}`.
        """
        counts = collections.Counter(batches=self._portable_batches, bytes=0, pool_bytes=0)
        for pool in self._memory.pools():
            counts.update(pool.counts(), pool_bytes=pool.total_bytes)
        stats: dict[str, Any] = {"fallbacks": {}}
        for name, count in counts.items():
            field, separator, reason = name.partition(_SEPARATOR)
            if separator:
                stats["fallbacks"].setdefault(field, {})[reason] = count
            else:
                stats[name] = count
        return stats

    def __getstate__(self) -> dict[str, Any]:
        """Gives the settings alone, and the pool only to a process that is being started."""
        local = ("recipe", "_memory", "_shared_pools", "_worker_pid", "_portable_batches", "_can_pin")
        state = {name: value for name, value in vars(self).items() if name not in local}
        if self._shared_pools and is_spawning():
            fd, owner, token = self._shared_pools.current().handle
            state["_handle"] = multiprocessing.reduction.DupFd(fd), owner, token
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        handle = state.pop("_handle", None)
        vars(self).update(state)
        self._open()
        if self._shared_pools and handle is not None:
            duplicate, owner, token = handle
            self._shared_pools.by_pid[owner] = Pool(True, (duplicate.detach(), owner, token))

    def __repr__(self) -> str:
        return f"Collator({self.fn!r}, pad={self.pad!r}, pin_memory={self.pin_memory!r})"
