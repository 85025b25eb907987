"""Brings a stream to where another process had it, and says so if it cannot.

The way there is a snapshot of its state, or the epoch's start, and then a replay of the batches since.
The replay makes each batch whole, so that it draws the same random numbers, and its checksum must be that
of the batches that were delivered.
"""

import contextlib
import pickle
import time
from typing import Any

from slabloader import messages
from slabloader.errors import WorkerError
from slabloader.loader.fetch.stream_fetcher import StreamFetcher
from slabloader.loader.progress import Cursor, DatasetSnapshot, WorkerState
from slabloader.loader.sampling.randomness import GLOBALS
from slabloader.loader.sampling.stateful import is_same

_FIRST_REPORT_S, _REPORT_EVERY_S = 5.0, 30.0

_SEED_IT = (
    "Seed its shuffles and augmentations, or give it a state_dict() and load_state_dict() that fix its "
    'order. For an endless stream that samples at random, pass stream_resume="restart".'
)
_LOSES_ITS_BUFFER = (
    'A shuffled stream leaves its buffer out of its state, so stream_resume="state" loses rows.'
)
_UNCHECKED = (
    "The stream was read again up to where it stopped. That could not be checked, since the state is another "
    "rank's or an older version's, or its samples cannot be compared. If its order differs, samples are lost."
)
_UNCONFIRMED = (
    "The stream goes on from its state at sample %d, but it gave other samples when its last batch was read "
    "again. If its order is what differs, samples are now lost or repeated: put the order or its seed into "
    'the state. If not, pass stream_resume="state".'
)


class _StateDoesNotFit(Exception):
    pass


class ReplayingStreamFetcher(StreamFetcher):
    _untried: WorkerState | None = None  # loaded with no replay, in this epoch
    _replayed_from_start = False

    def can_be_replaced(self, is_new: bool) -> bool:
        """To read it again is no use if that is what has filled a new worker's memory."""
        if self.cursor.ended or self._config.stream_resume == "restart":
            return True
        if is_new and self._replayed_from_start:
            return False
        self.take_snapshot()
        has_its_state = self.cursor.latest is not None and self.cursor.latest.consumed == self.cursor.consumed
        return has_its_state or self._config.stream_resume == "replay" or self.dataset_state.support.repeats

    def _open(self) -> None:
        saved, self._untried = self.pending, None
        if saved is None:
            return super()._open()
        cursor = saved.cursor
        if cursor.ended:  # it stays pending, for the next epoch
            self.cursor = cursor
            return
        self.pending, diagnostics = None, self.diagnostics
        complaint = None
        if cursor.consumed and self._config.stream_resume == "restart":
            self.generators.restore(saved.random)  # or it would draw the same samples again
            self._start_stream(self._epoch_start()._replace(consumed=cursor.consumed, checksum=None))
        elif cursor.consumed:
            complaint = self._go_to(saved)
            self.generators.restore(self._opening | saved.random)
        elif cursor.start is None and cursor.pinned is None:
            self._follow_last_epoch(saved)
        else:
            self._rewind(saved)
        self.diagnostics = diagnostics  # those of a replay were reported before
        if complaint is not None:
            self.found().warnings.append(complaint)
        self._report_missing_generators(saved.random)

    def _follow_last_epoch(self, saved: WorkerState) -> None:
        """Leaves the dataset as that epoch left the other process's, and begins the next."""
        last, state = saved.cursor.previous or Cursor(), self.dataset_state
        if self.generators.missing(saved.opening_random):
            self._warm_up(None)
        self._cut_short = not last.ended if last.consumed else last.cut_short
        if state.is_kept() and not state.support.repeats and self._config.stream_resume != "restart":
            state.keeping_a_later_epoch(lambda: self._repeat_last_epoch(last))
        self.generators.restore(saved.opening_random)
        self._start_stream(self._epoch_start(last.pinned))

    def _repeat_last_epoch(self, last: Cursor) -> None:
        latest, random, self._is_used = last.latest, self.generators.snapshot(), bool(last.consumed)
        if latest is not None and latest.consumed == last.consumed:
            self._cut_short = self.dataset_state.restore_between_epochs(
                latest.state, not last.ended, self.generators
            )
        elif last.consumed or last.start is not None:
            self._replay(latest, WorkerState({}, {}, last))
        self.generators.restore(random)

    def _go_to(self, saved: WorkerState) -> str | None:
        """Returns a warning, if there is reason for one."""
        cursor, state, mode = saved.cursor, self.dataset_state, self._config.stream_resume
        if cursor.start is None:  # a second try must find the dataset as it is now
            saved = saved._replace(cursor=cursor._replace(start=self._epoch_start(at_any_cost=True).start))
        trusts_a_state = mode == "state" or (mode == "auto" and not state.support.state_loses_samples)
        if trusts_a_state and cursor.latest is not None:
            return self._go_by_state(cursor.latest, saved)
        if mode == "state" and not self._has_a_state():
            raise (WorkerError if self.is_replacement else RuntimeError)(
                'The stream has no state_dict(), so stream_resume="state" cannot bring it back. Use "auto".'
            )
        if self._replay(None, saved, fails_early=self.is_replacement or mode == "replay"):
            return _UNCHECKED if cursor.checksum is None and mode != "state" else None
        return self._lost("it gave other samples when it was read again", _SEED_IT)

    def _go_by_state(self, latest: DatasetSnapshot, saved: WorkerState) -> str | None:
        """Tries the snapshot that can be checked, then the epoch's start, and then trusts the latest."""
        cursor, state = saved.cursor, self.dataset_state
        origin = latest if cursor.earlier is None else cursor.earlier if cursor.earlier.consumed else None
        if self._replay(origin, saved):
            if self._checks and origin is not None and origin.consumed == cursor.consumed:
                self._untried = saved
            return _LOSES_ITS_BUFFER if state.support.state_loses_samples else None
        if origin is not None and self._replay(None, saved, fails_early=True):
            return None
        is_sound = origin is None and self._holds_an_order_from_entropy(latest, saved)
        self._replay(latest, saved)
        if latest.consumed < cursor.consumed:
            what = "it gave other samples when it was read again from its last state"
            return self._lost(what, "Put its whole order into its state, or pass snapshot_every_n_steps=1.")
        return None if is_sound else _UNCONFIRMED % cursor.consumed

    def _holds_an_order_from_entropy(self, origin: DatasetSnapshot, saved: WorkerState) -> bool:
        """After a replay from the start that differed: the state differs too, and fixes what comes next."""
        replayed = self.dataset_state.take(at_any_cost=True)
        if replayed is not None and is_same(pickle.loads(replayed), pickle.loads(origin.state)):
            return False
        checksums = set()
        for _ in range(2):
            self._load_snapshot(origin, saved)
            self._read_and_drop(self._config.batch_size or 1)
            checksums.add(self.cursor.checksum)
        return len(checksums) == 1

    def _note_stream_error(self, position: int, error: Exception | None) -> None:
        """A lazy stream finds out only at its first sample that a state does not fit it."""
        is_first = self._untried is not None and position == self._untried.cursor.consumed
        try:
            if is_first and isinstance(error, LookupError):
                raise _StateDoesNotFit
            super()._note_stream_error(position, error)
        finally:
            del error

    def _read_batch(self, size: int) -> Any:
        try:
            return super()._read_batch(size)
        except _StateDoesNotFit:
            pass
        saved, self._untried = self._untried, None
        assert saved is not None
        if complaint := self._go_to(saved._replace(cursor=saved.cursor._replace(latest=None))):
            self.found().warnings.append(complaint)
        self.generators.restore(self._opening | saved.random)
        return super()._read_batch(size)

    def _has_a_state(self) -> bool:
        if not self.dataset_state.is_kept():
            self._start_stream(Cursor())  # its iterator may have one
        return self.dataset_state.is_kept()

    def _lost(self, what: str, advice: str) -> str:
        text = f"The stream could not be brought back to where it stopped: {what}."
        if self.is_replacement or self._config.stream_resume == "replay":
            raise (WorkerError if self.is_replacement else RuntimeError)(
                f"{text} To go on could lose or repeat samples. {advice}"
            )
        return (
            f"{text} Unless only their augmentations differ, samples of this epoch are lost or repeated. "
            f"{advice}"
        )

    def _rewind(self, saved: WorkerState) -> None:
        cursor, state = saved.cursor, self.dataset_state
        if self.generators.missing(saved.opening_random):
            self._warm_up(None)
        if cursor.start is not None:
            state.restore_between_epochs(cursor.start.state, cursor.cut_short, self.generators)
        self.generators.restore(saved.opening_random)
        pinned = state.support.pin_order(cursor.pinned, False)
        self._start_stream(Cursor(start=cursor.start, cut_short=cursor.cut_short, pinned=pinned))

    def _warm_up(self, state: bytes | None) -> None:
        """Has the dataset and the collate function make the generators that they make on first use."""
        random = self.generators.snapshot()
        self._start_stream(Cursor(), state)
        self._read_and_drop(self._config.batch_size or 1)
        self.generators.search()
        self.generators.restore(random)

    def _replay(self, origin: DatasetSnapshot | None, saved: WorkerState, fails_early: bool = False) -> bool:
        """Reads up to the cursor, from a snapshot or else from the start. False if that differed."""
        target, self._replayed_from_start = saved.cursor, origin is None
        if origin is None:
            self._rewind(saved)
        else:
            self._load_snapshot(origin, saved)
        first = target.first if fails_early and self._checks else None
        report_at = time.monotonic() + _FIRST_REPORT_S
        while self.cursor.consumed < target.consumed and not self.cursor.ended:
            self._read_and_drop(min(self._config.batch_size or 1, target.consumed - self.cursor.consumed))
            if first is not None and self.cursor.first not in (None, first):
                return False
            if time.monotonic() > report_at:
                report_at = time.monotonic() + _REPORT_EVERY_S
                self._report_progress(target.consumed)
        if target.ended:
            self._read_and_drop(1)
        agrees = None in (target.checksum, self.cursor.checksum) or self.cursor.checksum == target.checksum
        if agrees and self.cursor.consumed == target.consumed:
            self.cursor = target
            return True
        self.cursor = self.cursor._replace(latest=origin, earlier=None)
        return False

    def _load_snapshot(self, origin: DatasetSnapshot, saved: WorkerState) -> None:
        if any(name not in GLOBALS for name in origin.random):
            self._warm_up(origin.state)
        self.generators.restore(saved.opening_random)
        self.dataset_state.support.pin_order(saved.cursor.pinned, False)
        cursor = saved.cursor._replace(consumed=origin.consumed, ended=False, checksum=origin.checksum)
        self._start_stream(cursor, origin.state)
        self.generators.restore(self._opening | origin.random)

    def _read_and_drop(self, size: int) -> None:
        with contextlib.suppress(Exception):  # the program has had this error
            self._read_batch(size)
        self._doing = "starting its stream"

    def _report_progress(self, target: int) -> None:
        done = self.cursor.consumed
        advice = ' With stream_resume="state" its state would be trusted.' if self._keeps_state else ""
        messages.warn(
            f"The stream is being read again up to where it stopped: {done:,} of {target:,} samples "
            f"({done / target:.0%}).{advice}"
        )
