"""Brings a stream to where another process had it, and raises unless that is confirmed.

A replay starts from a snapshot of the stream's state, or else from the start of the epoch, and reads up to
the cursor. Each batch is made whole, so that it draws the same random numbers. The checksum at the end must
be that of the delivered batches. All of this is over before the first new sample is read.

A worker that has delivered nothing in this epoch has no batches to compare. If it ran the last epoch, that
one is replayed, since a stream may count its epochs. Otherwise stream_rehearsal.py tests the stream's start.
"""

import pickle
import time
from collections.abc import Callable
from typing import NoReturn

import slabwatch
from slabloader import messages
from slabloader.loader.fetch.counts import counts_of, lost_count
from slabloader.loader.fetch.plain_reader import PlainReader
from slabloader.loader.fetch.stream import Stream
from slabloader.loader.fetch.stream_rehearsal import first_sample_repeats
from slabloader.loader.progress import Cursor, DatasetSnapshot, WorkerState
from slabloader.loader.sampling.randomness import GLOBALS
from slabloader.loader.sampling.stateful import attribute

_FIRST_REPORT_S, _REPORT_EVERY_S = 5.0, 30.0

_DIFFERS = "it gave other samples when it was read again"
_LAST_EPOCH_DIFFERS = "its last epoch gave other samples when it was read again"
_NO_EVIDENCE = "there is no checksum of the delivered samples to compare with"
_START_DIFFERS = "its worker died before its first batch, and it does not begin with the same sample twice"
_NO_STATE = 'The stream has no state_dict(), so stream_resume="state" cannot bring it back. Use "auto".'


class Unconfirmed(Exception):
    """Its text is for the user. The fetcher raises that as the right kind of error."""


class Replay:
    """It serves one take-over. `skip` makes a batch of a given size, and drops it."""

    began_at_the_start = False

    def __init__(
        self, stream: Stream, skip: Callable[[int], None], reader: PlainReader, is_replacement: bool
    ) -> None:
        self._stream, self._skip, self._reader, self._is_replacement = stream, skip, reader, is_replacement
        self._config, self._generators, self._state = stream.config, stream.generators, stream.state
        self._support, self._size = stream.state.support, stream.config.batch_size or 1
        is_asked_to_trust = is_replacement and stream.config.on_worker_death == "replace"
        self._is_trusted = is_asked_to_trust or not stream.has_checksum

    def must_keep_up(self) -> bool:
        """Whether a resumed worker has to replay an epoch from which it owes no batch.

        The other workers replay theirs. If the stream counts its epochs, this one would fall behind them.
        """
        is_resumed = self._stream.epoch.is_resumed and not self._is_replacement
        return is_resumed and not (self._is_trusted or self._state.is_kept() or self._support.repeats)

    def take_over(self, saved: WorkerState) -> None:
        """Leaves the stream open, just before the first sample that the other process did not deliver."""
        stream, cursor = self._stream, saved.cursor
        if self._is_replacement and self._support.workers_meet:
            raise Unconfirmed(
                "The stream's workers begin each epoch together, so a new one cannot join the others. "
                f"Start again from a checkpoint of {self._support.own_loader}."
            )
        if cursor.consumed and self._config.stream_resume == "restart":
            self._generators.restore(saved.random)  # Otherwise it would draw the same samples again.
            stream.open(stream.epoch_start()._replace(consumed=cursor.consumed, checksum=None))
        elif cursor.consumed or cursor.ended:
            self._go_to(saved, _DIFFERS)
            self._generators.restore(stream.opening | saved.random)
        elif cursor.start is None and cursor.pinned is None:  # Nothing is known of this epoch's start.
            self._follow_last_epoch(saved)
        else:
            self._open_at_start(saved)

    def _follow_last_epoch(self, saved: WorkerState) -> None:
        """Leaves the dataset as the last epoch left the other process's copy, and begins the next."""
        stream, last = self._stream, saved.cursor.previous or Cursor()
        must_prove = self._is_replacement and not (self._is_trusted or self._support.repeats)
        # A stream that is told its epoch does not count it, and may have been told a later one by now.
        may_count = self._support.own_loader or not attribute(self._config.dataset, "set_epoch")
        if last.opening is not None and (must_prove or (may_count and self.must_keep_up())):
            self._go_to(WorkerState({}, stream.seeded | last.opening, last), _LAST_EPOCH_DIFFERS)
            stream.drop_iterator()
            must_prove = False
        else:
            if last.opening is None and may_count and not self._is_replacement:
                self._require_counts(last.counts or {})
            if self._generators.missing(saved.opening_random):
                self._warm_up(None)
            stream.is_used |= bool(last.consumed)
            if stream.carries_state:
                self._state.keeping_a_later_epoch(lambda: self._restore_end_of(last))
        stream.cut_short = not last.ended if last.consumed else last.cut_short
        self._generators.restore(saved.opening_random)
        cursor = stream.epoch_start(last.pinned)
        if must_prove and not first_sample_repeats(stream, cursor.pinned, self._reader):
            self._refuse(_START_DIFFERS)
        stream.open(cursor)

    def _require_counts(self, counts: dict[str, int]) -> None:
        """A state from between two epochs has no batch to compare, so the stream's counts must be equal."""
        now = counts_of(self._config.dataset) if counts else {}
        for name, saved in counts.items():
            if now.get(name, saved) != saved and not (self._is_trusted or self._support.repeats):
                trust = 'If its order does not depend on that, pass stream_resume="restart".'
                raise Unconfirmed(f"{lost_count('stream', name, saved)} {trust}")

    def _restore_end_of(self, last: Cursor) -> None:
        """Gives the dataset the state that the last epoch left. Nothing of that epoch is compared."""
        latest, random = last.latest, self._generators.snapshot()
        if latest is not None and latest.consumed == last.consumed:
            self._state.restore_between_epochs(
                pickle.loads(latest.state)[0], not last.ended, self._generators
            )
        elif last.consumed or last.start is not None:
            opening = self._stream.seeded | last.opening if last.opening else {}
            self._read_up_to(WorkerState({}, opening, last), latest, compares=False)
        self._generators.restore(random)

    def _go_to(self, saved: WorkerState, difference: str) -> None:
        """Chooses where to read from, and reads up to the cursor. A refusal gives `difference` as cause."""
        cursor, mode = saved.cursor, self._config.stream_resume
        origin = cursor.latest if self._stream.goes_by_state else None
        # Version 1 of the state has no checksum, and must still load. "replay" asks for no more than that.
        is_of_version_1 = not self._is_replacement and cursor.older is not None and cursor.older[0] == 1
        is_excused = mode == "replay" or is_of_version_1 or (origin and self._support.state_is_exact)
        if cursor.checksum is None and not (self._is_trusted or is_excused):
            self._refuse(_NO_EVIDENCE)
        if mode == "state" and origin is None and not self._state.is_kept():
            self._stream.open(Cursor())  # Its iterator may have a state.
            if not self._state.is_kept():
                raise Unconfirmed(_NO_STATE)
        if origin is not None and cursor.earlier is not None and not self._is_trusted:
            # No batch has followed the latest snapshot, so a replay from there would compare nothing.
            origin = cursor.earlier if cursor.earlier.consumed else None
        compares = cursor.checksum is not None and not self._is_trusted
        if cursor.start is None and compares:  # A replay from the start must find the dataset as it is now.
            self._stream.is_used = True
            saved = saved._replace(cursor=cursor._replace(start=self._stream.epoch_start().start))
        if origin is not None and (self._read_up_to(saved, origin, compares) or self._is_trusted):
            return
        # Ordinary states often lag by a sample, or lack a buffer or the seed of a shuffle. Nothing shows that
        # before they are tried, so the start of the epoch is the second and last origin.
        if not self._read_up_to(saved, None, compares) and not self._is_trusted:
            self._refuse(difference)

    def _read_up_to(self, saved: WorkerState, origin: DatasetSnapshot | None, compares: bool) -> bool:
        """Reads up to the saved cursor, from a snapshot or else from the start, and says if it arrived."""
        stream, target, self.began_at_the_start = self._stream, saved.cursor, origin is None
        if origin is None:
            self._open_at_start(saved)
        else:
            self._open_at(origin, saved)
        report_at, last = time.monotonic() + _FIRST_REPORT_S, target.before_last
        while not stream.cursor.ended and (done := stream.cursor.consumed) < target.consumed + target.ended:
            if last is not None and done == last.consumed:  # See Cursor.before_last.
                self._generators.restore(last.random)
                stream.cursor = stream.cursor._replace(checksum=last.checksum)
            self._skip(self._size if target.ended else min(self._size, target.consumed - done))
            slabwatch.heartbeat()
            if compares and last is None and stream.cursor.first not in (None, target.first):
                return False
            if time.monotonic() > report_at:
                report_at, done = time.monotonic() + _REPORT_EVERY_S, stream.cursor.consumed
                messages.warn(
                    f"The stream is being read again up to where it stopped: {done:,} of {target.consumed:,} "
                    f"samples ({done / max(target.consumed, 1):.0%})."
                )
        differs = compares and stream.cursor.checksum != target.checksum
        if differs or stream.cursor.consumed != target.consumed:
            return False
        stream.cursor = target._replace(opening=None)
        return True

    def _open_at_start(self, saved: WorkerState) -> None:
        cursor = saved.cursor
        if self._generators.missing(saved.opening_random):
            self._warm_up(None)
        if cursor.start is not None:
            own, _ = pickle.loads(cursor.start.state)
            self._state.restore_between_epochs(own, cursor.cut_short, self._generators)
        self._generators.restore(saved.opening_random)
        pinned = self._support.pin_order(cursor.pinned, False)
        self._stream.open(
            Cursor(start=cursor.start, cut_short=cursor.cut_short, pinned=pinned, older=cursor.older)
        )

    def _open_at(self, origin: DatasetSnapshot, saved: WorkerState) -> None:
        if any(name not in GLOBALS for name in origin.random):
            self._warm_up(origin.state)
        self._generators.restore(saved.opening_random)
        self._support.pin_order(saved.cursor.pinned, False)
        cursor = saved.cursor._replace(consumed=origin.consumed, ended=False, checksum=origin.checksum)
        self._stream.open(cursor, origin.state)
        self._generators.restore(self._stream.opening | origin.random)

    def _warm_up(self, state: bytes | None) -> None:
        """Has the dataset and the collate function make the generators that they make on first use."""
        random = self._generators.snapshot()
        self._stream.open(Cursor(), state)
        self._skip(self._size)
        self._generators.search()
        self._generators.restore(random)

    def _refuse(self, reason: str) -> NoReturn:
        if self._support.own_loader is not None:
            ways = [f"To resume it, use {self._support.own_loader}."]
        elif reason is _NO_EVIDENCE:
            ways = ['To have it read again unchecked, pass stream_resume="replay".']
        elif self._config.is_installed:
            ways = ["Seed its shuffles and augmentations."]
        else:
            ways = [
                "Seed its shuffles and augmentations, or give it a state_dict() that holds its order or its "
                "seed, and any count of epochs."
            ]
        if self._is_replacement:
            ways.append(
                'To take a new worker on trust, pass on_worker_death="replace", or to slabloader run '
                "--on-worker-death replace."
            )
        elif self._state.is_kept():
            ways.append('To take its state on trust, pass stream_resume="state".')
        if not self._config.is_installed:
            ways.append('To begin afresh, as suits an endless random stream, pass stream_resume="restart".')
        raise Unconfirmed(
            f"The stream could not be brought back to where it stopped: {reason}. To go on could lose or "
            f"repeat samples. {' '.join(ways)}"
        )
