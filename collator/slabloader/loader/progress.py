"""One pass over the data: how it began, and how far it has come. It outlives its iterator."""

import dataclasses
from typing import NamedTuple

from slabloader import messages
from slabloader.loader.config import Settings
from slabloader.loader.fetch.fetcher import DROPPED, GAVE_UP, Findings, Terms
from slabloader.loader.fetch.stream_fetcher import START, Place
from slabloader.loader.report.bad_samples import Ledger, Limit
from slabloader.loader.report.stats import Stats
from slabloader.loader.sampling.index_sources import Feed
from slabloader.loader.sampling.order import Order
from slabloader.loader.sampling.randomness import Snapshot, differing


@dataclasses.dataclass
class Opening:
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
    places: tuple[Place, ...]


class Failure(NamedTuple):
    """A batch that raised. Until the program asks for the next one, a saved state is from before it."""

    before: Progress
    after: Progress
    random: Snapshot  # with no workers, the generators as the batch found them


class Epoch:
    def __init__(
        self, settings: Settings, order: Order, opening: Opening, feed: Feed, progress: Progress
    ) -> None:
        self.settings, self.order, self.opening, self.feed = settings, order, opening, feed
        # The last two are from before the latest batch, and from before the one that preceded it.
        self.progress = self.previous = self.earlier = progress
        self._failure: Failure | None = None
        self.finished = False
        self.before_unfinished_batch: Snapshot = {}  # with no workers, for a signal handler that saves
        length = None if settings.on_error == "raise" else order.samples_per_epoch()
        self.ledger = Ledger(settings, Limit(settings.max_bad_fraction, length))
        self.ledger.count = progress.bad_samples

    def forget_old_batches(self) -> None:
        """Keeps what a state needs of the sampler, as far back as one can be saved."""
        self.feed.forget(self.earlier.position - 1)

    def terms(self) -> Terms:
        opening = self.opening
        return Terms((opening.base_seed, opening.number), self.ledger.limit, opening.datapipe_seed)

    def review(
        self, findings: Findings | None, outcome: object, samples: int, stats: Stats
    ) -> Exception | None:
        """Takes in what came with a batch. Returns the error that fails the epoch, if there is one."""
        ledger = self.ledger
        if findings is not None:
            stats.note_fallbacks(findings.fallbacks)
            stats.bad_samples += len(findings.bad)
            ledger.add(findings.bad)
            for text in findings.warnings:
                messages.warn(text)
        if excess := ledger.excess(ledger.seen(self.progress.samples + samples)):
            return excess
        if outcome == GAVE_UP:
            return ledger.no_replacement()
        return ledger.stranded_ranks() if outcome == DROPPED and messages.is_distributed() else None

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
        self.ledger.sum_up()
        consumed = sum(place.cursor.consumed for place in self.progress.places)  # drop_last hides some
        seen = max(consumed, self.ledger.seen(self.progress.samples))
        if check and not self.order.knows_length and (excess := self.ledger.excess(seen, ended=True)):
            # A resume does not read those samples again, so repairing them could never get it past this.
            self.earlier, self.previous, self.progress = (
                each._replace(bad_samples=0) for each in (self.earlier, self.previous, self.progress)
            )
            self.note_failure(self.progress, {})
            try:
                raise excess
            finally:
                del excess


class Heritage(NamedTuple):
    """What an epoch takes over from the last one."""

    number: int = 0
    base_seed: int | None = None  # kept by persistent workers
    places: tuple[Place, ...] = ()


def begin_epoch(settings: Settings, order: Order, heritage: Heritage) -> Epoch:
    """Makes torch's draws from the generators, in torch's order."""
    base_seed, datapipe_seed = heritage.base_seed, None
    if base_seed is None:
        datapipe_seed = order.draw_datapipe_seed()
        feed, before_iter = _open(order, rehearsal=settings.workers > 0)
        base_seed = order.draw_base_seed()
    if settings.workers:  # torch calls iter(sampler) again once its workers are there
        feed, before_iter = _open(order, rehearsal=False)
        later_seed = order.draw_datapipe_seed()
        datapipe_seed = later_seed if datapipe_seed is None else datapipe_seed
    opening = Opening(heritage.number, base_seed, datapipe_seed, order.epoch(), before_iter)
    places = tuple(place.for_next_epoch() for place in heritage.places) or (START,) * max(settings.workers, 1)
    return Epoch(settings, order, opening, feed, Progress(0, frozenset(), 0, 0, 0, places))


def _open(order: Order, rehearsal: bool) -> tuple[Feed, Snapshot]:
    if rehearsal:
        iter(order.sampler)
        return Feed(), {}
    before = order.generators.snapshot()
    return order.open(), differing(before, order.generators.snapshot())
