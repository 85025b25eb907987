"""The two halves of a check: a Probe gathers evidence in each worker, and a Check weighs it in the trainer.

Neither may change a batch or a random draw, call a method of a dataset or a sample, or do work that grows
with the dataset. So they go by `type(value)`, since isinstance() can ask the value for its __class__.
What either raises ends that check, and goes no further.
"""

import os
from typing import Any, NamedTuple

from slabloader.loader.config import Config
from slabloader.loader.sampling.randomness import Generators

TO_TURN_OFF = "(SLABLOADER_CHECKS=0 turns this check off.)"
_OFF = ("0", "false", "off", "no", "n", "f", "none", "disable", "disabled")
_DONE: set[tuple[str, str, str]] = set()


def are_on() -> bool:
    return os.environ.get("SLABLOADER_CHECKS", "").strip(" \t\r\n'\"").lower() not in _OFF


def roots_of(config: Config) -> dict[str, Any]:
    """The user's objects that a worker runs."""
    return {"dataset": config.dataset, "collate": config.recipe.fn, "transform": config.batch_transform}


def is_first_time(config: Config, what: str) -> bool:
    """In this process, for this class of dataset. Many programs make a new loader for each epoch."""
    kind = type(config.dataset)
    key = kind.__module__, kind.__qualname__, what
    is_new = key not in _DONE
    _DONE.add(key)
    return is_new


def is_of_multiprocessing(value: Any) -> bool:
    return any(str(base.__module__).startswith("multiprocessing") for base in type(value).__mro__)


def is_ours(frame: Any) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("slabloader.loader."))


class Loaded(NamedTuple):
    """A batch that a worker has just loaded."""

    batches: int  # of this epoch in this process, with this one
    samples: int  # 0 if it failed, or its stream has ended
    indices: Any  # from a process's pipe, they are still bytes of int64, or a tuple that begins with a pickle


class Beginning(NamedTuple):
    """How an epoch begins."""

    is_resumed: bool
    follows_a_whole_one: bool  # and not a mere look at the data


class Probe:
    """It is made before worker_init_fn runs. `generators` go on following what the user's objects hold."""

    def __init__(self, config: Config, generators: Generators) -> None:
        self._config, self._generators = config, generators

    def begin(self, epoch: int, is_taken_over: bool) -> None:
        """`epoch` counts this process's own. One that `is_taken_over` was begun by another process."""
        self._epoch, self._is_taken_over = epoch, is_taken_over

    def look(self, loaded: Loaded) -> Any:
        """Evidence in plain values, or None. It is asked after the first batches, a few more and the end."""


class Check:
    """One loader's. Its methods return the warning, if there is one, and are not called after that."""

    probe: type[Probe] = Probe

    def begin(self, config: Config, beginning: Beginning) -> str | None:
        """At each iter(), before any worker is started."""
        self._config = config
        return None

    def weigh(self, worker: int, evidence: Any, batch: Any) -> str | None:
        """For evidence of this epoch, as the `batch` that it came with is delivered."""
        raise NotImplementedError
