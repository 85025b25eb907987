"""One pass over the data: how it began, how far it has come, and the records that its parts exchange."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.report.bad_samples import BadSampleLog, BadSampleRecord, Limit
from slabloader.loader.sampling.index_sources import IndexSource
from slabloader.loader.sampling.order import Order
from slabloader.loader.sampling.randomness import Snapshot, differing
from slabloader.loader.sampling.seeds import Seeds, derive

_new = tuple.__new__  # a third of the cost of calling a named tuple


class Outcome(enum.Enum):
    """What came of loading one batch."""

    BATCH = 0
    ERROR = 1
    BAD_START = 2  # an error that the worker met while starting, and gives for every batch
    DROPPED = 3  # every sample was bad
    GAVE_UP = 4  # no good sample was found to replace a bad one
    ENDED = 5  # this worker's stream has ended


class EpochConfig(NamedTuple):
    """What a fetcher is told about an epoch."""

    seed: tuple[int, int]
    limit: Limit
    datapipe_seed: int | None
    after_cut_short: bool
    is_resumed: bool  # after some of its batches


class Once(str):
    """A warning that each worker of each epoch would give again, and that a loader gives once."""


class Diagnostics(NamedTuple):
    """What the user must hear about a batch. Most batches have none."""

    bad: list[BadSampleRecord]
    fallbacks: list[tuple[str, str]]
    warnings: list[str]
    evidence: list[Any]  # for the checks
    fast_samples: list[tuple[str, str | None]]


class DatasetSnapshot(NamedTuple):
    state: bytes  # a pickle of the dataset's and its iterator's state_dict
    consumed: int  # where its stream was then
    checksum: int | None
    random: Snapshot  # the generators that the next batch found, if they had changed since iter()


class Cursor(NamedTuple):
    """Where one worker's dataset is, and what it takes to bring another copy there. The names are stored."""

    consumed: int = 0
    ended: bool = False
    checksum: int | None = 0  # of all its batches in this epoch
    first: tuple[int, int | None] | None = None  # `consumed` and `checksum` after the first, to fail early
    latest: DatasetSnapshot | None = None
    # A replay from here confirms `latest`, while no batch has followed that. In a stream, one with nothing
    # consumed stands for `start`.
    earlier: DatasetSnapshot | None = None
    start: DatasetSnapshot | None = None  # from before iter()
    cut_short: bool = False  # that was after an epoch that was left before the stream's end
    pinned: Any = None  # see StreamSupport.pin_order
    previous: "Cursor | None" = None  # the last epoch's, until the stream has been started in this one
    since: tuple[tuple[int, Any], ...] | None = None  # of a map-style dataset: the batches since `latest`
    opening: Snapshot | None = None  # In `previous`, the generators at its iter(), if it may be replayed.
    older: tuple[int, int] | None = (
        None  # A version of the format, and up to where `checksum` is of its kind.
    )
    had_ended: bool = False  # After a resume it stands for `ended`, until its worker has answered once.
    # With no workers the training step draws from the stream's generators too. So a replay can repeat only
    # the last batch's draws, from this snapshot. It holds no state.
    before_last: DatasetSnapshot | None = None
    failure: str | None = None  # The dataset's state_dict() raised this, so its state is lost.
    counts: dict[str, int] | None = None  # The stream's attributes that this epoch has raised by one.


class WorkerState(NamedTuple):
    """What another process needs to go on for a worker. It lacks generators that are still as seeded."""

    random: Snapshot
    opening_random: Snapshot  # as its stream's iter() found them
    cursor: Cursor

    def for_next_epoch(self) -> "WorkerState":
        cursor = self.cursor
        if cursor.previous is None and cursor.since is None and cursor != START.cursor:
            cursor = Cursor(previous=cursor._replace(opening=self.opening_random))
        return WorkerState(self.random, self.random, cursor)


START = WorkerState({}, {}, Cursor())


class Progress(NamedTuple):
    """What has been delivered. It is replaced whole, so an interrupt never sees half a step."""

    frontier: int  # every batch numbered below this,
    gaps: tuple[int, ...]  # but for these, which were overtaken. They are no more than the prefetch.
    samples: int
    bad_samples: int
    turn: int  # the worker whose batch comes next
    workers: tuple[WorkerState, ...]

    @property
    def batches(self) -> int:
        return self.frontier - len(self.gaps)

    def undelivered(self, nth: int) -> int:
        return self.gaps[nth] if nth < len(self.gaps) else self.batches + nth

    def after(self, number: int, samples: int, worker: int, state: WorkerState | None) -> "Progress":
        frontier, gaps, total, bad_samples, _, workers = self[:]  # a plain tuple unpacks far quicker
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


@dataclasses.dataclass
class EpochStart:
    number: int
    base_seed: int
    datapipe_seed: int | None
    sampler_epoch: int | None
    before_iter: Snapshot  # the generators that iter(sampler) used, as they were
    after_cut_short: bool  # see Epoch.is_cut_short
    offset: int = 0  # see Shard
    seeds: Seeds | None = None  # the loader's own, under sample seeding


class Failure(NamedTuple):
    """A batch that raised. Until the program asks for the next one, a saved state is from before it."""

    before: Progress
    after: Progress
    random: Snapshot  # with no workers, the generators as the batch found them


class Epoch:
    """It outlives its iterator, so that it can still be saved."""

    def __init__(
        self, config: Config, order: Order, start: EpochStart, source: IndexSource, progress: Progress
    ) -> None:
        self.config, self.order, self.start, self.source = config, order, start, source
        # The last two are from before the latest batch, and from before the one that preceded it.
        self.progress = self.previous = self.earlier = progress
        self._failure: Failure | None = None
        self.finished = False
        self.key = 0 if start.seeds is None else order.key(start.seeds[0], start.number, start.offset)
        self.resumed_at = progress.batches or None
        self.resumed_from: Any = None  # The Saved state, as it would be applied again, for the Runtime.
        self.executor: Callable[[], Any] = lambda: None  # a weak reference, alive as long as its iterator
        self.was_overtaken = False  # by a later iter(), which has moved the sampler
        # These four are for a loader with no workers.
        self.dataset_lacks_state = self.is_loading = False
        self.fetcher: Callable[[], Any] = lambda: None  # a weak reference
        self.before_unfinished_batch: Snapshot | None = None  # the generators
        length = None if config.on_error == "raise" else order.samples_per_epoch()
        self.bad_samples = BadSampleLog(config, Limit(config.max_bad_fraction, length))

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
        """The batches that its own iterator has delivered."""
        return self.progress.batches - (self.resumed_at or 0)

    @property
    def is_cut_short(self) -> bool:
        """Whether it has left the sampler, or the trainer's stream, before its end."""
        source, cursor = self.source, self.progress.workers[0].cursor
        if self.config.is_stream:
            return not cursor.ended if cursor.consumed else cursor.cut_short
        return not source.exhausted if source.drawn or source.is_drawing else self.start.after_cut_short

    def fatal_error(self, after: Progress, outcome: Outcome | None) -> Exception | None:
        """The error with which a batch's bad samples end the epoch, if they do."""
        log = self.bad_samples
        if excess := log.excess(after.bad_samples, log.seen(after.samples, after.bad_samples)):
            return excess
        if outcome is Outcome.GAVE_UP:
            return log.no_replacement()
        return log.stranded_ranks() if outcome is Outcome.DROPPED and messages.is_distributed() else None

    def note_failure(self, before: Progress, after: Progress) -> None:
        """For a batch that raises. It counts once `after` is the progress."""
        self._failure = Failure(before, after, self.before_unfinished_batch or {})

    @property
    def failure(self) -> Failure | None:
        return self._failure if self._failure and self._failure.after is self.progress else None

    @property
    def is_over(self) -> bool:
        """One that ended in a failure is resumed."""
        return self.finished and not self.failure

    def finish(self, check: bool) -> None:
        """With `check` the data has ended, and this raises if too many samples of it were bad."""
        self.finished, self._failure = True, None if check else self._failure
        log, count = self.bad_samples, self.progress.bad_samples
        log.sum_up(count)
        consumed = sum(worker.cursor.consumed for worker in self.progress.workers)  # drop_last hides some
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
    base_seed: int | None = None  # kept by persistent workers
    workers: tuple[WorkerState, ...] = ()
    cut_short: bool = False
    seeds: Seeds | None = None


def begin_epoch(config: Config, order: Order, carryover: Carryover) -> Epoch:
    """Makes torch's draws from the generators, in torch's order."""
    if config.seeding == "sample":
        return _begin_seeded(config, order, carryover)
    base_seed, datapipe_seed = carryover.base_seed, None
    opens_last = config.workers or base_seed is not None
    if base_seed is None:
        datapipe_seed = order.draw_datapipe_seed()
        if config.workers:  # torch calls iter(sampler) now, and again once its workers are there
            iter(order.sampler)
        else:
            source, before_iter = _open(order)
        base_seed = order.draw_base_seed()
    if opens_last:
        source, before_iter = _open(order)
        later_seed = order.draw_datapipe_seed()
        datapipe_seed = later_seed if datapipe_seed is None else datapipe_seed
    start = EpochStart(
        carryover.number, base_seed, datapipe_seed, order.epoch(), before_iter, carryover.cut_short
    )
    workers = tuple(each.for_next_epoch() for each in carryover.workers) or (START,) * max(config.workers, 1)
    return Epoch(config, order, start, source, Progress(0, (), 0, 0, 0, workers))


def _begin_seeded(config: Config, order: Order, carryover: Carryover) -> Epoch:
    """Workers have no state of their own here, so one entry stands for all."""
    seeds, number = carryover.seeds or order.draw_seeds(), carryover.number
    order.seed_epoch(seeds, number)
    source, before_iter = _open(order)
    base_seed = derive(seeds[0], "workers", number) >> 1
    start = EpochStart(number, base_seed, None, order.epoch(), before_iter, carryover.cut_short, seeds=seeds)
    return Epoch(config, order, start, source, Progress(0, (), 0, 0, 0, (START,)))


def _open(order: Order) -> tuple[IndexSource, Snapshot]:
    before = order.generators.snapshot()
    return order.open(), differing(before, order.generators.snapshot())
