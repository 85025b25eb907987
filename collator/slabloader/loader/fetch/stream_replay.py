"""Brings a stream to where another process had it, and raises unless that is confirmed.

The way there is a snapshot of its state, or the epoch's start, and then a replay of the batches since.
The replay makes each batch whole, so that it draws the same random numbers, and its checksum must be that
of the batches that were delivered.

A worker that has delivered nothing in this epoch has no such batches. If it ran the last epoch, that one is
replayed, since a stream may count its epochs. Otherwise see stream_rehearsal.py.
"""

import pickle
import time
from typing import Any, NoReturn

import slabwatch
from slabloader import messages
from slabloader.errors import WorkerError, is_from_a_handler
from slabloader.loader.fetch.counts import counts_of, starts_over
from slabloader.loader.fetch.stream_fetcher import StreamFetcher
from slabloader.loader.fetch.stream_rehearsal import first_sample_repeats
from slabloader.loader.progress import START, Cursor, DatasetSnapshot, WorkerState
from slabloader.loader.sampling.randomness import GLOBALS
from slabloader.loader.sampling.stateful import attribute, is_same

_FIRST_REPORT_S, _REPORT_EVERY_S = 5.0, 30.0

_DIFFERS = "it gave other samples when it was read again"
_LAST_EPOCH_DIFFERS = "its last epoch gave other samples when it was read again"
_NO_EVIDENCE = "there is no checksum of the delivered samples to compare with"
_START_DIFFERS = "its worker died before its first batch, and it does not begin with the same sample twice"
_LOSES_ITS_BUFFER = (
    'A shuffled stream leaves its buffer out of its state, so stream_resume="state" loses rows.'
)


class _StateDoesNotFit(Exception):
    pass


class ReplayingStreamFetcher(StreamFetcher):
    _untried: WorkerState | None = None  # It was loaded with no replay, in this epoch.
    _replayed_from_start = False
    _refusal: str | None = None  # It holds for later epochs too, since the dataset may be in any state.

    def can_be_replaced(self, is_new: bool) -> bool:
        """To read it again is no use if that is what has filled a new worker's memory."""
        if self.dataset_state.support.workers_meet:
            return False
        if self.cursor.ended or self._config.stream_resume == "restart":
            return True
        if is_new and self._replayed_from_start:
            return False
        self.take_snapshot()
        has_its_state = self.cursor.latest is not None and self.cursor.latest.consumed == self.cursor.consumed
        return has_its_state or self._config.stream_resume == "replay" or self.dataset_state.support.repeats

    @property
    def _is_trusted(self) -> bool:
        return not self._checks or (self.is_replacement and self._config.on_worker_death == "replace")

    def _open(self) -> None:
        saved, self._untried = self.pending, None
        if self._refusal is not None:
            self._raise(self._refusal)
        if saved is None and not self.is_replacement:
            return super()._open()
        saved = saved or START
        if saved.cursor.had_ended:
            self.pending = saved = saved._replace(cursor=saved.cursor._replace(ended=True, had_ended=False))
        cursor, diagnostics = saved.cursor, self.diagnostics
        if cursor.ended and not (self._config.persistent and self._must_keep_up_with_others()):
            self.cursor = cursor  # It stays pending, for the next epoch.
            return
        if self.is_replacement and self.dataset_state.support.workers_meet:
            self._raise(
                "The stream's workers begin each epoch together, so a new one cannot join the others. "
                f"Start again from a checkpoint of {self.dataset_state.support.own_loader}."
            )
        self.pending = None
        if cursor.consumed and self._config.stream_resume == "restart":
            self.generators.restore(saved.random)  # or it would draw the same samples again
            self._start_stream(self._epoch_start()._replace(consumed=cursor.consumed, checksum=None))
        elif cursor.consumed or cursor.ended:
            self._go_to(saved, _DIFFERS)
            self.generators.restore(self._opening | saved.random)
        elif cursor.start is None and cursor.pinned is None:
            self._follow_last_epoch(saved)
        else:
            self._rewind(saved)
        self.diagnostics, self.is_replacement = diagnostics, False  # Those of a replay were reported before.
        if self._config.stream_resume == "state" and self.dataset_state.support.state_loses_samples:
            self.found().warnings.append(_LOSES_ITS_BUFFER)
        self._require_generators(saved.random)

    def _must_keep_up_with_others(self) -> bool:
        """In mid-epoch the other workers replay, so a count of epochs that has no state moves in them."""
        state = self.dataset_state
        is_resumed = self._epoch.is_resumed and not self.is_replacement
        return is_resumed and not (self._is_trusted or state.is_kept() or state.support.repeats)

    def _follow_last_epoch(self, saved: WorkerState) -> None:
        """Leaves the dataset as that epoch left the other process's, and begins the next."""
        last, state = saved.cursor.previous or Cursor(), self.dataset_state
        must_prove = self.is_replacement and not (self._is_trusted or state.support.repeats)
        # One that is told its epoch does not count it, and may have been told a later one by now.
        may_count = state.support.own_loader or not attribute(self._config.dataset, "set_epoch")
        if last.opening is not None and (must_prove or (may_count and self._must_keep_up_with_others())):
            opening = self._seeded | last.opening
            self._go_to(WorkerState({}, opening, last), _LAST_EPOCH_DIFFERS)
            self._iterator, self._untried, must_prove = None, None, False
            state.follow(None)
        else:
            if last.counts and last.opening is None and may_count and not self.is_replacement:
                self._require_counts(last.counts)
            if self.generators.missing(saved.opening_random):
                self._warm_up(None)
            if state.is_kept() and not state.support.repeats and self._config.stream_resume != "restart":
                state.keeping_a_later_epoch(lambda: self._repeat_last_epoch(last))
        self._cut_short = not last.ended if last.consumed else last.cut_short
        self.generators.restore(saved.opening_random)
        cursor = self._epoch_start(last.pinned)
        if must_prove and not first_sample_repeats(self._config.dataset, self.generators, self.reader):
            self._refuse(_START_DIFFERS)
        self._start_stream(cursor)

    def _require_counts(self, counts: dict[str, int]) -> None:
        """For the first epoch after a state that was saved between two."""
        now = counts_of(self._config.dataset)
        for name, saved in counts.items():
            if now.get(name, saved) != saved and not (self._is_trusted or self.dataset_state.support.repeats):
                trust = 'If its order does not depend on that, pass stream_resume="restart".'
                self._raise(f"{starts_over('stream', name, saved)} {trust}")

    def _repeat_last_epoch(self, last: Cursor) -> None:
        latest, random, self._is_used = last.latest, self.generators.snapshot(), bool(last.consumed)
        if latest is not None and latest.consumed == last.consumed:
            self._cut_short = self.dataset_state.restore_between_epochs(
                latest.state, not last.ended, self.generators
            )
        elif last.consumed or last.start is not None:
            opening = self._seeded | last.opening if last.opening else {}
            # Only its state is wanted, so other random numbers do no harm.
            self._replay(latest, WorkerState({}, opening, last), fails_early=False)
        self.generators.restore(random)

    def _go_to(self, saved: WorkerState, difference: str) -> None:
        """By its state if it has one that may be whole. If that is not confirmed, from the epoch's start."""
        cursor, state, mode = saved.cursor, self.dataset_state, self._config.stream_resume
        by_state = mode == "state" or (mode == "auto" and not state.support.state_loses_samples)
        origin = latest = cursor.latest if by_state else None
        is_known = (latest is not None and state.support.state_is_exact) or self._is_trusted
        if cursor.checksum is None and not is_known and not self._goes_unchecked(cursor):
            self._refuse(_NO_EVIDENCE)
        if mode == "state" and latest is None and not self._has_a_state():
            self._raise(
                'The stream has no state_dict(), so stream_resume="state" cannot bring it back. Use "auto".'
            )
        if cursor.start is None:  # A second try must find the dataset as it is now.
            saved = saved._replace(cursor=cursor._replace(start=self._epoch_start(at_any_cost=True).start))
        if latest is not None and cursor.earlier is not None and not self._is_trusted:
            origin = cursor.earlier if cursor.earlier.consumed else None
        if origin is not None and self._replay(origin, saved):
            self._untried = saved if self._checks and origin.consumed == cursor.consumed else None
        elif not self._replay(None, saved):
            if not (origin is None and latest is not None and self._holds_its_order(latest, saved)):
                self._refuse(difference)
            if not self._replay(latest, saved):
                self._refuse(difference)

    def _goes_unchecked(self, cursor: Cursor) -> bool:
        """Version 1 of the state has no checksum, and must still load. "replay" asks for no more."""
        if self._config.stream_resume == "replay":
            return True
        return not self.is_replacement and cursor.older is not None and cursor.older[0] == 1

    def _holds_its_order(self, origin: DatasetSnapshot, saved: WorkerState) -> bool:
        """For an order from entropy, with no earlier state: this one is another, and fixes what follows."""
        self._replay(None, saved, fails_early=False)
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
        self._go_to(saved._replace(cursor=saved.cursor._replace(latest=None)), _DIFFERS)
        self.generators.restore(self._opening | saved.random)
        return super()._read_batch(size)

    def _has_a_state(self) -> bool:
        if not self.dataset_state.is_kept():
            self._start_stream(Cursor())  # its iterator may have one
        return self.dataset_state.is_kept()

    def _refuse(self, reason: str) -> NoReturn:
        state, ways = self.dataset_state, []
        if state.support.own_loader is not None:
            ways.append(f"To resume it, use {state.support.own_loader}.")
        elif reason is _NO_EVIDENCE:
            ways.append('To have it read again unchecked, pass stream_resume="replay".')
        elif self._config.is_installed:
            ways.append("Seed its shuffles and augmentations.")
        else:
            ways.append(
                "Seed its shuffles and augmentations, or give it a state_dict() that holds its order or its "
                "seed, and any count of epochs."
            )
        if self.is_replacement:
            ways.append(
                'To take a new worker on trust, pass on_worker_death="replace", or to slabloader run '
                "--on-worker-death replace."
            )
        elif state.is_kept():
            ways.append('To take its state on trust, pass stream_resume="state".')
        if not self._config.is_installed:
            ways.append('To begin afresh, as suits an endless random stream, pass stream_resume="restart".')
        self._raise(
            f"The stream could not be brought back to where it stopped: {reason}. To go on could lose or "
            f"repeat samples. {' '.join(ways)}"
        )

    def _raise(self, text: str) -> NoReturn:
        self._refusal, self._doing = text, "starting its stream"
        self.cursor = self.cursor._replace(ended=True)
        raise (WorkerError if self.is_replacement else RuntimeError)(text)

    def _rewind(self, saved: WorkerState) -> None:
        cursor, state = saved.cursor, self.dataset_state
        if self.generators.missing(saved.opening_random):
            self._warm_up(None)
        if cursor.start is not None:
            state.restore_between_epochs(cursor.start.state, cursor.cut_short, self.generators)
        self.generators.restore(saved.opening_random)
        pinned = state.support.pin_order(cursor.pinned, False)
        self._start_stream(
            Cursor(start=cursor.start, cut_short=cursor.cut_short, pinned=pinned, older=cursor.older)
        )

    def _warm_up(self, state: bytes | None) -> None:
        """Has the dataset and the collate function make the generators that they make on first use."""
        random = self.generators.snapshot()
        self._start_stream(Cursor(), state)
        self._read_and_drop(self._config.batch_size or 1)
        self.generators.search()
        self.generators.restore(random)

    def _replay(self, origin: DatasetSnapshot | None, saved: WorkerState, fails_early: bool = True) -> bool:
        """Reads up to the cursor, from a snapshot or else from the start. False if that differed."""
        target, self._replayed_from_start = saved.cursor, origin is None
        if origin is None:
            self._rewind(saved)
        else:
            self._load_snapshot(origin, saved)
        compares, size = target.checksum is not None and not self._is_trusted, self._config.batch_size or 1
        report_at, last = time.monotonic() + _FIRST_REPORT_S, target.before_last
        while not self.cursor.ended and self.cursor.consumed < target.consumed + target.ended:
            if last is not None and self.cursor.consumed == last.consumed:
                self.generators.restore(last.random)
                self.cursor = self.cursor._replace(checksum=last.checksum)
            self._read_and_drop(size if target.ended else min(size, target.consumed - self.cursor.consumed))
            slabwatch.heartbeat()
            if compares and fails_early and last is None and self.cursor.first not in (None, target.first):
                return False
            if time.monotonic() > report_at:
                report_at = time.monotonic() + _REPORT_EVERY_S
                self._report_progress(target.consumed)
        is_there = self.cursor.consumed == target.consumed
        if not self._is_trusted and (not is_there or (compares and self.cursor.checksum != target.checksum)):
            return False
        if is_there:
            self.cursor = target._replace(opening=None)
        return True

    def _load_snapshot(self, origin: DatasetSnapshot, saved: WorkerState) -> None:
        if any(name not in GLOBALS for name in origin.random):
            self._warm_up(origin.state)
        self.generators.restore(saved.opening_random)
        self.dataset_state.support.pin_order(saved.cursor.pinned, False)
        cursor = saved.cursor._replace(consumed=origin.consumed, ended=False, checksum=origin.checksum)
        self._start_stream(cursor, origin.state)
        self.generators.restore(self._opening | origin.random)

    def _read_and_drop(self, size: int) -> None:
        try:
            self._read_batch(size)
        except Exception as error:  # The program has had this error.
            if is_from_a_handler(error):
                raise
        self._doing = "starting its stream"

    def _report_progress(self, target: int) -> None:
        done = self.cursor.consumed
        messages.warn(
            f"The stream is being read again up to where it stopped: {done:,} of {target:,} samples "
            f"({done / max(target, 1):.0%})."
        )
