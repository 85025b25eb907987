"""Batches of an IterableDataset. The Stream keeps the cursor, and a Replay takes over another process's."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

from slabloader.collate.backend import Builder
from slabloader.errors import WorkerError, is_from_a_handler
from slabloader.loader.fetch.fetcher import Fetcher, RetryPlan
from slabloader.loader.fetch.stream import Stream
from slabloader.loader.fetch.stream_replay import Replay, Unconfirmed
from slabloader.loader.progress import START, Cursor, EpochConfig, Outcome
from slabloader.loader.report import failures

_CHECKED_SAMPLES = 4
_GENERATOR_HAS_ENDED = (
    "The stream's generator raised {} at its sample {}. A generator cannot go on after that, so on_error "
    "would lose the rest of this stream. Catch the error inside the generator, and yield None."
)
_LOSES_ITS_BUFFER = (
    'A shuffled stream leaves its buffer out of its state, so stream_resume="state" loses rows.'
)


class StreamFetcher(Fetcher):
    _refusal: str | None = None  # A failed replay leaves the dataset in any state, so later epochs fail too.
    _was_replayed_whole = _checks_the_batch = False

    def _prepare(self) -> None:
        self._stream = Stream(self._config, self.generators, self.dataset_state)

    @property
    def cursor(self) -> Cursor:  # type: ignore[override]
        return self._stream.cursor

    def begin(self, epoch_config: EpochConfig, spares: Callable[[], list[Any]]) -> None:
        super().begin(epoch_config, spares)
        self._stream.begin(epoch_config)
        self._is_open = False

    def open(self) -> None:
        if self._is_open:
            return
        self._doing, self._is_open, stream = "starting its stream", True, self._stream
        try:
            if self.pending is None and not self.is_replacement and self._refusal is None:
                stream.open(stream.epoch_start())
            elif self._refusal is None:
                self._take_over()
            if self._refusal is not None:
                raise (WorkerError if self.is_replacement else RuntimeError)(self._refusal)
        except Exception:
            stream.cursor = stream.cursor._replace(ended=True)
            raise
        self._doing = None

    def _take_over(self) -> None:
        saved, diagnostics = self.pending or START, self.diagnostics
        if saved.cursor.had_ended:
            self.pending = saved = saved._replace(cursor=saved.cursor._replace(ended=True, had_ended=False))
        replay = Replay(self._stream, self._skip, self.reader, self.is_replacement)
        if saved.cursor.ended and not (self._config.persistent and replay.must_keep_up()):
            self._stream.cursor = saved.cursor  # The state stays pending, for the next epoch.
            return
        self.pending = None
        try:
            replay.take_over(saved)
        except Unconfirmed as refusal:
            self._refusal = str(refusal)
            return
        self.diagnostics = diagnostics  # What the replay has found was reported the first time.
        self._was_replayed_whole, self.is_replacement = replay.began_at_the_start, False
        if self._config.stream_resume == "state" and self.dataset_state.support.state_loses_samples:
            self.found().warnings.append(_LOSES_ITS_BUFFER)
        self._require_generators(saved.random)

    def _skip(self, size: int) -> None:
        try:
            self._read_batch(size)
        except Exception as error:  # The program has had this error.
            if is_from_a_handler(error):
                raise
        self._doing = "starting its stream"

    def take_snapshot(self, at_any_cost: bool = True) -> None:
        self._stream.take_snapshot(at_any_cost)

    def stop_snapshots(self) -> None:
        self._stream.takes_snapshots = False

    def can_be_replaced(self, is_new: bool) -> bool:
        support, mode = self.dataset_state.support, self._config.stream_resume
        if support.workers_meet:
            return False
        if self.cursor.ended or mode == "restart":
            return True
        if is_new and self._was_replayed_whole:  # The replay itself has filled this worker's memory.
            return False
        self.take_snapshot()
        has_its_state = self.cursor.latest is not None and self.cursor.latest.consumed == self.cursor.consumed
        return has_its_state or mode == "replay" or support.repeats

    def _fetch(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        """In place of indices it is given the batch's size, if that is not the loader's."""
        self.open()
        stream, config = self._stream, self._config
        if stream.cursor.ended:
            return self._nothing(Outcome.ENDED)
        before = None if config.workers else stream.before_batch_in_trainer()
        try:
            return self._read_batch(indices or config.batch_size or 1)
        finally:
            stream.after_batch(before)

    def _read_batch(self, size: int) -> Any:
        stream, sink, labels = self._stream, self._new_sink(size), list[int]()
        at = first = stream.cursor.consumed
        stop, ended, bad = at + size, False, 0
        try:
            while at < stop:
                start, at = at, self.reader.read(stream.iterator, None, at, stop, sink)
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
            error = None  # See _note_bad.
            stream.cursor = tuple.__new__(Cursor, (at, ended, *stream.cursor[2:]))
        self.reader.work_on_batch(size)
        if ended and stream.error_in_generator is not None and stream.error_in_generator[0] == at - 1:
            self._doing = "reading its stream"
            raise RuntimeError(_GENERATOR_HAS_ENDED.format(stream.error_in_generator[1], at - 1))
        if ended and (not labels or self._config.drop_last):
            return self._nothing(Outcome.ENDED)
        return self._finish(sink, labels) if labels else self._nothing(Outcome.DROPPED)

    def _collate(self, samples: Any, labels: Any, count: int) -> Any:
        """A collate function may draw masks, which say nothing about the order. So its input is checked."""
        self._checks_the_batch = True
        if self._config.recipe.fn is not None:
            some = samples[:: len(samples) // _CHECKED_SAMPLES + 1] if self._config.batched else samples
            self._checks_the_batch = not self._stream.add_to_checksum(some, is_last_chance=False)
        return super()._collate(samples, labels, count)

    def _built(self, batch: Any, builder: Builder | None, count: int) -> Any:
        if self._config.recipe.fn is None or self._checks_the_batch:
            self._stream.add_to_checksum(batch, is_last_chance=True)
        return super()._built(batch, builder, count)

    def _note_stream_error(self, position: int, error: Exception | None) -> None:
        try:
            if self._tolerant and error is not None and (generators := _generators_left_by(error)):
                if is_from_a_handler(error):
                    raise error
                if not failures.is_no_bad_sample(error):
                    self._stream.error_in_generator = position, (summary := failures.summary(error))
                    if generators[0] or inspect.isgenerator(self._stream.iterator):
                        self._doing = "reading its stream"
                        raise RuntimeError(_GENERATOR_HAS_ENDED.format(summary, position)) from error
            self._note_bad(position, error)
        finally:
            del error


def _generators_left_by(error: Exception) -> list[bool]:
    """Tells for each generator that the error has ended whether it is the stream's, and not one sample's.

    It is if only iterators lie between it and the loader. Any other is known by the stream's ending next.
    """
    found, is_of_the_stream = [], True
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code, is_ours = frame.f_code, str(frame.f_globals.get("__name__")).startswith("slabloader.loader.")
        if code.co_flags & inspect.CO_GENERATOR:
            found.append(is_of_the_stream and code.co_name != "<genexpr>")
        is_of_the_stream &= is_ours or code.co_name == "__next__"
    return found
