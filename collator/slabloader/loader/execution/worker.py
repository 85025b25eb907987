"""What a worker does with its messages, whether the process is ours or torch's.

It gets a BeginEpoch when an epoch begins or it takes another's place, and then answers each task, in
order, with one Reply. Small batches make thousands a second, so a Reply travels as a plain tuple, which
pickles several times faster.
"""

import functools
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from slabloader.collate.recipe import stack_into
from slabloader.loader.checks.runner import Probes
from slabloader.loader.config import Config
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.fetch.kinds import fetcher_for
from slabloader.loader.progress import START, Cursor, EpochConfig, Outcome, WorkerState
from slabloader.loader.report import failures
from slabloader.loader.report.stats import HELPERS_S, Slowest, Stats
from slabloader.loader.sampling.randomness import GLOBALS, Snapshot, differing
from slabloader.loader.sampling.seeds import Place
from slabloader.slabs.backend import Pool
from slabloader.system.threads import cap_threads
from slabloader.torch_internals import become_worker, seed_datapipe, shard_datapipe

OUTCOMES = tuple(Outcome)  # An outcome's value is its position here.
_EARLIER = Cursor._fields.index("earlier")  # It is sent as `...` where it is what `latest` was.
_WORTH_A_LOOK_S = 0.001  # Only a batch that takes longer is asked how much of that was in other threads.


class WorkerSetup(NamedTuple):
    """What every worker of an executor starts from."""

    config: Config
    base_seed: int
    datapipe_seed: int | None


class BeginEpoch(NamedTuple):
    epoch_config: EpochConfig
    spares: bytes  # This is a pickle of the indices that may stand in for bad samples.
    state: WorkerState | None  # It is None for a worker that simply carries on.
    is_replacement: bool = False
    serial: int = 0


class Reply(NamedTuple):
    """All but `payload` and `diagnostics` is of our own types, so reading it runs no user code."""

    outcome: int
    payload: Any  # This is the packed batch, or the frozen error.
    samples: int
    busy_s: float
    fetch_s: float
    cpu_s: float
    random: Snapshot | None  # These generators have changed.
    cursor: dict[int, Any] | None  # Only the changed fields travel, since a state may be large.
    opening_random: Snapshot | None  # A stream's first reply has those that worker_init_fn changed.
    diagnostics: bytes | None
    slowest: list[tuple[Any, float]] | None  # They come only if they have changed.

    def applied_to(self, state: WorkerState, stats: Stats) -> WorkerState:
        """Returns the state of the worker after this reply. Its times go into `stats`."""
        stats.busy_s += self.busy_s
        stats.fetch_s += self.fetch_s
        stats.cpu_s += self.cpu_s
        stats.clock_s += self.busy_s
        if self.slowest:
            stats.slowest.merge(self.slowest)
        if not (self.random or self.cursor):
            return state
        changed, cursor = self.cursor, state.cursor
        if changed:
            if changed.get(_EARLIER) is ...:
                changed[_EARLIER] = cursor.latest
            cursor = Cursor._make([changed.get(at, value) for at, value in enumerate(cursor)])
        opening = self.opening_random | state.opening_random if self.opening_random else state.opening_random
        return WorkerState(state.random | (self.random or {}), opening, cursor)


BUSY_S = Reply._fields.index("busy_s")


class Worker:
    """Sets this process up as torch sets up its workers. A subclass may pack the batches."""

    _dumps: Callable[[Any], bytes] = staticmethod(pickle.dumps)

    def __init__(self, setup: WorkerSetup, index: int, pool: "Pool | None", words: memoryview) -> None:
        config = self._config = setup.config
        self._index, self._heartbeat = index, words
        stack_into(pool)
        become_worker(index, config.workers, setup.base_seed, config.dataset)
        if config.worker_threads is not None:
            cap_threads(config.worker_threads)
        self._slowest, self._helpers_s = Slowest(), 0.0
        self._fetcher = fetcher_for(config)(config, pool, words, self._slowest, pool is not None)
        self._generators = self._fetcher.generators
        self._random = self._generators.snapshot()
        self._probes = Probes(config, index, self._generators)
        self._cursor: Cursor | None = None  # The trainer knows this one.
        self._reports_generators = self._fetcher.seeding.carries_generators
        self._bad_start: failures.Frozen | None = None
        try:
            seed_datapipe(config.dataset, setup.datapipe_seed)
            shard_datapipe(config.dataset, config.world_size, config.rank, index, config.workers)
            if config.worker_init_fn is not None:
                words[heartbeat.POSITION], words[heartbeat.ALLOWANCE] = heartbeat.INIT_FN, 1
                config.worker_init_fn(index)
        except Exception as error:
            self._bad_start = self._frozen(error, "running worker_init_fn")
        words[heartbeat.ALLOWANCE] = 0
        self._opening: Snapshot = {}
        if config.is_stream:  # A replay needs the generators as they are now, perhaps from entropy.
            self._generators.search()
            seeded = {name: self._random[name] for name in GLOBALS}
            self._opening = differing(self._generators.snapshot(), seeded)
        words[heartbeat.PROGRESS] += 1

    def begin(self, message: BeginEpoch) -> None:
        try:
            spares = pickle.loads(message.spares)
            self._fetcher.begin(message.epoch_config, lambda: spares)
            self._fetcher.is_replacement |= message.is_replacement
            self._cursor = None
            self._probes.begin(is_taken_over=message.is_replacement or message.state not in (None, START))
            if (state := message.state) is not None and state != START:
                opening = self._random | self._opening | state.opening_random
                self._generators.restore(state.random)
                self._random.update(state.random)
                self._fetcher.pending = state._replace(opening_random=opening)
        except Exception as error:
            self._bad_start = self._bad_start or self._frozen(error, "beginning an epoch")

    def answer(
        self,
        number: int,
        indices: Any,
        retry: RetryPlan | None,
        spares: bytes | None,
        place: Place | None = None,
    ) -> tuple[Any, ...]:
        """Returns the fields of a Reply. `spares` is a pickle, and comes only if this batch has its own."""
        began, fetcher, slowest = time.perf_counter(), self._fetcher, self._slowest
        cpu_before = time.process_time()
        if place is not None:
            fetcher.place = place
        if spares is not None:
            fetcher.spares = functools.partial(pickle.loads, spares)
        if self._bad_start is None:
            outcome, payload = self._load(number, indices, retry)
            cursor = fetcher.cursor and self._changes_in(fetcher.cursor)
            if self._reports_generators and not fetcher.is_known:  # Our own code makes no generator late.
                self._generators.note_batch()
            if evidence := self._probes.after_batch(fetcher.samples, indices):
                fetcher.found().evidence.extend(evidence)
        else:
            outcome, payload, cursor = Outcome.BAD_START, self._bad_start, None
        random = None
        if self._reports_generators:
            before, self._random = self._random, self._generators.snapshot()
            random = None if self._random == before else differing(self._random, before)
        if (cpu_s := time.process_time() - cpu_before) > _WORTH_A_LOOK_S and self._config.concurrency == 1:
            before_s, self._helpers_s = self._helpers_s, time.process_time() - time.thread_time()
            if self._helpers_s - before_s > 0.1 * cpu_s:
                fetcher.found().amounts.append((HELPERS_S, self._helpers_s - before_s))
        opening, self._opening = self._opening, {}
        diagnostics, fetcher.diagnostics = fetcher.diagnostics and self._dumps(fetcher.diagnostics), None
        changed, slowest.changed = slowest.samples if slowest.changed else None, False
        fetch_s, fetcher.reader.fetch_s = fetcher.reader.fetch_s, 0.0
        times = time.perf_counter() - began, fetch_s, cpu_s
        what = outcome._value_, payload, fetcher.samples
        return *what, *times, random, cursor, opening, diagnostics, changed

    def _changes_in(self, cursor: Cursor) -> dict[int, Any]:
        known, self._cursor = self._cursor, cursor
        changed = {at: value for at, value in enumerate(cursor) if known is None or value is not known[at]}
        if known is not None and cursor.earlier is not None and cursor.earlier is known.latest:
            changed[_EARLIER] = ...
        return changed

    def _load(self, number: int, indices: Any, retry: RetryPlan | None) -> tuple[Outcome, Any]:
        fetcher = self._fetcher
        try:
            if fetcher.pending is not None:
                fetcher.catch_up(number, indices, retry)
            held = [fetcher.fetch(number, indices, retry)]
        except Exception as error:
            return Outcome.ERROR, self._frozen(error, fetcher.doing(indices))
        return self._packed(held, indices) if fetcher.samples else (held[0], None)

    def _packed(self, held: list[Any], indices: Any) -> tuple[Outcome, Any]:
        """The list holds our only reference to the batch."""
        return Outcome.BATCH, held[0]

    def _frozen(self, error: Exception, doing: str) -> failures.Frozen:
        return failures.raised_in_worker(error, self._config, self._index, doing)
