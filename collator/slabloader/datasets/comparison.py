"""Loads a sample again and compares it with the cached one, leaving every random generator as it was."""

import contextlib
import enum
import pickle
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from slabloader.datasets import codec
from slabloader.datasets.attributes import held_generators
from slabloader.datasets.equality import are_equal

# Randomness from a source that cannot be seen shows only in the samples, and a rare flip only in many.
_FEWEST_TRIALS, _MOST_TRIALS, _TRIALS_S = 12, 300, 3.0


class Match(enum.Enum):
    """A value that is text says why nothing can be concluded."""

    EQUAL = 0
    DIFFERENT = 1
    RANDOM = "is random (the cache freezes that: move it to transform)"
    ROUNDED = "differs from the cached one, but only as rounding could"
    FAILED = "could not be loaded again and compared"


def compare(dataset: Any, index: int, cached: object, *, rule_out_chance: bool) -> Match:
    """Without `rule_out_chance`, a random sample counts as DIFFERENT, and one load is enough."""
    try:
        with _generators_restored(dataset):
            if (ours := _load(dataset, index)) is None:
                return Match.FAILED
            if are_equal(ours, cached):
                return Match.EQUAL
            if are_equal(ours, cached, but_for_rounding=True):
                return Match.ROUNDED
            return Match.RANDOM if rule_out_chance and _is_random(dataset, index, ours) else Match.DIFFERENT
    except Exception:  # its file may be gone, which is no fault of a sample that is cached
        return Match.FAILED


def _load(dataset: Any, index: int) -> Any:
    """As the cache would give it back, which also parts it from a buffer that the next load reuses."""
    return codec.unpack(codec.pack(dataset[index]))


def _is_random(dataset: Any, index: int, first: object) -> bool:
    held, deadline = held_generators(dataset), time.monotonic() + _TRIALS_S
    earlier = None
    for trial in range(_MOST_TRIALS):
        if trial >= _FEWEST_TRIALS and time.monotonic() > deadline:
            break
        _seed(trial)
        before = _states(held)
        if not are_equal(first, _load(dataset, index)):
            return True
        after = _states(held)
        # A generator that the dataset seeds by itself ends in the same state whatever it started from.
        for start, end, last_end in zip(before, after, earlier or after, strict=True):
            if end != start and end != last_end:
                return True
        earlier = after
    return False


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    _set_worker_seed(seed)


def _set_worker_seed(seed: int) -> None:
    """Datasets derive generators from it. Torch makes it read-only."""
    if (worker := get_worker_info()) is not None:
        object.__setattr__(worker, "seed", seed)


def _all_generators(held: list[Any]) -> list[Any]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [random, np.random, torch.default_generator, *on_gpus, *held]


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _states(held: list[Any]) -> list[bytes]:
    states = map(_state, _all_generators(held))
    return [pickle.dumps(state.numpy() if torch.is_tensor(state) else state) for state in states]


@contextlib.contextmanager
def _generators_restored(dataset: Any) -> Iterator[None]:
    saved = [(generator, _state(generator)) for generator in _all_generators(held_generators(dataset))]
    worker = get_worker_info()
    seed = 0 if worker is None else worker.seed
    try:
        yield
    finally:
        _set_worker_seed(seed)
        for generator, state in saved:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "setstate"):
                generator.setstate(state)
            else:
                generator.set_state(state)
