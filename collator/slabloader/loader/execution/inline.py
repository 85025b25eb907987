"""Loads each batch in the trainer, when it is asked for."""

import time
from typing import Any

from slabloader.errors import annotate
from slabloader.loader.execution.executor import Executor, Task
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import Fetcher
from slabloader.loader.fetch.map_fetcher import MapFetcher
from slabloader.loader.fetch.stream_fetcher import StreamFetcher
from slabloader.loader.progress import Epoch, Outcome, WorkerState
from slabloader.loader.report import failures
from slabloader.loader.sampling.randomness import Generators
from slabloader.torch_internals import seed_datapipe, shard_datapipe

# A snapshot of the generators before each batch would slow tiny batches by a tenth. So it is taken only
# now and then, until the dataset is seen to draw from them.
_ALWAYS_WATCHED, _WATCHED_EVERY = 4, 32

_BATCH = Outcome.BATCH  # looking up a member of an enum is slow


class InlineExecutor(Executor):
    _fetcher: Fetcher | None = None

    def begin(self, epoch: Epoch) -> None:
        config, self._epoch = self._config, epoch
        self.is_interruptible = not config.is_stream  # a map-style batch is simply made again
        seed_datapipe(config.dataset, epoch.start.datapipe_seed)
        shard_datapipe(config.dataset, config.world_size, config.rank)
        kind = StreamFetcher if config.is_stream else MapFetcher
        fetcher = self._fetcher = kind(config, self._pool, heartbeat.unwatched(), self._stats.slowest, False)
        fetcher.begin(epoch.epoch_config(), epoch.source.spares)
        self._generators, self._dataset_draws = Generators(), False
        self._watched_below = epoch.progress.frontier + _ALWAYS_WATCHED
        if isinstance(fetcher, StreamFetcher):
            self._open_stream(fetcher)

    def _open_stream(self, fetcher: StreamFetcher) -> None:
        """iter() may shuffle, so a resume repeats it from the generators as the first one found them."""
        epoch, now = self._epoch, self._generators.snapshot()
        _, resumed, cursor = epoch.progress.workers[0]
        self._opening_random = resumed or now
        workers = (WorkerState({}, self._opening_random, cursor),)
        epoch.progress = epoch.previous = epoch.earlier = epoch.progress._replace(workers=workers)
        self._generators.restore(resumed)
        try:
            if epoch.dataset_lacks_state:
                fetcher.go_to(WorkerState(now, self._opening_random, cursor))
                epoch.dataset_lacks_state = cursor.ended
            fetcher.open()
        finally:
            self._generators.restore(now if resumed else {})

    def stop(self) -> None:
        self._fetcher = None

    def wait(self, task: Task, since: float) -> None:
        fetcher, number, stats = self._fetcher, task.number, self._stats
        assert fetcher is not None
        try:
            if self._dataset_draws or number < self._watched_below or not number % _WATCHED_EVERY:
                batch = self._fetch_watched(fetcher, task)
            else:
                batch = fetcher.fetch(number, task.indices)
        except Exception as error:
            where = failures.whereabouts(error, self._config, None, fetcher.doing(task.indices))
            task.outcome, task.value = Outcome.ERROR, annotate(error, where)
        else:
            task.samples = fetcher.samples
            task.outcome, task.value = (_BATCH, batch) if task.samples else (batch, None)
        if fetcher.diagnostics is not None:
            task.diagnostics, fetcher.diagnostics = fetcher.diagnostics, None
        if fetcher.cursor is not None:
            task.state = WorkerState({}, self._opening_random, fetcher.cursor)
        stats.busy_s += time.perf_counter() - since
        stats.fetch_s += fetcher.reader.fetch_s
        fetcher.reader.fetch_s = 0.0

    def _fetch_watched(self, fetcher: Fetcher, task: Task) -> Any:
        """A batch that is interrupted, or saved in its middle, is made again from the same random numbers."""
        epoch, generators = self._epoch, self._generators
        generators.restore(
            epoch.before_unfinished_batch or {}
        )  # if this is a handler's next(), inside another
        before = epoch.before_unfinished_batch = generators.snapshot()
        try:
            return fetcher.fetch(task.number, task.indices)
        except BaseException as error:
            if not isinstance(error, Exception):
                generators.restore(before)
                epoch.before_unfinished_batch = None
            raise
        finally:
            self._dataset_draws = self._dataset_draws or generators.snapshot() != before
