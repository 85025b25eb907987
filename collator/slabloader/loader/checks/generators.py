"""Torch seeds a worker's global generators. One that the dataset holds is copied to each as it stands.

Workers only send states. The trainer replays draws, and only once two workers or epochs have one in common.
"""

import dataclasses
import itertools
import time
from typing import Any, NamedTuple

from slabloader.introspect.checksum import checksum
from slabloader.introspect.walk import held_generators
from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe, is_first_time, roots_of
from slabloader.loader.checks.columns import Row, are_distinct, columns_of
from slabloader.loader.checks.draws import FEW_WORDS, Kind, is_same_sequence, kind_of, leads_to
from slabloader.loader.checks.mentions import mentioned_by_workers
from slabloader.loader.config import Config
from slabloader.loader.sampling.randomness import GLOBALS, Generators, Snapshot

_MOST_GENERATORS = 8  # that are drawn from. Where there are more, they are nearly always made alike.
_BATCHES, _ENOUGH_ROWS = 4, 4  # of a worker, in which a field may show its draws
_WORDS_PER_S, _MOST_WORDS = 1 << 30, 1 << 28  # no core draws more; and 512 images of noise need fewer
# Code that sets a generator to each sample's own place leaves the same states behind as draws would.
_MOVES = frozenset({"advance", "jumped", "bit_generator", "setstate", "set_state", "__setstate__"})


class _Run(NamedTuple):
    """One generator's states in one worker."""

    kind: Kind
    start: bytes | None  # None if the first batch made it
    first: bytes  # after the first batch, which changed it
    second: bytes | None  # None until a second batch has changed it again
    most_words: int  # that one of these batches had the time to draw


class _Seen(NamedTuple):
    samples: int
    order: int
    runs: dict[str, _Run]  # those that have news


@dataclasses.dataclass
class _Worker:
    """What one process has shown so far."""

    order: int
    runs: dict[str, _Run] = dataclasses.field(default_factory=dict)
    columns: dict[str, list[Row]] = dataclasses.field(default_factory=dict)


def _states(generators: Generators) -> Snapshot:
    return {name: state for name, state in generators.snapshot().items() if name not in GLOBALS}


class _Runs(Probe):
    _batches = 0  # of this process: a persistent worker's second may come in its second epoch

    def begin(self, epoch: int, is_taken_over: bool) -> None:
        # Sample seeding seeds every generator that this would look at.
        if is_taken_over or self._config.seeding == "sample":
            self._batches = _BATCHES
        elif not epoch:
            is_stale = self._config.worker_init_fn is not None  # which may have made new ones
            self._own = held_generators(roots_of(self._config)) if is_stale else self._generators.own
            self._start, self._began = _states(Generators(self._own)), time.process_time()

    def look(self, loaded: Loaded) -> _Seen | None:
        self._batches += bool(loaded.samples)
        if not loaded.samples or self._batches > _BATCHES:
            return None
        if self._batches == 1:
            self._runs, self._order = self._after_one(), checksum(loaded.indices)
        elif self._batches == 2 and self._runs:
            now, words = _states(self._generators), self._most_words()
            drawn = {name: run for name, run in self._runs.items() if now.get(name, run.first) != run.first}
            self._runs = {
                name: run._replace(second=now[name], most_words=words) for name, run in drawn.items()
            }
        if not self._runs or (self._batches > 2 and not self._config.is_stream):
            return None
        return _Seen(loaded.samples, self._order, self._runs if self._batches <= 2 else {})

    def _after_one(self) -> dict[str, _Run]:
        own, runs = self._generators.own, {}
        states = _states(self._generators) if own else {}
        changed = (name for name in states if states[name] != self._start.get(name))
        for name in itertools.islice(changed, _MOST_GENERATORS):
            start = self._start[name] if self._own.get(name) is own[name] else None
            runs[name] = _Run(kind_of(own[name]), start, states[name], None, self._most_words())
        return runs

    def _most_words(self) -> int:
        return min(FEW_WORDS + int((time.process_time() - self._began) * _WORDS_PER_S), _MOST_WORDS)


def _share_noise(one: _Worker, other: _Worker) -> bool:
    """Whether both gave one field of floats that is no constant, no label and no count."""
    for path, rows in one.columns.items():
        if len(rows) >= _ENOUGH_ROWS and rows == other.columns.get(path) and are_distinct(rows):
            is_fractional = all(type(each) is float for row in rows for each in row) and any(
                not each.is_integer() for row in rows for each in row
            )
            if is_fractional and rows not in (sorted(rows), sorted(rows, reverse=True)):
                return True
    return False


class RepeatedGenerator(Check):
    """The same draws on the same samples in each epoch are what an evaluation wants, and are let pass."""

    probe = _Runs
    _mentioned: set[str] | None = None

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}
        self._replayed = set[tuple[str, bool]]()

    def begin(self, config: Config, beginning: Beginning) -> None:
        self._earlier = self._workers if beginning.follows_a_whole_one and not config.persistent else {}
        self._config, self._workers = config, {}

    def weigh(self, worker: int, evidence: _Seen, batch: Any) -> str | None:
        one = self._workers.setdefault(worker, _Worker(evidence.order))
        one.runs.update(evidence.runs)
        others = [each for each in self._workers.values() if each is not one]
        if len(others) < 2 <= self._config.workers:  # to read those of two workers is enough
            for path, rows in columns_of(batch, evidence.samples if self._config.batched else None).items():
                one.columns.setdefault(path, []).extend(rows)
        earlier = [each for each in self._earlier.values() if each.order != one.order]
        # One that a worker makes from a fixed seed, as Hugging Face's collators do, is asked to repeat.
        inherited = [name for name, run in one.runs.items() if run.start is not None]
        for where, names, rivals in (("worker", list(one.runs), others), ("epoch", inherited, earlier)):
            for name, other in itertools.product(names, rivals):
                if name in other.runs and self._is_repeated(name, one, other):
                    return _repeats(name, where)
        return None

    def _is_repeated(self, name: str, one: _Worker, other: _Worker) -> bool:
        ours, theirs = one.runs[name], other.runs[name]
        starts_alike, is_in_step = (
            ours.start is not None and ours.start == theirs.start,
            ours.first == theirs.first,
        )
        goes_on = ours.second is not None and theirs.second is not None
        if self._config.is_stream and name.startswith("dataset"):
            # Workers must agree on the draws by which a stream shuffles itself before they split it.
            is_suspect = is_in_step and goes_on and _share_noise(one, other)
        elif goes_on:
            is_suspect = is_in_step or starts_alike
        else:  # one batch's draws may have made a table, which all workers need alike
            is_suspect = is_in_step and starts_alike and one.order != other.order and _share_noise(one, other)
        if not is_suspect or (name, goes_on) in self._replayed:
            return False
        self._replayed.add((name, goes_on))
        return self._were_drawn(name, ours, theirs)

    def _were_drawn(self, name: str, ours: _Run, theirs: _Run) -> bool:
        """Whether draws explain the states, and no seed or jump does."""
        if self._mentioned is None:
            self._mentioned = mentioned_by_workers(roots_of(self._config))
        may_seed = ours.start is None or any("seed" in each.lower() for each in self._mentioned)
        is_in_step = ours.first == theirs.first and ours.second == theirs.second
        if self._mentioned & _MOVES or (may_seed and not (is_in_step and ours.second)):
            return False
        if not is_in_step:
            steps = [(ours.start, ours.first), (theirs.start, theirs.first)]
        elif ours.second is None:
            steps = [(ours.start, ours.first)]
        elif is_same_sequence(ours.kind, ours.first, ours.second):
            return True
        else:
            steps = [(ours.first, ours.second)]

        def are_within(words: int) -> bool:
            return all(before and leads_to(ours.kind, before, after, words) for before, after in steps)

        # A long replay takes about as long as the batch did, and so is kept for what is very likely a bug.
        return are_within(FEW_WORDS) or (
            not may_seed
            and is_first_time(self._config, name)
            and are_within(max(ours.most_words, theirs.most_words))
        )


def _repeats(name: str, where: str) -> str:
    return (
        f"The random generator {name} gives the same numbers in every {where}, so augmentations repeat. "
        "Seed it in worker_init_fn from torch.utils.data.get_worker_info().seed, or draw from the global "
        "generators of torch, NumPy or Python."
    )
