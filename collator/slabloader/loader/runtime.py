"""What a loader keeps from one epoch to the next. It belongs to one process, and is never copied."""

import os
import weakref
from typing import TYPE_CHECKING, Any

from slabloader.loader.progress import Epoch
from slabloader.loader.report.stats import Stats
from slabloader.slabs.pinning import pinner
from slabloader.system.native import NATIVE

if TYPE_CHECKING or NATIVE:
    from slabloader.slabs._pool import Pool

if TYPE_CHECKING:
    from slabloader.loader.iterator import EpochIterator
    from slabloader.loader.state.read_ahead import ReadAhead
    from slabloader.loader.state.resume import Saved


class Runtime:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.stats = Stats()
        self.epoch: Epoch | None = None  # the latest
        self.saved: Saved | None = None  # loaded, and not yet applied
        self.read_ahead: ReadAhead | None = None  # under a framework that takes batches early
        self.stream_lacks_state = False  # with no workers: the dataset has yet to get what was resumed
        self.pins = False
        self._pools: dict[bool, Pool] = {}
        # With no callbacks: a Ctrl-C that lands in one is swallowed.
        self._iterators: list[weakref.ref[EpochIterator]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Runtime, ()

    def next_epoch_number(self) -> int:
        return 0 if self.epoch is None else self.epoch.start.number + 1

    def adopt(self, iterator: "EpochIterator") -> None:
        self._iterators = [weakref.ref(each) for each in (*self._live_iterators(), iterator)]

    def _live_iterators(self) -> "list[EpochIterator]":
        return [iterator for reference in self._iterators if (iterator := reference()) is not None]

    def pool(self, shared: bool, pins: bool) -> "Pool | None":
        self.pins = pins
        if not NATIVE:
            return None
        if shared not in self._pools:
            self._pools[shared] = Pool(shared)
        self._pools[shared].pinner = pinner if pins else None
        self.reclaim()
        return self._pools[shared]

    def reclaim(self) -> None:
        """Takes back what the workers of abandoned epochs had prepared."""
        pool = self._pools.get(True)
        if pool is not None and pool.usable_here:
            pool.reclaim_from_dead({pid for each in self._live_iterators() for pid in each.worker_pids()})

    def pool_bytes(self) -> int:
        return sum(pool.total_bytes for pool in self._pools.values())

    def close(self) -> None:
        for iterator in self._live_iterators():
            iterator.close()
        if self.epoch is not None:
            self.epoch.bad_samples.sum_up()
        pools, self._pools = self._pools, {}
        for pool in pools.values():
            pool.close()
        if self.pins:
            pinner.collect(wait=True)
