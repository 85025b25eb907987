"""Runs the checks: Probes in a worker, and Checks in the trainer. Evidence travels with a batch."""

import contextlib
from collections.abc import Callable
from typing import Any

from slabloader import messages
from slabloader.errors import is_from_a_handler
from slabloader.loader.checks.affinity import OneCore
from slabloader.loader.checks.base import TO_TURN_OFF, Beginning, Check, Loaded, Probe, are_on, is_first_time
from slabloader.loader.checks.epochs import StaleEpoch
from slabloader.loader.checks.files import SharedOffset
from slabloader.loader.checks.generators import RepeatedGenerator
from slabloader.loader.checks.streams import UnshardedStream
from slabloader.loader.checks.wrappers import BypassedWrapper
from slabloader.loader.config import Config
from slabloader.loader.sampling.randomness import Generators

Evidence = tuple[int, int, Any]  # the check's position in _CHECKS, the worker, and what its probe saw

_CHECKS: tuple[type[Check], ...] = (
    BypassedWrapper,
    SharedOffset,
    RepeatedGenerator,
    UnshardedStream,
    StaleEpoch,
    OneCore,
)
_FIRST_BATCHES = 4  # after these come batches 8 and 9, 16 and 17, and so on


class Probes:
    """One worker's."""

    def __init__(self, config: Config, worker: int, generators: Generators) -> None:
        self._worker, self._epochs, self._batches = worker, 0, 0
        self._has_run_dry = False
        self._probes: dict[int, Probe] = {}
        for at, check in enumerate(_CHECKS if are_on() else ()):
            with contextlib.suppress(Exception):
                self._probes[at] = check.probe(config, generators)

    def begin(self, is_taken_over: bool) -> None:
        self._ask(lambda probe: probe.begin(self._epochs, is_taken_over))
        self._epochs, self._batches, self._has_run_dry = self._epochs + 1, 0, False

    def after_batch(self, samples: int, indices: Any) -> list[Evidence] | None:
        batches = self._batches = self._batches + 1
        if not samples and not self._has_run_dry:
            self._has_run_dry = True
        elif batches > _FIRST_BATCHES and (batches < 2 * _FIRST_BATCHES or (batches >> 1).bit_count() > 1):
            return None
        loaded = Loaded(batches, samples, indices)
        return self._ask(lambda probe: probe.look(loaded))

    def _ask(self, question: Callable[[Probe], Any]) -> list[Evidence]:
        answers = []
        for at, probe in list(self._probes.items()):
            try:
                if (answer := question(probe)) is not None:
                    answers.append((at, self._worker, answer))
            except Exception:
                del self._probes[at]
        return answers


class Checks:
    """One loader's. Each warns once, and not of what another loader's has said about such a dataset."""

    def __init__(self) -> None:
        self._checks = {at: check() for at, check in enumerate(_CHECKS)}
        self._are_on = False

    def begin(self, config: Config, is_resumed: bool, follows_a_whole_one: bool) -> None:
        self._are_on, self._config = are_on(), config
        for at in list(self._checks):
            self._run(at, Check.begin.__name__, config, Beginning(is_resumed, follows_a_whole_one))

    def weigh(self, evidence: list[Evidence], batch: Any) -> None:
        """Empties the list, so that a call that was interrupted can be repeated."""
        while evidence:
            at, worker, seen = evidence.pop()
            self._run(at, Check.weigh.__name__, worker, seen, batch)

    def _run(self, at: int, method: str, *arguments: Any) -> None:
        if not self._are_on or at not in self._checks:
            return
        try:
            if (warning := getattr(self._checks[at], method)(*arguments)) is not None:
                del self._checks[at]
                if is_first_time(self._config, warning):
                    messages.warn(f"{warning} {TO_TURN_OFF}")
        except Exception as error:
            if is_from_a_handler(error):
                raise
            self._checks.pop(at, None)
