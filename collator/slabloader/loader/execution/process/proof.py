"""How a new worker shows that it loads what the old one did, for a map-style dataset.

A worker sends a checksum with a batch whenever that fits half a percent of its time, which is with every
batch that takes over some milliseconds. The trainer keeps the latest, and the indices of the batches that
have followed it. The new worker loads all of those again, from the same generators, and the checksum must be
equal.

That cannot show two things, which therefore have their own tests:

- With no checksum yet, the lost batch may still have used something up, such as the items of a queue. So a
  process that is then discarded loads that batch twice, and the two must be equal.
- A count that the dataset keeps may steer it only later. So no whole number that the program's own objects
  hold may change when the same batch is loaded once more.

A dataset that has a `state_dict` goes on from that state, and is spared those two tests.
"""

import dataclasses
import time
import types
from typing import Any

from slabloader.introspect.checksum import evidence
from slabloader.introspect.code import is_library_code
from slabloader.introspect.stored import attributes_of
from slabloader.introspect.walk import held_by_path
from slabloader.loader.config import Config
from slabloader.loader.execution.process.protocol import (
    Evidence,
    Proof,
    Request,
    Trail,
    decode_indices,
    decode_spares,
)
from slabloader.loader.fetch.fetcher import Fetcher
from slabloader.loader.progress import START
from slabloader.loader.report import failures
from slabloader.loader.sampling.randomness import Snapshot
from slabloader.loader.sampling.seeds import Place

_PAUSE = 200  # This many times the cost of a checksum passes before the next.
_ALWAYS_FIRST = 2  # An epoch's first batches all get one, so that none is left from the epoch before.

_UNREADABLE = "its batches hold nothing that can be compared without running their own code"
_WHY = "The dataset or collate_fn keeps state, reads what has changed since, or draws unseeded noise"


class Witness:
    """Takes the evidence, in a worker."""

    def __init__(self, config: Config, fetcher: Fetcher) -> None:
        self._config, self._fetcher, self._is_new = config, fetcher, True
        self._first_random: Snapshot | None = None
        self._owed, self._due = 0, 0.0
        self.is_on = self.is_before_first = False

    def begin_epoch(self) -> None:
        self.is_on = self._config.on_worker_death == "verify" and _needs_proof(self._config, self._fetcher)
        self._owed, self.is_before_first = _ALWAYS_FIRST, self.is_on and self._is_new

    def before_first_batch(self) -> None:
        """The trainer has not yet heard how worker_init_fn left the generators, perhaps from entropy."""
        generators, self._is_new, self.is_before_first = self._fetcher.generators, False, False
        if self._config.worker_init_fn is not None:
            generators.search()
        self._first_random = generators.snapshot()

    def after_first_batch(self) -> None:
        self._first_random = None

    def look(self, batch: Any) -> Evidence | None:
        """Returns None unless a checksum is due."""
        if not self._owed and time.perf_counter() < self._due:
            return None
        began = time.thread_time()
        found = _checksum(self._fetcher, batch)
        self._due = time.perf_counter() + _PAUSE * (time.thread_time() - began)
        self._owed -= self._owed > 0
        random, self._first_random = self._first_random, None
        return found, random, random is not None and not self._fetcher.is_replacement


@dataclasses.dataclass(frozen=True)
class _NoBatch:
    reason: str


class Prover:
    """Runs in the new worker, and leaves the generators as it found them."""

    def __init__(self, config: Config, fetcher: Fetcher, spares: list[Any]) -> None:
        self._config, self._fetcher, self._spares = config, fetcher, spares

    def objection(self, proof: Proof) -> str | None:
        """Returns None if the proof holds, or else the end of the sentence in Decision.refusal()."""
        fetcher = self._fetcher
        fetcher.begin(proof.begin.epoch_config, lambda: self._spares)
        if not _needs_proof(self._config, fetcher):
            return None
        fetcher.generators.search()
        random = fetcher.generators.snapshot()
        try:
            if proof.trail is not None:
                return self._follow(proof.trail)
            assert proof.lost is not None
            return self._try_twice(proof.lost)
        finally:
            fetcher.generators.restore(random)
            fetcher.pending = fetcher.diagnostics = None

    def _follow(self, trail: Trail) -> str | None:
        (expected, first_random, is_whole), fetcher = trail.evidence, self._fetcher
        if expected is None:
            return _UNREADABLE
        if failure := trail.state.cursor.lost_state():
            return f"the dataset's state_dict() had failed with {failure}"
        counts = self._counts()
        fetcher.generators.restore(first_random or {})
        fetcher.pending = None if trail.state == START else trail.state
        if (found := self._load(trail.requests[0])) != expected:
            what = found.reason if isinstance(found, _NoBatch) else f"got other content. {_WHY}"
            return f"it loaded {self._name(trail.requests[0])} again, and {what}"
        for load in trail.requests[1:]:
            self._load(load)
        # A worker that has loaded all that the old one did has the same counts, as has one given its state.
        may_count = is_whole or trail.state.cursor.latest or not fetcher.seeding.carries_generators
        if may_count or (after := self._counts()) == counts:
            return None
        self._load(trail.requests[-1])  # The first change may be that of opening a file.
        moved = [path for path, count in self._counts().items() if after.get(path, count) != count]
        return f"{moved[0]} changes with each batch, and would start over" if moved else None

    def _try_twice(self, load: tuple[Any, ...]) -> str | None:
        generators = self._fetcher.generators
        random, first = generators.snapshot(), self._load(load)
        generators.search()
        if generators.own:  # Many are made or seeded on first use.
            random, first = generators.snapshot(), self._load(load)
        if first is None:
            return _UNREADABLE
        generators.restore(random)
        if self._load(load) != first:
            return f"it loaded {self._name(load)} twice, and got other content the second time. {_WHY}"
        return None

    def _load(self, load: tuple[Any, ...]) -> int | _NoBatch | None:
        (_, number, encoded, retry, spares, place, _, part), fetcher = Request(*load), self._fetcher
        fetcher.place, fetcher.windows = Place(*place), [] if part else None
        fetcher.spares = lambda: decode_spares(spares, self._spares)
        fetcher.reader.work_on_batch(1)
        try:
            if fetcher.pending is not None:
                fetcher.catch_up(number, decode_indices(encoded), retry)
            batch = fetcher.fetch(number, decode_indices(encoded), retry)
        except Exception as error:
            fetcher.doing(None)
            return _NoBatch(f"got {failures.summary(error)}")
        return _checksum(fetcher, batch) if fetcher.samples else _NoBatch("found no good sample")

    def _name(self, load: tuple[Any, ...]) -> str:
        return failures.name_batch(self._config, decode_indices(Request(*load).indices))

    def _counts(self) -> dict[str, int]:
        return {
            f"{path}.{name}": value
            for path, holder in held_by_path(self._fetcher.generators.roots, _is_the_programs).items()
            for name, value in (vars(type(holder)) | attributes_of(holder)).items()
            if type(value) is int
        }


def _needs_proof(config: Config, fetcher: Fetcher) -> bool:
    """A stream is confirmed by its replay, and a known dataset runs none of the user's code."""
    return not (config.is_stream or fetcher.is_known)


def _checksum(fetcher: Fetcher, batch: Any) -> int | None:
    if fetcher.windows is None:
        return evidence(batch)
    outline, columns, texts = batch
    return 0 if outline is None else evidence([columns, texts])


def _is_the_programs(value: Any) -> bool:
    kind = type(value)
    methods = (each for base in kind.__mro__ for each in vars(base).values())
    return bool(kind.__dictoffset__) and any(
        type(each) is types.FunctionType and not is_library_code(each.__code__) for each in methods
    )
