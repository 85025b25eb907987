"""One pass over the data: how it began, how far it has come, and the records that its parts exchange."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.report.bad_samples import BadSampleLog, BadSampleRecord, Limit
from slabloader.loader.sampling.index_sources import IndexSource
from slabloader.loader.sampling.order import EpochStart, Order
from slabloader.loader.sampling.randomness import Snapshot
from slabloader.loader.sampling.seeds import Place, Seeds

_new = tuple.__new__  # It costs a third of calling a named tuple.


class Outcome(enum.Enum):
    """What came of loading one batch."""

    BATCH = 0
    ERROR = 1
    BAD_START = 2  # The worker met an error while starting, and gives it for every batch.
    DROPPED = 3  # Every sample was bad.
    GAVE_UP = 4  # No good sample was found to replace a bad one.
    ENDED = 5  # This worker's stream has ended.


class EpochConfig(NamedTuple):
    """What a fetcher is told about an epoch."""

    seed: tuple[int, int]  # These are the base seed and the epoch's number.
    limit: Limit
    datapipe_seed: int | None
    after_cut_short: bool  # The epoch before this one was left before its end.
    is_resumed: bool  # A loaded state says that some of its batches were delivered.


class Once(str):
    """A warning that each worker of each epoch would give again, and that a loader gives once."""


class Diagnostics(NamedTuple):
    """What the user must hear about a batch. Most batches have none."""

    bad: list[BadSampleRecord]
    fallbacks: list[tuple[str, str]]
    warnings: list[str]
    evidence: list[Any]  # The dataset checks weigh it in the trainer.
    # Each part of the work whose steps have changed, and for each step the reason why it is not fast.
    fast_samples: list[tuple[str, list[tuple[str, str | None]]]]
    amounts: list[tuple[Any, float]]  # Each is added to the entry of Stats.amounts under its key.
    spans: list[
        tuple[int, int, float, float]
    ]  # These are a pid, a batch's number, and when it began and ended.


class DatasetSnapshot(NamedTuple):
    """A dataset as it was between two batches."""

    state: bytes  # This is a pickle of the dataset's state_dict and its iterator's.
    consumed: int  # A stream had given this many samples by then.
    checksum: int | None  # Its batches had this checksum by then.
    random: Snapshot  # A stream's snapshot leaves out the generators that have not moved since iter().


class Cursor(NamedTuple):
    """Where one worker's dataset is, and what it takes to bring another copy of it there.

    Another process loads a snapshot, or starts with the epoch, and reads on until it has consumed as much.
    Its checksum must then be equal. A map-style dataset uses only `latest`, `since` and `failure`, and only
    if it has a state_dict. States store these fields by name, so the names stay.
    """

    consumed: int = 0  # The stream has given this many samples in this epoch, bad ones included.
    ended: bool = False
    checksum: int | None = 0  # It covers all this epoch's batches. None means that nothing can be compared.
    # These were `consumed` and `checksum` after the first batch, so that a wrong replay can stop early.
    first: tuple[int, int | None] | None = None
    latest: DatasetSnapshot | None = None
    # A snapshot is confirmed by reading on from it. So until a batch has followed `latest`, the snapshot
    # before it is kept here. One with nothing consumed means that the replay starts with the epoch.
    earlier: DatasetSnapshot | None = None
    start: DatasetSnapshot | None = None  # The stream was in this state before iter().
    cut_short: bool = False  # `start` was taken after an epoch that was left before the stream's end.
    pinned: Any = None  # These are the seeds of a library's shuffles. See StreamSupport.pin_order.
    previous: "Cursor | None" = None  # The last epoch's cursor is kept until this epoch's stream is open.
    # A map-style dataset has loaded these batches after `latest`. Each has its number and its indices.
    since: tuple[tuple[int, Any], ...] | None = None
    # A `previous` cursor has these generators, as its epoch's iter() found them, if it may be replayed.
    opening: Snapshot | None = None
    # A state of an older format has another kind of checksum. This is that format's version, and the count
    # of samples up to which a replay has to use that kind.
    older: tuple[int, int] | None = None
    # A worker whose stream has ended gets no task. After a resume it may need one, in which to replay its
    # stream. So `ended` is then cleared, and this remembers it until that worker has answered.
    had_ended: bool = False
    # With no workers, the training step may draw from the stream's generators. A replay can then repeat only
    # the last batch's draws. This snapshot has the generators from before that batch, and no state.
    before_last: DatasetSnapshot | None = None
    failure: str | None = None  # The dataset's state_dict() raised this, so its state is lost.
    # These attributes of the stream rose by one in this epoch, so they may count epochs. See counts.py.
    counts: dict[str, int] | None = None

    def lost_state(self) -> str | None:
        """Returns the failure, unless that only says that the dataset has no state."""
        return None if (self.failure or "").startswith("NotImplementedError") else self.failure


class WorkerState(NamedTuple):
    """What another process needs to go on for a worker. It lacks generators that are still as seeded."""

    random: Snapshot
    opening_random: Snapshot  # These are the generators as they were just before the stream's iter().
    cursor: Cursor

    def for_next_epoch(self) -> "WorkerState":
        cursor = self.cursor
        if cursor.previous is None and cursor.since is None and cursor != START.cursor:
            cursor = Cursor(previous=cursor._replace(opening=self.opening_random))
        return WorkerState(self.random, self.random, cursor)


START = WorkerState({}, {}, Cursor())


class Progress(NamedTuple):
    """What has been delivered. It is replaced whole, so an interrupt never sees half a step."""

    frontier: int  # Every batch numbered below this has been delivered, except for the gaps.
    gaps: tuple[int, ...]  # With in_order=False, later batches have overtaken these.
    samples: int
    bad_samples: int
    turn: int  # This worker's batch comes next.
    workers: tuple[WorkerState, ...]

    @property
    def batches(self) -> int:
        return self.frontier - len(self.gaps)

    def undelivered(self, nth: int) -> int:
        """Returns the number of the first, second or later batch that is still to come, counting from 0."""
        return self.gaps[nth] if nth < len(self.gaps) else self.batches + nth

    def after(self, number: int, samples: int, worker: int, state: WorkerState | None) -> "Progress":
        frontier, gaps, total, bad_samples, _, workers = self[:]  # A plain tuple unpacks far quicker.
        if number == frontier:
            frontier += 1
        elif number > frontier:
            frontier, gaps = number + 1, (*gaps, *range(frontier, number))
        else:
            gaps = tuple([gap for gap in gaps if gap != number])
        if state is not None and state is not workers[worker]:
            workers = (*workers[:worker], state, *workers[worker + 1 :])
        return _new(
            Progress, (frontier, gaps, total + samples, bad_samples, (worker + 1) % len(workers), workers)
        )


class Failure(NamedTuple):
    """A batch that raised. Until the program asks for the next one, a saved state is from before it."""

    before: Progress
    after: Progress
    random: Snapshot  # With no workers, these are the generators from before the batch.


class Epoch:
    """One pass over the data. It outlives its iterator, so that it can still be saved."""

    def __init__(
        self, config: Config, order: Order, start: EpochStart, source: IndexSource, progress: Progress
    ) -> None:
        self.config, self.order, self.start, self.source = config, order, start, source
        # A framework may hold two batches that it has not trained on. So the progress is also kept as it was
        # one batch ago and two batches ago.
        self.progress = self.previous = self.earlier = progress
        self._failure: Failure | None = None
        self.finished = False
        self.key = order.key(start)
        self.resumed_at = progress.batches or None
        self.resumed_from: Any = None  # The Runtime applies this Saved again if the pass was only a look.
        self.executor: Callable[[], Any] = lambda: None  # The reference is weak, and dies with the iterator.
        self.was_overtaken = False  # A later iter() has begun, and has moved the sampler.
        # The rest is for a loader with no workers.
        self.dataset_lacks_state = False  # A loaded state reaches the dataset only with the first batch.
        self.is_loading = False  # The dataset is then ahead of the progress.
        self.fetcher: Callable[[], Any] = lambda: None  # The reference is weak.
        # These are the generators from before the batch in hand, in case it has to be made again.
        self.before_unfinished_batch: Snapshot | None = None
        length = None if config.on_error == "raise" else order.samples_per_epoch()
        self.bad_samples = BadSampleLog(config, Limit(config.max_bad_fraction, length))

    def place(self, number: int) -> Place:
        """Only an Order that `has_places` can tell this."""
        return Place(self.key, self.source.position(number))

    def epoch_config(self) -> EpochConfig:
        start = self.start
        return EpochConfig(
            (start.base_seed, start.number),
            self.bad_samples.limit,
            start.datapipe_seed,
            start.after_cut_short,
            self.resumed_at is not None,
        )

    @property
    def taken(self) -> int:
        """Counts the batches that its own iterator has delivered, and so none from before a resume."""
        return self.progress.batches - (self.resumed_at or 0)

    @property
    def is_cut_short(self) -> bool:
        """Whether it has left the sampler, or the trainer's stream, before its end."""
        source, cursor = self.source, self.progress.workers[0].cursor
        if self.config.is_stream:
            return not cursor.ended if cursor.consumed else cursor.cut_short
        return not source.exhausted if source.drawn or source.is_drawing else self.start.after_cut_short

    def fatal_error(self, after: Progress, outcome: Outcome | None) -> Exception | None:
        """Returns the error with which a batch's bad samples end the epoch, if they do."""
        log = self.bad_samples
        if excess := log.excess(after.bad_samples, log.seen(after.samples, after.bad_samples)):
            return excess
        if outcome is Outcome.GAVE_UP:
            return log.no_replacement()
        return log.stranded_ranks() if outcome is Outcome.DROPPED and messages.is_distributed() else None

    def note_failure(self, before: Progress, after: Progress) -> None:
        """Records a batch that raises. It counts only while `after` is the progress."""
        self._failure = Failure(before, after, self.before_unfinished_batch or {})

    @property
    def failure(self) -> Failure | None:
        return self._failure if self._failure and self._failure.after is self.progress else None

    @property
    def is_over(self) -> bool:
        """An epoch that ended in a failure is not over, since a resume goes on with it."""
        return self.finished and not self.failure

    def finish(self, check: bool) -> None:
        """With `check` the data has ended, and this raises if too many samples of it were bad."""
        self.finished, self._failure = True, None if check else self._failure
        log, count = self.bad_samples, self.progress.bad_samples
        log.sum_up(count)
        consumed = sum(worker.cursor.consumed for worker in self.progress.workers)  # drop_last hides some.
        seen = max(consumed, log.seen(self.progress.samples, count))
        if check and not self.order.knows_length and (excess := log.excess(count, seen, ended=True)):
            # A resume does not read those samples again, so repairing them could never get it past this.
            self.earlier, self.previous, self.progress = (
                each._replace(bad_samples=0) for each in (self.earlier, self.previous, self.progress)
            )
            self.note_failure(self.progress, self.progress)
            try:
                raise excess
            finally:
                del excess


class Carryover(NamedTuple):
    """What an epoch takes over from the last one."""

    number: int = 0
    base_seed: int | None = None  # Only persistent workers keep it.
    workers: tuple[WorkerState, ...] = ()
    cut_short: bool = False
    seeds: Seeds | None = None


def begin_epoch(config: Config, order: Order, carryover: Carryover) -> Epoch:
    start = EpochStart(carryover.number, carryover.cut_short)
    source = order.begin(start, carryover.base_seed, carryover.seeds)
    workers = tuple(each.for_next_epoch() for each in carryover.workers) or (START,) * max(config.workers, 1)
    if order.has_places:  # Workers have no state of their own then, so one entry stands for all.
        workers = (START,)
    return Epoch(config, order, start, source, Progress(0, (), 0, 0, 0, workers))
