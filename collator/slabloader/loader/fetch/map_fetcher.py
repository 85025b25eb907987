"""Batches of a map-style dataset.

A batch comes from the first of these sources that can give it: the fast path, which makes it whole, the
dataset's `__getitems__`, or the loop over samples. The loop reads from the dataset or from what stands in for
it, which is the fast path's own form or a ConcurrentSource.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import slabwatch
from slabloader.datasets.protocols import is_async, reads_batches
from slabloader.errors import is_from_a_handler
from slabloader.known.arrow import TableBatch
from slabloader.loader.checks.runner import evidence_of_getitems
from slabloader.loader.fetch.concurrent import ConcurrentSource, Flight
from slabloader.loader.fetch.fast import FastPath
from slabloader.loader.fetch.fetcher import FatalSamples, Fetcher, RetryPlan
from slabloader.loader.fetch.seeding import samples_in_flight
from slabloader.loader.progress import Cursor, DatasetSnapshot, EpochConfig, Once, Outcome
from slabloader.loader.report import failures
from slabloader.loader.sampling.index_sources import plain_indices
from slabloader.loader.sampling.randomness import GLOBALS
from slabloader.loader.sampling.seeds import Place

_NO_DEATHS: FatalSamples = {}
_MOST_REPLAYED = 64  # The indices of the batches since a snapshot travel with each reply.
_LARGE_STATE = 32 << 20
_STATE_IS_LARGE = (
    f"The dataset's state_dict() is over {_LARGE_STATE >> 20} MiB. It is copied again and again, so that a "
    "new worker or a resume can go on from it, and that is slow. Leave the data out of it. If loading never "
    "changes the dataset, set state_dict = None in its class."
)


def _next_fatal(fatal: FatalSamples, start: int, stop: int) -> int:
    return min([stop, *(row for row in fatal if row >= start)]) if fatal else stop


def _in_turn(key: int, count: int) -> Iterator[int]:
    """Yields each number below `count` once, in an order that follows from the key."""
    if count:
        step, first = divmod(key % count**2, count)
        while math.gcd(step, count) != 1:
            step += 1
        for turn in range(count):
            yield (first + turn * step) % count


class _OneAtATime:
    """Reads single samples through __getitems__."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.gives_samples = True  # Otherwise __getitems__ gives a finished batch.

    def __getitem__(self, index: Any) -> Any:
        samples = self._dataset.__getitems__([index])
        if type(samples) is list and len(samples) == 1:
            return samples[0]
        self.gives_samples = False
        return samples


class MapFetcher(Fetcher):
    """It has a cursor only if the dataset has a state_dict: a snapshot, and the batches loaded since."""

    started: list[Flight] | None = None  # These are the next batch's samples, if start() has begun them.

    def _prepare(self) -> None:
        self._fast = FastPath(self._config, self._pool, self.reader, self._bare)
        if self.seeding.carries_generators and self.dataset_state.is_kept():
            self.cursor = Cursor(since=())

    def begin(self, epoch_config: EpochConfig, spares: Callable[[], list[Any]]) -> None:
        super().begin(epoch_config, spares)
        config = self._config
        self._reads_batches = config.batched and reads_batches(config.dataset)
        if self._reads_batches and (bypass := evidence_of_getitems(config.dataset)):
            self.found().evidence.extend(bypass)
        # Torch hands coroutines on, and under its seeding a collate function may await them itself.
        is_ours = not self.seeding.carries_generators or (self._writes_rows and not config.is_installed)
        awaits = is_ours and is_async(config.dataset)
        if (awaits or config.concurrency > 1) and self.source is None and not self._reads_batches:
            self.source = ConcurrentSource(
                config.dataset, config.concurrency, awaits, self._heartbeat, self._around
            )
        self._fast.plan()
        self._leave_calls_alone(self._fast.stands_in)
        self.is_known = self._fast.is_known and self._transform is None

    def start(self, indices: Any, place: Place) -> list[Flight]:
        """Under `concurrency`, puts the samples of a batch in flight."""
        rows = indices if self._config.batched else [indices]
        assert self.source is not None
        return self.source.start(rows, samples_in_flight(place, len(rows)))

    def _fetch(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        try:
            if self.cursor is not None:
                return self._load_and_record(number, indices, retry)
            if self.seeding.carries_generators:
                return self._load(number, indices, retry)
            if isinstance(indices, Iterator) and self._config.batched:
                indices = list(indices)
            load = functools.partial(self._load_afresh, number, indices, retry)
            return self.seeding.run(load, self.place, indices if self._config.batched else [indices])
        finally:
            self._tell_steps("dataset", self._fast.steps)
            if self.seeding.warnings:
                self.found().warnings.extend(self.seeding.warnings)
                self.seeding.warnings = []

    def _load_afresh(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        if self.diagnostics is not None:  # A batch that is made twice reports what it met only once.
            self.diagnostics = self.diagnostics._replace(bad=[], fallbacks=[])
        return self._load(number, indices, retry)

    def _load(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        fast, config = self._fast, self._config
        is_whole = fast.has_batches and retry is None and self.windows is None
        if is_whole and (batch := fast.batch(indices, self.seeding.torch_seeds())) is not None:
            self.samples, self.is_plain, self.labels = len(indices), self._bare, indices
            return batch if self._transform is None else self._transformed(batch)
        if config.batched and type(indices) is memoryview:
            indices = indices.tolist()
        source = self.source or fast.samples()
        if self._reads_batches and source is config.dataset:
            return self._load_together(number, indices, retry)
        rows = [indices] if not config.batched else indices if type(indices) is list else list(indices)
        if config.concurrency == 1:
            return self._load_rows(source, number, rows, retry)
        self.seeding.before("shared")
        # After a worker's death the samples go one at a time, so that the next death names one.
        flights, self.started = self.started or ([] if retry else self.start(indices, self.place)), None
        with source.handing_over(flights):
            return self._load_rows(source, number, rows, retry)

    def _load_rows(self, source: Any, number: int, rows: list[Any], retry: RetryPlan | None) -> Any:
        count, fatal = len(rows), _NO_DEATHS if retry is None else retry.fatal
        sink = self._new_sink(count)
        if self.windows is not None:
            sink.write_into(self.windows)
        at = self.reader.read(source, rows, 0, _next_fatal(fatal, 0, count) if fatal else count, sink)
        if at == count and self._writes_rows:  # Nearly every batch ends here, so it makes few calls.
            self.labels = rows
            return self._built(sink.finish(rows, self._bare), sink, count)
        labels = self._read_on(source, number, rows, sink, fatal, at)
        return self._nothing(labels) if type(labels) is Outcome else self._finish(sink, labels)

    def _read_on(
        self, source: Any, number: int, rows: list[Any], sink: Any, fatal: FatalSamples, at: int
    ) -> list[Any] | Outcome:
        """Goes on from the bad sample at which the reader stopped, if it did.

        Returns the indices of the samples that went into `sink`, which is `rows` itself if all did.
        """
        if at == (count := len(rows)):
            return rows
        if self.place.is_guess:  # Only its own epoch can say what a bad sample gets.
            self.reader.take_error()
            return Outcome.GAVE_UP
        labels, bad_spares = rows[:at], set[int]()
        while at < count:
            if at in fatal:
                self.found().bad.append((rows[at], *fatal[at]))
            else:
                self._note_bad(rows[at], self.reader.take_error())
            if self._config.on_error == "replace":
                bad_spares.update(row - count for row in fatal if row >= count)
                if not (spare := self._read_spare(source, number, at, count, sink, bad_spares)):
                    return Outcome.GAVE_UP
                labels += spare
            start = at + 1
            at = self.reader.read(source, rows, start, _next_fatal(fatal, start, count), sink)
            labels += rows[start:at]
        self.reader.work_on_batch(count)
        return labels or Outcome.DROPPED

    def _read_spare(
        self, source: Any, number: int, row: int, count: int, sink: Any, bad: set[int]
    ) -> list[Any]:
        """Reads a sample in place of a bad row. Returns a list of its index, or an empty one to give up."""
        spares, self.seeding.replaced_row = self.spares(), row
        try:
            for spare in _in_turn(self.seeding.spare_key(self._epoch.seed, number, row), len(spares)):
                if bad and len(bad) > self._epoch.limit.allowed(0):
                    break
                if spare in bad:
                    continue
                if self.reader.read(source, spares, spare, spare + 1, sink, count) > spare:
                    return [spares[spare]]
                if self._is_no_samples_fault(error := self.reader.take_error()):
                    self._note_bad(spares[spare], error)
                bad.add(spare)
            return []
        finally:
            self.seeding.replaced_row = error = None  # See _note_bad for the error.

    def _load_together(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        if not hasattr(indices, "__len__"):
            indices = list(indices)
        if retry is not None and retry.narrow:
            return self._narrow_down(number, list(indices), retry.fatal)
        try:
            samples = self._get_items(indices)
        except Exception as error:
            if not self._tolerant or self._is_no_samples_fault(error):
                raise
            samples = self._doing = None
        if self._tolerant:
            is_one_each = type(samples) is list and len(samples) == len(indices)
            if samples is None or (is_one_each and any(sample is None for sample in samples)):
                return self._narrow_down(number, list(indices), _NO_DEATHS)
        return self._collate_items(samples, indices)

    def _get_items(self, indices: Any) -> Any:
        self.seeding.before("getitems")
        self.reader.work_on_batch(len(indices))
        try:
            return self.reader.timed(self._fast.items, indices)
        except Exception:
            self._doing = f"loading {failures.name_batch(self._config, indices)}"
            raise

    def _collate_items(self, samples: Any, indices: Any) -> Any:
        self.labels = indices
        self.reader.work_on_batch(len(indices))
        is_one_each = type(samples) in (list, TableBatch) and len(samples) == len(indices)
        return self._collate(samples, indices if is_one_each else None, len(indices))

    def _narrow_down(self, number: int, rows: list[Any], fatal: FatalSamples) -> Any:
        """Finds the bad samples of a batch that __getitems__ reads together."""
        source, samples, before = _OneAtATime(self._config.dataset), list[Any](), self.generators.snapshot()
        try:
            at = self.reader.read(source, rows, 0, _next_fatal(fatal, 0, len(rows)), samples)
            labels = self._read_on(source, number, rows, samples, fatal, at)
        except BaseException:
            self.generators.restore(before)  # Torch would not have made these draws.
            raise
        if type(labels) is Outcome:
            return self._nothing(labels)
        if labels is rows or not (source.gives_samples and self._writes_rows):
            # Only a call for the whole batch is sure to give what its collate function expects.
            self.generators.restore(before)
            samples = self._get_items(labels)
        return self._collate_items(samples, labels)

    def _load_and_record(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        plain = plain_indices(indices) if retry is None else None  # A sample that killed is never replayed.
        try:
            batch = self._load(number, indices, retry)
        except Exception as error:
            if not is_from_a_handler(error):  # The samples before the bad one have moved the state.
                self._record(number, plain)
            raise
        if self._config.on_error == "replace" and self.diagnostics is not None and self.diagnostics.bad:
            plain = None  # Another process may choose other spares.
        self._record(number, plain)
        return batch

    def _record(self, number: int, indices: Any) -> None:
        """`indices` is None for a batch that cannot be loaded again, so that a snapshot must follow it."""
        assert self.cursor is not None
        latest, since = self.cursor.latest, (*(self.cursor.since or ()), (number, indices))
        is_full = len(since) > _MOST_REPLAYED and not self._config.snapshot_every_n_steps
        self.cursor = Cursor(latest=latest, since=since)
        if (must := indices is None or is_full or latest is None) or self.dataset_state.is_due():
            self.take_snapshot(must)

    def take_snapshot(self, at_any_cost: bool = True) -> None:
        if self.cursor is None:
            return
        if (state := self.dataset_state.take(at_any_cost)) is not None:
            if len(state) > _LARGE_STATE:
                self.found().warnings.append(Once(_STATE_IS_LARGE))
            self.generators.note_batch()
            random = self.generators.snapshot() if self._config.workers else {}
            self.cursor = Cursor(latest=DatasetSnapshot(state, 0, None, random), since=())
        elif not self.dataset_state.is_kept():
            self.cursor = Cursor(since=(), failure=self.dataset_state.failure)

    def catch_up(self, number: int, indices: Any, retry: RetryPlan | None) -> None:
        saved, random, diagnostics = self.pending, self.generators.snapshot(), self.diagnostics
        assert saved is not None
        try:
            if any(name not in GLOBALS for name in saved.random):
                # Many make or seed their generator on first use in a process, which would undo a restore.
                if self.labels is None and not isinstance(indices, Iterator):
                    self._load_and_drop(number, indices, retry)
                self.generators.search()
            if self.cursor is not None and (latest := saved.cursor.latest) is not None:
                self._doing = "restoring the dataset"
                self.dataset_state.keeping_a_later_epoch(lambda: self.dataset_state.load(latest.state))
                self.generators.restore(latest.random)
                for batch in saved.cursor.since or ():
                    self._load_and_drop(*batch, None)
                self.cursor = saved.cursor
        finally:
            self.generators.restore(random)
            self.diagnostics = diagnostics
        self.generators.restore(saved.random)
        self._doing = "restoring the dataset's random generators"
        self._require_generators(saved.random)
        self.pending = self._doing = None

    def _load_and_drop(self, number: int, indices: Any, retry: RetryPlan | None) -> None:
        try:
            self._load(number, indices, retry)
        except Exception as error:  # The program has had this error, or gets it when the batch is due.
            if is_from_a_handler(error):
                raise
        slabwatch.heartbeat()
