"""Keeps `prefetch_memory` and `worker_memory_limit`."""

import resource
import time
from collections.abc import Callable

import psutil

from slabloader.loader.config import Config
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import Fetcher
from slabloader.loader.progress import Once
from slabloader.slabs._pool import Pool
from slabloader.system.cpus import local_ranks
from slabloader.system.memory import available_memory
from slabwatch.units import format_size
from slabwatch.workers import private_memory, tells_shared_pages

_SHARE_OF_FREE_MEMORY = 4  # A loader takes a quarter of the rank's, since the trainer and others want theirs.
_ALWAYS_FITS = 32 << 20  # Below this, reading the memory limits would be the larger cost.
_FREE_BYTES = 32 << 20  # Small batches get their lead before the next slow sample, and not after it.
_SHARE_FOR_WORKERS = 2  # Workers get half, since what the trainer will yet need is not known.
_COPIES_ARE_UNSEEN = (
    "This kernel does not tell which pages a worker shares with the trainer. So worker_memory_limit counts "
    "what a worker allocates, but not the pages of the trainer's that it copies by writing to them, as "
    "reading a large list of Python objects does. Keep such a list in a SharedList."
)


def _share_of_memory(config: Config, own: int) -> int:
    """For this rank's batches in preparation, which have `own` bytes already.

    An unchanged script keeps torch's depth for as long as that fits at all.
    """
    is_as_torch = config.is_installed and config.seeding == "torch"
    return (available_memory() // local_ranks() + own) // (1 if is_as_torch else _SHARE_OF_FREE_MEMORY)


class Window:
    """In the trainer: how many batches may be in preparation, going by the size of the latest ones.

    That is as many as are wanted, and more once the trainer has waited for lack of them, up to `most`.
    With `takes_small_ones`, it is also as many as fit into a little memory.
    """

    def __init__(
        self, config: Config, pool: Pool, wanted: int, most: int, takes_small_ones: bool = False
    ) -> None:
        self._config, self._budget, self._pool, self._most = config, config.prefetch_memory, pool, most
        self._is_given, self._batch_bytes, self._earned = self._budget is not None, 0.0, 0
        self._free_bytes = _FREE_BYTES * takes_small_ones
        self.want(wanted)

    def want(self, batches: int) -> None:
        self._wanted = batches
        self._resize()

    def deepen(self) -> None:
        self._earned = self.size + 1
        self._resize()

    def note(self, nbytes: int) -> None:
        if not 0.9 * self._batch_bytes < nbytes <= self._batch_bytes:
            self._batch_bytes = max(nbytes, 0.9 * self._batch_bytes, 1)
            self._resize()

    def _resize(self) -> None:
        size, nbytes = max(self._wanted, self._earned), self._batch_bytes
        limit = self._most
        if nbytes:
            size = max(size, int(self._free_bytes // nbytes))
            if self._budget is None and nbytes * min(size, limit) > _ALWAYS_FITS:
                self._budget = _share_of_memory(self._config, self._pool.total_bytes)
            if self._budget is not None:
                limit = max(1, min(limit, int(self._budget // nbytes)))
        elif self._is_given:
            limit = 1  # One batch goes first, and shows its size.
        self.size, self.can_deepen = min(size, limit), size < limit and nbytes > 0
        if self._earned or self._free_bytes:
            self._pool.note_in_flight(int(self.size * nbytes))


def workers_that_fit(pid: int) -> int:
    """How many more like this one the rank's share of the free memory has room for."""
    return available_memory() // local_ranks() // _SHARE_FOR_WORKERS // max(private_memory(pid), 1)


class RoomWaiter:
    """In a worker: holds back a batch that the trainer does not need yet, while memory is short.

    This covers what Window cannot know: the first batches, and one that is far larger than the last.
    """

    def __init__(self, config: Config, pool: Pool, words: memoryview, is_needed: Callable[[], bool]) -> None:
        self._budget, self._pool, self._heartbeat = config.prefetch_memory, pool, words
        self._config, self._is_needed, self._pause = config, is_needed, 0.0

    def __call__(self, size: int, refused: bool) -> bool:
        """True after a pause. False if the pool should grow by `size`, or fail if that was `refused`."""
        words = self._heartbeat
        if self._is_needed() or (not refused and self._fits(size)):
            self._pause = 0.0
            return False
        if words[heartbeat.STOP]:
            raise heartbeat.Stopped
        allowance, words[heartbeat.ALLOWANCE] = words[heartbeat.ALLOWANCE], 0
        self._pause = min(2 * self._pause + 0.001, 0.1)  # Nothing tells when memory has become free.
        time.sleep(self._pause)
        words[heartbeat.ALLOWANCE] = allowance
        return True

    def _fits(self, size: int) -> bool:
        ahead = self._pool.bytes_in_flight
        if self._budget is not None:
            return ahead + size <= self._budget
        return ahead + size <= _ALWAYS_FITS or ahead + size <= _share_of_memory(self._config, ahead)


class MemoryLimit:
    """In a worker. Measuring takes milliseconds, so it waits until enough pages may have been added."""

    def __init__(self, limit: int) -> None:
        self._limit, self._process = limit, psutil.Process()
        self._measured: tuple[int, int, int] | None = None
        self._is_new, self._warned = True, False

    def check(self, fetcher: Fetcher) -> str | None:
        """Why this worker should be replaced now, if it should."""
        info, is_new, self._is_new = self._process.memory_info(), self._is_new, False
        if is_new and not tells_shared_pages():
            fetcher.found().warnings.append(Once(_COPIES_ARE_UNSEEN))
        if self._warned and fetcher.cursor is not None and not fetcher.cursor.ended:
            return None
        resident, faults = info.rss - info.shared, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        if self._measured is not None:
            private, resident_then, faults_then = self._measured
            # Copy-on-write shows only in the faults, and huge pages only in the resident size.
            if (
                private + resident - resident_then + (faults - faults_then) * resource.getpagesize()
                <= self._limit
            ):
                return None
        private = private_memory()
        self._measured = private, resident, faults
        if private <= self._limit:
            return None
        reason = f"held {format_size(private)}, more than worker_memory_limit ({format_size(self._limit)})"
        if fetcher.can_be_replaced(is_new):
            return reason
        self._warned = True
        fetcher.found().warnings.append(
            f"A worker {reason}. It is replaced only when its stream ends, because a replacement would have "
            "to read the stream again from its start."
        )
        return None
