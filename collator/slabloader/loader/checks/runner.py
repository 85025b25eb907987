"""Runs the rules: Probes in a worker, and Checks in the trainer. A rule that raises is dropped in silence."""

from collections.abc import Callable
from typing import Any

from slabloader import messages
from slabloader.errors import is_from_a_handler
from slabloader.loader.checks.affinity import OneCore
from slabloader.loader.checks.base import TO_TURN_OFF, Beginning, Check, Loaded, are_on
from slabloader.loader.checks.epochs import StaleEpoch
from slabloader.loader.checks.generators import RepeatedGenerator
from slabloader.loader.checks.samplers import UnchangedOrder
from slabloader.loader.checks.streams import UnshardedStream
from slabloader.loader.checks.wrappers import BypassedWrapper, is_bypassed
from slabloader.loader.config import Config
from slabloader.loader.sampling.randomness import Generators

Finding = tuple[int, int, Any]  # These are the rule's position in _RULES, the worker, and what it saw.

_RULES = (BypassedWrapper, RepeatedGenerator, UnshardedStream, StaleEpoch, UnchangedOrder, OneCore)
# Many programs make a new loader for each epoch, so a process warns once for each class of dataset.
_SAID: set[tuple[str, str, str]] = set()


def evidence_of_getitems(dataset: Any) -> list[Finding]:
    """A fetcher calls this once it has found a __getitems__, since only the lookup shows a bypass."""
    return [(_RULES.index(BypassedWrapper), 0, None)] if is_bypassed(dataset) else []


class Probes:
    """The probes of one worker."""

    def __init__(self, config: Config, worker: int, generators: Generators) -> None:
        self._worker, self._epoch, self._batches = worker, -1, 0
        self._probes = [rule.probe(config, generators) for rule in _RULES] if are_on() else []
        self._wanted = max((probe.batches for probe in self._probes), default=0)

    def begin(self, is_taken_over: bool) -> None:
        """An epoch that another process began is not looked at, since its first batches are gone."""
        self._epoch, self._batches = self._epoch + 1, self._wanted if is_taken_over else 0

    def after_batch(self, samples: int, indices: Any) -> list[Finding] | None:
        if self._batches >= self._wanted or not samples:
            return None
        self._batches += 1
        return self._ask(Loaded(self._epoch, self._batches - 1, samples, indices))

    def _ask(self, loaded: Loaded) -> list[Finding]:
        evidence = []
        for at, probe in enumerate(self._probes):
            try:
                if loaded.position < probe.batches and (seen := probe.look(loaded)) is not None:
                    evidence.append((at, self._worker, seen))
            except Exception:
                probe.batches = 0
        return evidence


class Checks:
    """The checks of one loader."""

    def __init__(self) -> None:
        self._checks: dict[int, Check] = {at: rule() for at, rule in enumerate(_RULES)}
        self._are_on = False

    def begin(self, config: Config, sampler: Any, follows_a_whole_epoch: bool) -> None:
        self._are_on, self._kind = are_on(), type(config.dataset)
        for at, check in list(self._checks.items()):
            self._run(at, check.begin, config, Beginning(sampler, follows_a_whole_epoch))

    def weigh(self, evidence: list[Finding], batch: object) -> None:
        """Empties the list, so that a call that was interrupted can be repeated."""
        while evidence:
            at, worker, seen = evidence.pop()
            if at in self._checks:
                self._run(at, self._checks[at].weigh, worker, seen, batch)

    def _run(self, at: int, method: Callable[..., str | None], *arguments: Any) -> None:
        try:
            if self._are_on and (warning := method(*arguments)) is not None:
                del self._checks[at]
                if (key := (self._kind.__module__, self._kind.__qualname__, warning)) not in _SAID:
                    _SAID.add(key)
                    messages.warn(f"{warning} {TO_TURN_OFF}")
        except Exception as error:
            if is_from_a_handler(error):
                raise
            self._checks.pop(at, None)
