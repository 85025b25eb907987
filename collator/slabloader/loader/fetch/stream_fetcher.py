"""Batches of an IterableDataset, and the cursor from which another process can go on with it."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

from slabloader.collate.backend import Builder
from slabloader.errors import is_from_a_handler
from slabloader.introspect.checksum import evidence
from slabloader.introspect.checksum_v2 import checksum_v2
from slabloader.loader.fetch.counts import counts_of
from slabloader.loader.fetch.fetcher import Fetcher, RetryPlan
from slabloader.loader.progress import Cursor, DatasetSnapshot, EpochConfig, Outcome
from slabloader.loader.report import failures
from slabloader.loader.sampling.randomness import Snapshot, differing
from slabloader.torch_internals import seed_datapipe

_ALWAYS_WATCHED, _DRAWS_CHECKED_EVERY = (
    4,
    16,
)  # batches or snapshots, of a stream that has not drawn from the generators
_CHECKED_SAMPLES = 4
_FROM_THE_START = DatasetSnapshot(b"", 0, 0, {})
_GENERATOR_HAS_ENDED = (
    "The stream's generator raised {} at its sample {}. A generator cannot go on after that, so on_error "
    "would lose the rest of this stream. Catch the error inside the generator, and yield None."
)


class StreamFetcher(Fetcher):
    """It reads on from where it is. See stream_replay.py for how it gets to where another process was."""

    cursor: Cursor
    _is_used = False  # then the dataset is no longer as a new process would find it
    _cut_short = _keeps_state = _checks_the_batch = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        config, now = self._config, self.generators.snapshot()
        self._seeded = now if config.workers else {}  # A worker's state lacks those that are still so.
        can_be_needed = not config.is_installed or (config.workers > 0 and config.on_worker_death == "verify")
        self._checks = config.stream_resume in ("auto", "replay") and can_be_needed

    def begin(self, epoch_config: EpochConfig, spares: Callable[[], list[Any]]) -> None:
        super().begin(epoch_config, spares)
        self.cursor, self._iterator, self._is_open = Cursor(), None, False
        self.dataset_state.follow(None)
        self._snapshots, self._draws = 0, True
        self._batches, self._shares_generators = 0, False
        self._counts_before, self._counted_at = dict[str, int](), 0
        if not self._config.workers:  # the dataset outlasts this fetcher
            self._is_used, self._cut_short = epoch_config.seed[1] > 0, epoch_config.after_cut_short

    def open(self) -> None:
        if self._is_open:
            return
        self._doing, self._is_open = "starting its stream", True
        try:
            self._open()
        except Exception:
            self.cursor = self.cursor._replace(ended=True)
            raise
        self._doing = None

    def _open(self) -> None:
        self._start_stream(self._epoch_start())

    def _epoch_start(self, pinned: Any = None, at_any_cost: bool = False) -> Cursor:
        """The cursor from before iter(). `pinned` is the last epoch's, if this process did not run that."""
        state, start = self.dataset_state, None
        if state.is_kept() and not state.support.repeats and self._config.stream_resume != "restart":
            start = state.take(at_any_cost=at_any_cost or self._is_used)
        self._is_used = True
        snapshot = None if start is None else DatasetSnapshot(start, 0, 0, {})
        pinned = state.support.pin_order(pinned, True)
        return Cursor(start=snapshot, cut_short=self._cut_short, pinned=pinned, failure=state.failure)

    def _start_stream(self, cursor: Cursor, state: bytes | None = None) -> None:
        seed_datapipe(self._config.dataset, self._epoch.datapipe_seed)
        self.cursor, self._iterator, self._opening = cursor, None, self.generators.snapshot()
        self._error_in_generator: tuple[int, str] | None = None
        dataset, mode = self.dataset_state, self._config.stream_resume
        is_carried = self._config.persistent or not self._config.workers
        if self._checks and is_carried and not (self._config.is_installed or dataset.is_kept()):
            self._counts_before = counts_of(self._config.dataset, only_increments=True)
        self._iterator = iter(self._config.dataset) if state is None else dataset.iterate_from(state)
        dataset.follow(self._iterator)
        is_wanted = mode == "state" or (mode == "auto" and not dataset.support.state_loses_samples)
        self._keeps_state = is_wanted and dataset.is_kept()

    def fetch(self, number: int, indices: Any, retry: RetryPlan | None = None) -> Any:
        self.open()
        consumed, ended, crc, _, latest, *_ = self.cursor
        if ended:
            return self._nothing(Outcome.ENDED)
        if self._draws and not self._config.workers and latest and latest.consumed == consumed:
            # The training step may have drawn since.
            self.cursor = self.cursor._replace(latest=latest._replace(random=self._drawn()))
        random = None
        if self._checks and not self._config.workers:
            if (
                self._shares_generators
                or self._batches < _ALWAYS_WATCHED
                or not self._batches % _DRAWS_CHECKED_EVERY
            ):
                random = self.generators.snapshot()
            self._batches += 1
        try:
            return self._read_batch(indices or self._config.batch_size or 1)
        finally:
            if random is not None:
                self._note_draws(DatasetSnapshot(b"", consumed, crc, random))
            self._cut_short = not self.cursor.ended
            self._keep_up_the_snapshots()
            if self._counts_before and (self.cursor.ended or self.cursor.consumed >= 2 * self._counted_at):
                self._note_counts()

    def _note_counts(self) -> None:
        """What has risen by more than one counts something other than epochs."""
        before, now = self._counts_before, counts_of(self._config.dataset, only_increments=True)
        counts = {name: now[name] for name in before if now.get(name) == before[name] + 1}
        self.cursor, self._counted_at = self.cursor._replace(counts=counts or None), self.cursor.consumed

    def _note_draws(self, before: DatasetSnapshot) -> None:
        self._shares_generators = self._shares_generators or self.generators.snapshot() != before.random
        if self._shares_generators and self.cursor.checksum != before.checksum:
            self.cursor = self.cursor._replace(before_last=before)

    def _keep_up_the_snapshots(self) -> None:
        is_for_next_epoch = self.cursor.ended and self._config.persistent
        if self._keeps_state and (is_for_next_epoch or self.dataset_state.is_due()):
            self.take_snapshot(at_any_cost=is_for_next_epoch)
        cursor = self.cursor
        if cursor.earlier and cursor.latest and cursor.latest.consumed < cursor.consumed:
            self.cursor = cursor._replace(earlier=None)  # the batches since `latest` now check it

    def _read_batch(self, size: int) -> Any:
        sink, labels = self._new_sink(size), list[int]()
        at = first = self.cursor.consumed
        stop, ended, bad = at + size, False, 0
        try:
            while at < stop:
                start, at = at, self.reader.read(self._iterator, None, at, stop, sink)
                labels += range(start, at)
                if at == stop or (ended := isinstance(error := self.reader.take_error(), StopIteration)):
                    break
                at, bad = at + 1, bad + 1
                self._note_stream_error(at - 1, error)
                if self._config.on_error == "replace":
                    if bad > self._epoch.limit.allowed(first * max(self._config.workers, 1)):
                        return self._nothing(Outcome.GAVE_UP)
                    stop += 1
        finally:
            error = None  # see _note_bad
            self.cursor = tuple.__new__(Cursor, (at, ended, *self.cursor[2:]))
        self.reader.work_on_batch(size)
        if ended and self._error_in_generator is not None and self._error_in_generator[0] == at - 1:
            self._doing = "reading its stream"
            raise RuntimeError(_GENERATOR_HAS_ENDED.format(self._error_in_generator[1], at - 1))
        if ended and (not labels or self._config.drop_last):
            return self._nothing(Outcome.ENDED)
        return self._finish(sink, labels) if labels else self._nothing(Outcome.DROPPED)

    def _collate(self, samples: Any, labels: Any, count: int) -> Any:
        """The user's function may draw random numbers, as for masks, which say nothing about the order."""
        self._checks_the_batch = True
        if self._config.recipe.fn is not None:
            some = samples[:: len(samples) // _CHECKED_SAMPLES + 1] if self._config.batched else samples
            self._checks_the_batch = not self._note(some, is_last_chance=False)
        return super()._collate(samples, labels, count)

    def _built(self, batch: Any, builder: Builder | None, count: int) -> Any:
        if self._config.recipe.fn is None or self._checks_the_batch:
            self._note(batch, is_last_chance=True)
        return super()._built(batch, builder, count)

    def _note(self, content: Any, is_last_chance: bool) -> bool:
        """Adds it to the checksum. False if nothing in it could be read, and there is another chance."""
        consumed, ended, before, first, *rest = self.cursor
        if before is None:
            return True
        if not self._checks:
            crc = None
        elif (older := self.cursor.older) is not None and consumed <= older[1]:
            crc = checksum_v2(content, before)
        elif (crc := evidence(content, before)) is None and not is_last_chance:
            return False
        self.cursor = tuple.__new__(Cursor, (consumed, ended, crc, first or (consumed, crc), *rest))
        return True

    def stop_snapshots(self) -> None:
        self._keeps_state = False

    def _drawn(self) -> Snapshot:
        return differing(self.generators.snapshot(), self._opening)

    def take_snapshot(self, at_any_cost: bool = True) -> None:
        consumed, ended, crc, first, latest, earlier, *rest = self.cursor
        if not (consumed and self._keeps_state):
            return
        if (state := self.dataset_state.take(at_any_cost)) is None:
            if self.dataset_state.failure is not None:
                self.cursor = self.cursor._replace(failure=self.dataset_state.failure)
            return
        random, self._snapshots = Snapshot(), self._snapshots + 1
        if self._draws or at_any_cost or not self._snapshots % _DRAWS_CHECKED_EVERY:
            self.generators.note_batch()
            random = self._drawn()
            self._draws = bool(random)
        if not self._checks or self.dataset_state.support.state_is_exact:
            earlier = None
        elif latest is None or latest.consumed < consumed:
            earlier = latest or _FROM_THE_START
        latest = tuple.__new__(DatasetSnapshot, (state, consumed, crc, random))
        self.cursor = tuple.__new__(Cursor, (consumed, ended, crc, first, latest, earlier, *rest))

    def _note_stream_error(self, position: int, error: Exception | None) -> None:
        try:
            if self._tolerant and error is not None and (generators := _generators_left_by(error)):
                if is_from_a_handler(error):
                    raise error
                if not failures.is_no_bad_sample(error):
                    self._error_in_generator = position, failures.summary(error)
                    if generators[0] or inspect.isgenerator(self._iterator):
                        self._doing = "reading its stream"
                        text = _GENERATOR_HAS_ENDED.format(self._error_in_generator[1], position)
                        raise RuntimeError(text) from error
            self._note_bad(position, error)
        finally:
            del error


def _generators_left_by(error: Exception) -> list[bool]:
    """For each generator that the error has ended, whether it is the stream's, and not one sample's.

    It is if only iterators lie between it and the loader. Any other is known by the stream's ending next.
    """
    found, is_of_the_stream = [], True
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code, is_ours = frame.f_code, str(frame.f_globals.get("__name__")).startswith("slabloader.loader.")
        if code.co_flags & inspect.CO_GENERATOR:
            found.append(is_of_the_stream and code.co_name != "<genexpr>")
        is_of_the_stream &= is_ours or code.co_name == "__next__"
    return found
