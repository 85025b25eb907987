"""The iterator of a loader that has no workers."""

import time
from typing import Any

from slabloader import messages
from slabloader.errors import annotate
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import ENDED, Fetcher
from slabloader.loader.fetch.map_fetcher import MapFetcher
from slabloader.loader.fetch.stream_fetcher import StreamFetcher, WorkerState
from slabloader.loader.iterator import INTERRUPTED, STOPPED_BY_DATASET, EpochIterator
from slabloader.loader.progress import Progress
from slabloader.loader.report import failures
from slabloader.loader.sampling.randomness import Generators, Snapshot
from slabloader.slabs import cuda
from slabloader.torch_internals import seed_datapipe, shard_datapipe
from slabwatch.beats import batch_delivered

# A snapshot of the generators before each batch would slow tiny batches by a tenth. So it is taken only
# now and then, until the dataset is seen to draw from them.
_ALWAYS_WATCHED, _WATCHED_EVERY = 4, 32

_new_progress = tuple.__new__  # a third of the cost of Progress(...)


class LocalIterator(EpochIterator):
    _fetcher: Fetcher | None = None

    def _start(self) -> None:
        config, epoch = self._config, self._epoch
        seed_datapipe(config.dataset, epoch.start.datapipe_seed)
        shard_datapipe(config.dataset, config.world_size, config.rank)
        pool = self._runtime.pool(shared=self._pins, pins=self._pins)
        kind = StreamFetcher if config.is_stream else MapFetcher
        fetcher = self._fetcher = kind(config, pool, heartbeat.unwatched(), self._stats.slowest, False)
        fetcher.begin(epoch.epoch_config(), epoch.source.spares)
        self._generators, self._dataset_draws = Generators(), False
        self._watched: tuple[int, Snapshot] = -1, {}
        self._watched_below = epoch.progress.position + _ALWAYS_WATCHED
        if isinstance(fetcher, StreamFetcher):
            self._open_stream(fetcher)

    def _open_stream(self, fetcher: StreamFetcher) -> None:
        """iter() may shuffle, so a resume repeats it from the generators as the first one found them."""
        epoch, now = self._epoch, self._generators.snapshot()
        _, resumed, cursor = epoch.progress.places[0]
        self._opening_random = resumed or now
        places = (WorkerState({}, self._opening_random, cursor),)
        epoch.progress = epoch.previous = epoch.earlier = epoch.progress._replace(places=places)
        self._generators.restore(resumed)
        try:
            if self._runtime.stream_lacks_state:
                fetcher.go_to(WorkerState(now, self._opening_random, cursor))
                self._runtime.stream_lacks_state = cursor.ended
            fetcher.open()
        finally:
            self._generators.restore(now if resumed else {})

    def _release(self) -> None:
        self._fetcher = None

    def _next(self) -> Any:
        began = time.perf_counter()
        while True:
            if not self._is_running:
                self._resume_or_stop()
            epoch, fetcher, stats = self._epoch, self._fetcher, self._stats
            assert fetcher is not None
            progress, source = epoch.progress, epoch.source
            number = progress.position
            source.reach(number + 1)
            if number >= source.drawn:
                if not source.exhausted:
                    raise RuntimeError(INTERRUPTED.format("the sampler"))
                self._finish()
                raise StopIteration
            indices = source.get(number)
            # An interrupted stream has lost samples. An interrupted map-style batch is simply made again.
            self._is_running = not self._config.is_stream
            try:
                if self._dataset_draws or number < self._watched_below or not number % _WATCHED_EVERY:
                    batch = self._fetch_watched(fetcher, number, indices)
                else:
                    batch = fetcher.fetch(number, indices)
            except Exception as error:
                self._is_running = not self._is_closed
                after = self._advanced(progress, fetcher, 0)
                epoch.progress = epoch.note_failure(after, self._random_before(number))
                annotate(error, failures.whereabouts(error, self._config, None, fetcher.doing(indices)))
                if isinstance(error, StopIteration):
                    messages.warn(STOPPED_BY_DATASET + str(error))
                raise
            if epoch.progress is not progress or self._is_closed:  # a signal handler came in between
                fetcher.diagnostics = None
                continue
            samples = fetcher.samples
            if fetcher.diagnostics is not None or not samples:
                self._review(fetcher, None if samples else batch)
            if self._pins and samples:
                batch = cuda.driver.pin_copy(batch)
            advanced = self._advanced(progress, fetcher, samples)
            if not samples:
                epoch.progress, self._is_running = advanced, True
                continue
            seconds, reader = time.perf_counter() - began, fetcher.reader
            batch_delivered(samples, seconds)
            # No call from here on: Python runs no signal handler between these lines.
            stats.batches += 1
            stats.samples += samples
            stats.wait_s += seconds
            stats.busy_s += seconds
            stats.fetch_s += reader.fetch_s
            reader.fetch_s = 0.0
            epoch.earlier, epoch.previous, epoch.progress = epoch.previous, progress, advanced
            self._is_running = True
            return batch

    def _fetch_watched(self, fetcher: Fetcher, number: int, indices: Any) -> Any:
        """A batch that is interrupted, or saved in its middle, is made again from the same random numbers."""
        epoch, generators = self._epoch, self._generators
        generators.restore(epoch.before_unfinished_batch)  # if this is a handler's next(), inside another
        before = epoch.before_unfinished_batch = generators.snapshot()
        self._watched = number, before
        try:
            return fetcher.fetch(number, indices)
        except BaseException as error:
            if not isinstance(error, Exception):
                generators.restore(before)
            raise
        finally:
            epoch.before_unfinished_batch = {}
            self._dataset_draws = self._dataset_draws or generators.snapshot() != before

    def _random_before(self, number: int) -> Snapshot:
        return self._watched[1] if self._watched[0] == number else {}

    def _advanced(self, progress: Progress, fetcher: Fetcher, samples: int) -> Progress:
        position, beyond, total, _, turn, places = progress
        epoch = self._epoch
        epoch.forget_old_batches()
        position += 1
        while position in beyond:  # delivered before a resume, out of order
            position += 1
        if type(fetcher) is StreamFetcher:
            places = (WorkerState({}, self._opening_random, fetcher.cursor),)
        return _new_progress(
            Progress, (position, beyond, total + samples, epoch.bad_samples.count, turn, places)
        )

    def _review(self, fetcher: Fetcher, outcome: str | None) -> None:
        findings, fetcher.diagnostics = fetcher.diagnostics, None
        epoch = self._epoch
        error = epoch.review(findings, outcome, fetcher.samples, self._stats)
        if error is not None or outcome == ENDED:
            after = self._advanced(epoch.progress, fetcher, 0)
            if error is not None:
                epoch.note_failure(after, self._random_before(epoch.progress.position))
            epoch.progress = after
            self._finish(check=error is None)
            try:
                raise error or StopIteration
            finally:
                del error
