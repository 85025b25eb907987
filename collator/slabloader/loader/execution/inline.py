"""Loads each batch in the trainer, when it is asked for."""

import functools
import time
import weakref
from typing import Any

from slabloader.loader.execution.executor import Executor, Task
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import Fetcher
from slabloader.loader.fetch.kinds import fetcher_for
from slabloader.loader.progress import START, Epoch, Outcome, WorkerState
from slabloader.loader.report import failures
from slabloader.loader.sampling.index_sources import IndexSource
from slabloader.loader.sampling.randomness import GLOBALS, Snapshot, differing
from slabloader.torch_internals import seed_datapipe, shard_datapipe

# A snapshot of the generators before each batch would slow tiny batches by a tenth. So it is taken only
# now and then, until the dataset is seen to draw from them.
_ALWAYS_WATCHED, _WATCHED_EVERY_S = 4, 0.01

_BATCH = Outcome.BATCH  # Looking up a member of an enum is slow.


def _spares(source: IndexSource, number: int) -> list[Any]:
    return source.spares_for(number) or source.spares()


class InlineExecutor(Executor):
    """The WorkerState of the trainer leaves out the global generators, which the training step shares."""

    _fetcher: Fetcher | None = None

    def begin(self, epoch: Epoch) -> None:
        config, self._epoch, (saved,) = self._config, epoch, epoch.progress.workers
        self.is_interruptible = not config.is_stream  # A map-style batch is simply made again.
        seed_datapipe(config.dataset, epoch.start.datapipe_seed)
        shard_datapipe(config.dataset, config.world_size, config.rank)
        kind, self._replaces = fetcher_for(config), config.on_error == "replace"
        fetcher = self._fetcher = kind(config, self._pool, heartbeat.unwatched(), self._stats.slowest, False)
        fetcher.begin(epoch.epoch_config(), epoch.source.spares)
        if fetcher.source is not None:
            fetcher.source.keep_loop_in(self._learned.event_loops)
        fetcher.pending, epoch.fetcher = saved if epoch.dataset_lacks_state else None, weakref.ref(fetcher)
        self._held, self._opening, self._dataset_draws = saved.random, Snapshot(), False
        self._watches_left, self._next_watch, self._held_then = _ALWAYS_WATCHED, 0.0, Snapshot()
        self._is_placed = epoch.order.has_places
        # The generators need no watching if nothing can be saved, or if each batch is seeded by its place.
        self._watches_generators = not (config.is_installed or self._is_placed)
        if not self._watches_generators:
            self._watches_left, epoch.dataset_lacks_state = 0, False
            fetcher.open()
        elif config.is_stream:
            self._open_stream(fetcher)

    def _open_stream(self, fetcher: Fetcher) -> None:
        """iter() may shuffle, so a resume repeats it from the generators as the first one found them."""
        epoch, saved, now = self._epoch, fetcher.pending, fetcher.generators.snapshot()
        self._opening = now if saved is None else now | saved.opening_random
        if saved is not None:
            fetcher.pending = WorkerState(now | saved.random, self._opening, saved.cursor)
        try:
            fetcher.open()
        finally:
            if saved is not None and "torch" in saved.opening_random:  # The draws of that iter() are past.
                fetcher.generators.restore(now | saved.random)
        self._note_draws(fetcher, now)
        cursor = fetcher.cursor or epoch.progress.workers[0].cursor
        workers = (WorkerState(self._held, self._opening, cursor),)
        epoch.progress = epoch.previous = epoch.earlier = epoch.progress._replace(workers=workers)

    def stop(self) -> None:
        self._fetcher = None

    def wait(self, task: Task, since: float) -> None:
        fetcher, number, stats = self._fetcher, task.number, self._stats
        if fetcher is None:  # A signal handler has closed the loader.
            return
        if self._replaces:
            fetcher.spares = functools.partial(_spares, self._epoch.source, number)
        if self._is_placed:
            fetcher.place = self._epoch.place(number)
        self._epoch.is_loading = True  # It stays so until the batch is delivered.
        try:
            if self._dataset_draws or self._watches_left or since > self._next_watch:
                self._next_watch, cpu_before = since + _WATCHED_EVERY_S, time.process_time()
                if self._watches_generators:
                    batch = self._fetch_watched(fetcher, task)
                else:
                    batch = fetcher.fetch(number, task.indices)
                stats.cpu_s += time.process_time() - cpu_before
                stats.clock_s += time.perf_counter() - since
            else:
                batch = fetcher.fetch(number, task.indices)
        except Exception as error:
            doing = fetcher.doing(task.indices)
            if fetcher.is_an_interrupt(error):
                raise
            task.outcome, task.value = Outcome.ERROR, failures.raised_here(error, self._config, doing)
        else:
            if samples := fetcher.samples:
                task.outcome, task.value, task.samples = _BATCH, batch, samples
            else:
                task.outcome = batch
        if fetcher.diagnostics is not None:
            task.diagnostics, fetcher.diagnostics = fetcher.diagnostics, None
        if self._held or fetcher.cursor is not None:
            task.state = WorkerState(self._held, self._opening, fetcher.cursor or START.cursor)
        stats.busy_s += time.perf_counter() - since
        stats.fetch_s += fetcher.reader.fetch_s
        fetcher.reader.fetch_s = 0.0

    def _fetch_watched(self, fetcher: Fetcher, task: Task) -> Any:
        """A batch that is interrupted, or saved in its middle, is made again from the same random numbers."""
        epoch, generators = self._epoch, fetcher.generators
        generators.restore(epoch.before_unfinished_batch or {})  # An interrupt may have come just after it.
        before = epoch.before_unfinished_batch = generators.snapshot()
        try:
            if fetcher.pending is not None:
                fetcher.catch_up(task.number, task.indices, None)
                before = epoch.before_unfinished_batch = generators.snapshot()
            return fetcher.fetch(task.number, task.indices)
        except BaseException as error:
            if fetcher.is_an_interrupt(error):
                generators.restore(before)
                epoch.before_unfinished_batch = None
            raise
        finally:
            self._watches_left = max(self._watches_left - 1, fetcher.pending is not None)
            generators.note_batch()
            self._note_draws(fetcher, before)

    def _note_draws(self, fetcher: Fetcher, before: Snapshot) -> None:
        self._epoch.dataset_lacks_state = fetcher.pending is not None
        if fetcher.generators.own or not self._dataset_draws:
            # A generator that the dataset holds may also have moved in a batch that was not watched.
            now, known = fetcher.generators.snapshot(), before | self._held_then
            drawn = differing(now, known)
            self._held_then = {name: now[name] for name in fetcher.generators.own}
            self._held = self._held | {name: drawn[name] for name in drawn if name not in GLOBALS}
            self._dataset_draws |= bool(drawn or self._held)
