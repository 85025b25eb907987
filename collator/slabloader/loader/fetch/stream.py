"""One process's pass over an IterableDataset, and the cursor from which another process can go on with it.

The cursor holds a checksum of all that was read in this epoch, and the latest snapshot of the stream's state
if it has one. Small batches make thousands of cursors a second, so the usual ones are built as plain tuples.
"""

from typing import Any

from slabloader.introspect.checksum import evidence
from slabloader.introspect.checksum_v2 import checksum_v2
from slabloader.loader.config import Config
from slabloader.loader.fetch.counts import counts_of
from slabloader.loader.fetch.dataset_state import DatasetGenerators, DatasetState
from slabloader.loader.progress import Cursor, DatasetSnapshot, EpochConfig
from slabloader.loader.sampling.randomness import Snapshot, differing
from slabloader.torch_internals import seed_datapipe

# To read the generators would slow tiny batches. Until a stream is seen to draw, they are read this seldom.
_ALWAYS_WATCHED, _WATCHED_EVERY = 4, 16
_FROM_THE_START = DatasetSnapshot(b"", 0, 0, {})


class Stream:
    is_used = False  # The dataset is no longer as a new process would find it.
    cut_short = False  # The last iter() was left before the stream's end.
    takes_snapshots = False

    def __init__(self, config: Config, generators: DatasetGenerators, state: DatasetState) -> None:
        self.config, self.generators, self.state = config, generators, state
        # A worker's state leaves out the generators that are still as they were seeded.
        self.seeded = generators.snapshot() if config.workers else {}
        can_be_needed = not config.is_installed or (config.workers > 0 and config.on_worker_death == "verify")
        self.has_checksum = config.stream_resume in ("auto", "replay") and can_be_needed
        # A stream that does not go by its state is replayed from the epoch's start, and needs no snapshots.
        is_whole = not state.support.state_loses_samples
        self.goes_by_state = config.stream_resume == "state" or (config.stream_resume == "auto" and is_whole)

    def begin(self, epoch: EpochConfig) -> None:
        self.epoch, self.cursor = epoch, Cursor()
        self.drop_iterator()
        self._snapshots, self._draws = 0, True
        self._batches, self._shares_generators = 0, False
        self._counts_before, self._counted_at = dict[str, int](), 0
        if not self.config.workers:  # The dataset has outlasted the last epoch's fetcher.
            self.is_used, self.cut_short = epoch.seed[1] > 0, epoch.after_cut_short

    def drop_iterator(self) -> None:
        self.iterator: Any = None
        self.state.follow(None)

    @property
    def carries_state(self) -> bool:
        """Whether an epoch has to start from the state that the last one left."""
        state = self.state
        return state.is_kept() and not state.support.repeats and self.config.stream_resume != "restart"

    def epoch_start(self, pinned: Any = None) -> Cursor:
        """Returns the cursor from before iter(). `pinned` is the last epoch's, if another process ran it."""
        start = self.state.take(at_any_cost=self.is_used) if self.carries_state else None
        return Cursor(
            start=None if start is None else DatasetSnapshot(start, 0, 0, {}),
            cut_short=self.cut_short,
            pinned=self.state.support.pin_order(pinned, True),
            failure=self.state.failure,
        )

    def open(self, cursor: Cursor, snapshot: bytes | None = None) -> None:
        """Calls iter() on the dataset, which goes on from the snapshot if there is one."""
        config, state = self.config, self.state
        seed_datapipe(config.dataset, self.epoch.datapipe_seed)
        self.cursor, self.iterator, self.is_used = cursor, None, True
        self.opening = self.generators.snapshot()
        self.error_in_generator: tuple[int, str] | None = None  # It has the position and the summary.
        outlasts_the_epoch = config.persistent or not config.workers
        if self.has_checksum and outlasts_the_epoch and not (config.is_installed or state.is_kept()):
            self._counts_before = counts_of(config.dataset, only_increments=True)
        self.iterator = iter(config.dataset) if snapshot is None else state.iterate_from(snapshot)
        state.follow(self.iterator)
        self.takes_snapshots = self.goes_by_state and state.is_kept()

    def add_to_checksum(self, content: Any, is_last_chance: bool) -> bool:
        """Returns False if nothing in it could be read, and the caller has something else to offer."""
        consumed, ended, before, first, *rest = self.cursor
        if before is None:
            return True
        if not self.has_checksum:
            crc = None
        elif (older := self.cursor.older) is not None and consumed <= older[1]:
            crc = checksum_v2(content, before)
        elif (crc := evidence(content, before)) is None and not is_last_chance:
            return False
        self.cursor = tuple.__new__(Cursor, (consumed, ended, crc, first or (consumed, crc), *rest))
        return True

    def before_batch_in_trainer(self) -> DatasetSnapshot | None:
        """The training step may have drawn from the generators. Returns them, if they are watched."""
        consumed, _, crc, _, latest, *_ = self.cursor
        if self._draws and latest and latest.consumed == consumed:
            self.cursor = self.cursor._replace(latest=latest._replace(random=self._drawn()))
        number, self._batches = self._batches, self._batches + 1
        is_watched = self._shares_generators or number < _ALWAYS_WATCHED or not number % _WATCHED_EVERY
        if is_watched and self.has_checksum:
            return DatasetSnapshot(b"", consumed, crc, self.generators.snapshot())
        return None

    def after_batch(self, before: DatasetSnapshot | None) -> None:
        if before is not None:
            self._shares_generators = self._shares_generators or self.generators.snapshot() != before.random
            if self._shares_generators and self.cursor.checksum != before.checksum:
                self.cursor = self.cursor._replace(before_last=before)
        self.cut_short = not self.cursor.ended
        is_for_next_epoch = self.cursor.ended and self.config.persistent
        if self.takes_snapshots and (is_for_next_epoch or self.state.is_due()):
            self.take_snapshot(at_any_cost=is_for_next_epoch)
        cursor = self.cursor
        if cursor.earlier and cursor.latest and cursor.latest.consumed < cursor.consumed:
            self.cursor = cursor._replace(earlier=None)  # The batches since `latest` now confirm it.
        if self._counts_before and (cursor.ended or cursor.consumed >= 2 * self._counted_at):
            # A number that has risen by more than one counts something other than epochs.
            then, now = self._counts_before, counts_of(self.config.dataset, only_increments=True)
            counts = {name: now[name] for name in then if now.get(name) == then[name] + 1}
            self.cursor, self._counted_at = self.cursor._replace(counts=counts or None), cursor.consumed

    def _drawn(self) -> Snapshot:
        return differing(self.generators.snapshot(), self.opening)

    def take_snapshot(self, at_any_cost: bool) -> None:
        consumed, ended, crc, first, latest, earlier, *rest = self.cursor
        if not (consumed and self.takes_snapshots):
            return
        if (state := self.state.take(at_any_cost)) is None:
            if self.state.failure is not None:
                self.cursor = self.cursor._replace(failure=self.state.failure)
            return
        random, self._snapshots = Snapshot(), self._snapshots + 1
        if self._draws or at_any_cost or not self._snapshots % _WATCHED_EVERY:
            self.generators.note_batch()
            random = self._drawn()
            self._draws = bool(random)
        if not self.has_checksum or self.state.support.state_is_exact:
            earlier = None
        elif latest is None or latest.consumed < consumed:
            earlier = latest or _FROM_THE_START
        latest = tuple.__new__(DatasetSnapshot, (state, consumed, crc, random))
        self.cursor = tuple.__new__(Cursor, (consumed, ended, crc, first, latest, earlier, *rest))
