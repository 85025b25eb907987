"""The two halves of a rule: a Probe gathers evidence in each worker, and a Check weighs it in the trainer."""

import os
from typing import Any, NamedTuple

from slabloader.loader.config import Config
from slabloader.loader.sampling.randomness import Generators

TO_TURN_OFF = "(SLABLOADER_CHECKS=0 turns this check off.)"
_OFF = ("0", "false", "off", "no", "n", "f", "none", "disable", "disabled")


def are_on() -> bool:
    return os.environ.get("SLABLOADER_CHECKS", "").strip(" \t\r\n'\"").lower() not in _OFF


def with_place(name: str, function: Any) -> str:
    """Adds the file and the line at which the function is defined, if it is written in Python."""
    code = getattr(function, "__code__", None)
    return f"{name} ({code.co_filename}:{code.co_firstlineno})" if code else name


class Loaded(NamedTuple):
    """A batch that a worker has just loaded."""

    epoch: int  # This counts the worker's own epochs, from 0.
    position: int  # This counts the worker's own batches of that epoch, from 0.
    samples: int
    indices: Any  # They may still be encoded, as they came through the pipe.


class Beginning(NamedTuple):
    """What the trainer knows at iter()."""

    sampler: Any  # It gives the indices of whole batches, if the loader batches.
    follows_a_whole_epoch: bool


class Probe:
    """One worker's half of a rule. It is shown the first `batches` of each epoch."""

    def __init__(self, config: Config, generators: Generators) -> None:
        self._config, self._generators, self.batches = config, generators, self.wanted(config)

    def wanted(self, config: Config) -> int:
        """Returns the first value of `batches`. With 0, the rule costs this loader's workers nothing."""
        return 0

    def look(self, loaded: Loaded) -> Any:
        """Returns evidence in plain values, which travels with this batch, or else None."""


class Check:
    """One loader's half of a rule. A method returns the warning, if any, and none is called after that."""

    probe: type[Probe] = Probe

    def begin(self, config: Config, beginning: Beginning) -> str | None:
        """This is called at each iter(), before any worker starts."""
        self._config = config
        return None

    def weigh(self, worker: int, evidence: Any, batch: object) -> str | None:
        """This is called for evidence of the current epoch, as the batch that it came with is delivered."""
        raise NotImplementedError
