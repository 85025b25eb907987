"""One pass over the data: how it began, and how far it has come. It outlives its iterator."""

import dataclasses
from typing import NamedTuple

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.fetch.fetcher import DROPPED, GAVE_UP, Diagnostics, EpochConfig
from slabloader.loader.fetch.stream_fetcher import START, WorkerState
from slabloader.loader.report.bad_samples import BadSampleLog, Limit
from slabloader.loader.report.stats import Stats
from slabloader.loader.sampling.index_sources import IndexSource
from slabloader.loader.sampling.order import Order
from slabloader.loader.sampling.randomness import Snapshot, differing


@dataclasses.dataclass
class EpochStart:
    number: int
    base_seed: int
    datapipe_seed: int | None
    sampler_epoch: int | None
    before_iter: Snapshot  # the generators that iter(sampler) used, as they were


class Progress(NamedTuple):
    """What has been delivered. It is replaced whole, so an interrupt never sees half a step."""

    position: int  # every batch numbered below this
    beyond: frozenset[int]  # and these, with in_order=False
    samples: int
    bad_samples: int
    turn: int  # the worker whose batch comes next
    places: tuple[WorkerState, ...]


class Failure(NamedTuple):
    """A batch that raised. Until the program asks for the next one, a saved state is from before it."""

    before: Progress
    after: Progress
    random: Snapshot  # with no workers, the generators as the batch found them


class Epoch:
    def __init__(
        self, config: Config, order: Order, start: EpochStart, source: IndexSource, progress: Progress
    ) -> None:
        self.config, self.order, self.start, self.source = config, order, start, source
        # The last two are from before the latest batch, and from before the one that preceded it.
        self.progress = self.previous = self.earlier = progress
        self._failure: Failure | None = None
        self.finished = False
        self.before_unfinished_batch: Snapshot = {}  # with no workers, for a signal handler that saves
        length = None if config.on_error == "raise" else order.samples_per_epoch()
        self.bad_samples = BadSampleLog(config, Limit(config.max_bad_fraction, length))
        self.bad_samples.count = progress.bad_samples

    def forget_old_batches(self) -> None:
        """Keeps what a state needs of the sampler, as far back as one can be saved."""
        self.source.forget(self.earlier.position - 1)

    def epoch_config(self) -> EpochConfig:
        start = self.start
        return EpochConfig((start.base_seed, start.number), self.bad_samples.limit, start.datapipe_seed)

    def review(
        self, findings: Diagnostics | None, outcome: object, samples: int, stats: Stats
    ) -> Exception | None:
        """Takes in what came with a batch. Returns the error that fails the epoch, if there is one."""
        bad_samples = self.bad_samples
        if findings is not None:
            stats.note_fallbacks(findings.fallbacks)
            stats.bad_samples += len(findings.bad)
            bad_samples.add(findings.bad)
            for text in findings.warnings:
                messages.warn(text)
        if excess := bad_samples.excess(bad_samples.seen(self.progress.samples + samples)):
            return excess
        if outcome == GAVE_UP:
            return bad_samples.no_replacement()
        return bad_samples.stranded_ranks() if outcome == DROPPED and messages.is_distributed() else None

    def note_failure(self, after: Progress, random: Snapshot) -> Progress:
        """For a batch that raises. It counts once `after` is the progress."""
        self._failure = Failure(self.progress, after, random)
        return after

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
        self.bad_samples.sum_up()
        consumed = sum(place.cursor.consumed for place in self.progress.places)  # drop_last hides some
        seen = max(consumed, self.bad_samples.seen(self.progress.samples))
        if check and not self.order.knows_length and (excess := self.bad_samples.excess(seen, ended=True)):
            # A resume does not read those samples again, so repairing them could never get it past this.
            self.earlier, self.previous, self.progress = (
                each._replace(bad_samples=0) for each in (self.earlier, self.previous, self.progress)
            )
            self.note_failure(self.progress, {})
            try:
                raise excess
            finally:
                del excess


class Carryover(NamedTuple):
    """What an epoch takes over from the last one."""

    number: int = 0
    base_seed: int | None = None  # kept by persistent workers
    places: tuple[WorkerState, ...] = ()


def begin_epoch(config: Config, order: Order, carryover: Carryover) -> Epoch:
    """Makes torch's draws from the generators, in torch's order."""
    base_seed, datapipe_seed = carryover.base_seed, None
    if base_seed is None:
        datapipe_seed = order.draw_datapipe_seed()
        source, before_iter = _open(order, rehearsal=config.workers > 0)
        base_seed = order.draw_base_seed()
    if config.workers:  # torch calls iter(sampler) again once its workers are there
        source, before_iter = _open(order, rehearsal=False)
        later_seed = order.draw_datapipe_seed()
        datapipe_seed = later_seed if datapipe_seed is None else datapipe_seed
    start = EpochStart(carryover.number, base_seed, datapipe_seed, order.epoch(), before_iter)
    places = tuple(place.for_next_epoch() for place in carryover.places) or (START,) * max(config.workers, 1)
    return Epoch(config, order, start, source, Progress(0, frozenset(), 0, 0, 0, places))


def _open(order: Order, rehearsal: bool) -> tuple[IndexSource, Snapshot]:
    if rehearsal:
        iter(order.sampler)
        return IndexSource(), {}
    before = order.generators.snapshot()
    return order.open(), differing(before, order.generators.snapshot())
