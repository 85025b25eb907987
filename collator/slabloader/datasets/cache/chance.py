"""Tells whether a load draws random numbers, which a cache would freeze."""

import contextlib
import random
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch

from slabloader.datasets.draws import current_sample
from slabloader.introspect.code import is_library


class Draws:
    """It is made just before a load, and asked just after it."""

    def __init__(self, held: Sequence[Any]) -> None:
        self.held, self.took_entropy = held, False
        self._before = {id(generator): _state(generator) for generator in self._generators()}

    def _generators(self) -> list[Any]:
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        own = (sample.generator, sample.torch_generator) if (sample := current_sample.get()) else ()
        every = [random, np.random, torch.default_generator, *on_gpus, *own, *self.held]
        return [each for each in every if each is not None and not isinstance(each, random.SystemRandom)]

    def moved(self) -> list[Any]:
        """The global generators, the current sample's and those held. Other threads can move them too."""
        return [each for each in self._generators() if _state(each) != self._before.get(id(each))]

    @contextlib.contextmanager
    def watching_for_entropy(self) -> Iterator[None]:
        """A generator that a load makes and drops shows only in its call for a seed. This slows the load."""
        if sys.getprofile() is not None:  # A thread can have only one profiler.
            yield
            return
        sys.setprofile(self._on_call)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or function.__name__ not in ("urandom", "seed"):
            return
        caller = frame.f_globals.get("__name__")
        if function.__name__ == "urandom":  # Other libraries take it for names and for connections.
            self.took_entropy |= caller == "random" or not is_library(caller)
        elif caller == "random":
            self.took_entropy |= frame.f_locals.get("a") is None
        else:
            self.took_entropy |= isinstance(function.__self__, torch.Generator)


def advance(generators: Sequence[Any]) -> None:
    """A load that seeds one of them would otherwise leave it, the second time, where it found it."""
    for generator in generators:
        if isinstance(generator, torch.Generator):
            torch.rand(1, generator=generator, device=generator.device)
        elif isinstance(generator, np.random.BitGenerator):
            generator.random_raw()
        else:
            generator.random()


def time_of_other_threads() -> dict[int, int]:
    """Each one's CPU time. While that stands still, a thread draws nothing."""
    times = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and (number := thread.native_id):
            # Linux's clock for that thread. `pthread_getcpuclockid` can crash on one that has just ended.
            with contextlib.suppress(OSError):
                times[number] = time.clock_gettime_ns(~number << 3 | 6)
    return times


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _comparable(generator.get_state(legacy=False))
    return _comparable(getattr(generator, "bit_generator", generator).state)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return list(map(_comparable, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state
