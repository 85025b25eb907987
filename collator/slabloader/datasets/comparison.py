"""Loads samples again and compares them with the cached ones, leaving every random generator as it was."""

import contextlib
import enum
import functools
import pickle
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from slabloader.datasets import aside, codec
from slabloader.datasets.attributes import held_generators
from slabloader.datasets.equality import are_equal
from slabloader.datasets.store import Store

# Randomness from a source that cannot be seen shows only in the samples, and a rare flip only in many.
_FEWEST_TRIALS, _MOST_TRIALS, _TRIALS_S = 12, 300, 3.0
_FEWEST_SAMPLES, _SAMPLES_S = 3, 1.0
_PATIENCE_S, _PATIENCE_LOADS = 10.0, 20  # for a throwaway process
_CLOCK_TICK_S = 1.0
_CLOCK_LEAP_S = 34_567_891  # changes every field of a date


class Match(enum.IntEnum):
    """From the best to the worst."""

    EQUAL = 0
    ROUNDED = 1
    FAILED = 2
    RANDOM = 3
    DIFFERENT = 4


DOUBTS = {
    Match.ROUNDED: "differs from the cached one, but only as rounding could",
    Match.FAILED: "could not be loaded again and compared",
    Match.RANDOM: "is random, or depends on the process or the time (the cache freezes that: move it to "
    "transform)",
}


def compare(dataset: Any, store: Store, indices: Sequence[int], known: Sequence[int]) -> tuple[Match, int]:
    """The worst match and its index, of as many as there is time for.

    For the indices in `known`, any difference counts, and chance is not ruled out.
    """
    worst, deadline = (Match.EQUAL, indices[0]), time.monotonic() + _SAMPLES_S
    with _generators_restored(dataset):
        for done, index in enumerate(indices):
            if worst[0] >= Match.RANDOM or (done >= _FEWEST_SAMPLES and time.monotonic() > deadline):
                break
            if (match := _match(dataset, store, index, index in known)) > worst[0]:
                worst = match, index
    return worst


def compare_aside(
    dataset: Any, store: Store, indices: Sequence[int], known: Sequence[int]
) -> tuple[Match, int] | None:
    """The same in a throwaway process. None if that gives no answer."""

    def answer() -> int:
        match, index = compare(dataset, store, indices, known)
        return index * len(Match) + match

    if (result := aside.run(answer, _patience(store))) is None:
        return None
    index, match = divmod(result, len(Match))
    return Match(match), index


def _patience(store: Store) -> float:
    return _PATIENCE_S + _PATIENCE_LOADS * store.slowest_load


def _match(dataset: Any, store: Store, index: int, is_known: bool) -> Match:
    try:
        if (ours := _load(dataset, index)) is None:
            return Match.FAILED
        if are_equal(ours, cached := store.get(index)[1]):
            return Match.EQUAL
        if are_equal(ours, cached, but_for_rounding=True):
            return Match.ROUNDED
        if is_known:
            return Match.DIFFERENT
        varies = functools.partial(_differs_later, dataset, index, ours, time.time())
        # Half the patience, so that a caller who waits for this process still gets the answer.
        is_chance = _is_random(dataset, index, ours) or aside.run(varies, _patience(store) / 2)
        return Match.RANDOM if is_chance else Match.DIFFERENT
    except Exception:  # its file may be gone, which is no fault of a sample that is cached
        return Match.FAILED


def _differs_later(dataset: Any, index: int, first: object, loaded_at: float) -> bool:
    """For a throwaway process, which has another id. Only `time.time` can leap: other clocks get a tick."""
    now = time.time
    if now() // _CLOCK_TICK_S == loaded_at // _CLOCK_TICK_S:
        time.sleep(_CLOCK_TICK_S * 1.01 - now() % _CLOCK_TICK_S)
    time.time = lambda: now() + _CLOCK_LEAP_S
    return not are_equal(first, _load(dataset, index), but_for_rounding=True)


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
