"""Torch seeds a worker's global generators. One that the dataset holds is copied to each as it stands."""

import itertools
import zlib
from typing import Any, NamedTuple

from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe, roots_of
from slabloader.loader.checks.draws import is_same_sequence, leads_to
from slabloader.loader.config import Config
from slabloader.loader.sampling.checksum import checksum
from slabloader.loader.sampling.held_generators import held_generators, unreached_generators
from slabloader.loader.sampling.randomness import GLOBALS, Generators, Snapshot

_MOST_GENERATORS = 16  # that are drawn from. Where there are more, they are nearly always made alike.


class _Run(NamedTuple):
    """Checksums of one generator's states, around a worker's first two batches. Both drew from it."""

    start: int | None  # None if it was made or seeded in the first, or may have been
    after: tuple[int, int]


def _states(generators: Generators) -> Snapshot:
    return {name: state for name, state in generators.snapshot().items() if name not in GLOBALS}


class _Runs(Probe):
    def begin(self, epoch: int, is_taken_over: bool) -> None:
        # Sample seeding seeds every generator that this would look at.
        self._is_wanted = not epoch and not is_taken_over and self._config.seeding != "sample"
        if self._is_wanted:
            is_stale = self._config.worker_init_fn is not None  # which may have made new ones
            own = held_generators(roots_of(self._config)) if is_stale else None
            self._start = _states(self._generators if own is None else Generators(own))

    def look(self, loaded: Loaded) -> tuple[int, dict[str, _Run]] | None:
        if not self._is_wanted or loaded.batches > 2 or not self._generators.own:
            return None
        if loaded.batches == 1:
            self._first, self._order = _states(self._generators), checksum(loaded.indices)
            return None
        start, first, second = self._start, self._first, _states(self._generators)
        # Workers must agree on the draws by which a stream shuffles itself before they split it.
        names = (name for name in first if not (self._config.is_stream and name.startswith("dataset")))
        drawn = (name for name in names if start.get(name) != first[name] != second.get(name, first[name]))
        runs = {}
        for name in itertools.islice(drawn, _MOST_GENERATORS):
            generator, pair = self._generators.own[name], (first[name], second[name])
            if not (is_same_sequence(generator, *pair) or leads_to(generator, *pair)):
                continue  # it is seeded for each sample
            runs_on = name in start and leads_to(generator, start[name], first[name])
            after = zlib.crc32(first[name]), zlib.crc32(second[name])
            runs[name] = _Run(zlib.crc32(start[name]) if runs_on else None, after)
        return (self._order, runs) if runs else None


class RepeatedGenerator(Check):
    """The same draws on the same samples in each epoch are what an evaluation wants, and are let pass."""

    probe = _Runs

    def __init__(self) -> None:
        self._orders: dict[tuple[str, int], int] = {}  # by a generator's name and start

    def begin(self, config: Config, beginning: Beginning) -> None:
        self._earlier = self._orders if beginning.follows_a_whole_one else {}
        self._config, self._orders, self._seen = config, {}, set[tuple[str, Any]]()

    def weigh(self, worker: int, evidence: tuple[int, dict[str, _Run]], batch: Any) -> str | None:
        order, runs = evidence
        for name, (start, after) in runs.items():
            marks = {(name, mark) for mark in (start, after) if mark is not None}
            if marks & self._seen:
                return _repeats(name, "worker")
            self._seen |= marks
            if start is not None:
                if self._earlier.get((name, start), order) != order:
                    return _repeats(name, "epoch")
                self._orders[name, start] = order
        return None


def _repeats(name: str, where: str) -> str:
    return (
        f"The random generator {name} gives the same numbers in every {where}, so augmentations repeat. "
        "Seed it in worker_init_fn from torch.utils.data.get_worker_info().seed, or draw from the global "
        "generators of torch, NumPy or Python."
    )


class _Takeover(Probe):
    def look(self, loaded: Loaded) -> bool | None:
        return (self._is_taken_over and loaded.batches == 1) or None


class UnreachedGenerator(Check):
    """A worker's search is bounded. When a result first rests on it, the trainer searches without bounds."""

    probe = _Takeover
    _has_searched = False

    def begin(self, config: Config, beginning: Beginning) -> str | None:
        self._config = config
        return self._search() if beginning.is_resumed or config.seeding == "sample" else None

    def weigh(self, worker: int, evidence: bool, batch: Any) -> str | None:
        return self._search()

    def _search(self) -> str | None:
        has_searched, self._has_searched = self._has_searched, True
        if has_searched or not (paths := unreached_generators(roots_of(self._config))):
            return None
        if self._config.seeding == "sample":
            loss = "seeded, and batches depend on the workers. Draw from slabloader.rng() instead"
        else:
            loss = "restored after a resume or a worker's death. Keep it in an attribute of the dataset too"
        return (
            f"The random generator {paths[0]} lies among too many other objects for a worker to find it. So "
            f"it is not {loss}."
        )
