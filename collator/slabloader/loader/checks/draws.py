"""Tells a generator that was drawn from from one that was seeded anew. Both have a new state."""

import random
from typing import Any

import numpy as np
import torch

from slabloader.loader.sampling.randomness import Generators
from slabloader.torch_internals import numpy_bit_generator

_WORDS = (1 << 10, 1 << 14, 1 << 17)  # drawn in turn. Together they take under a millisecond.


def _set_to(state: bytes, spare: Any) -> Any:
    Generators({"spare": spare}).restore({"spare": state})
    return spare


def _bits_at(generator: Any, state: bytes) -> Any:
    """A new one of NumPy's bit generators, which gives the words that `generator` gave from `state` on."""
    if isinstance(generator, np.random.Generator):
        return _set_to(state, np.random.Generator(type(generator.bit_generator)(0))).bit_generator
    if isinstance(generator, np.random.RandomState):
        spare = np.random.RandomState(type(numpy_bit_generator(generator))(0))
        return numpy_bit_generator(_set_to(state, spare))
    *key, position = _set_to(state, random.Random(0)).getstate()[1]
    bits = np.random.MT19937(0)
    bits.state = {"bit_generator": "MT19937", "state": {"key": np.array(key, np.uint32), "pos": position}}
    return bits


def leads_to(generator: Any, before: bytes, after: bytes) -> bool:
    """Whether draws alone led from one of its states to the other. False too if they were very many."""
    if isinstance(generator, torch.Generator):
        one, other = (_set_to(state, torch.Generator()).initial_seed() for state in (before, after))
        return bool(one == other)
    bits, (first, second) = _bits_at(generator, before), _bits_at(generator, after).random_raw(2)
    words = bits.random_raw(1)
    for count in _WORDS:
        words = np.append(words[-1:], bits.random_raw(count))
        if ((words[:-1] == first) & (words[1:] == second)).any():
            return True
    return False


def is_same_sequence(generator: Any, one: bytes, other: bytes) -> bool:
    """Whether two states of NumPy's default generator lie on one sequence, however far apart."""
    if type(getattr(generator, "bit_generator", None)) is not np.random.PCG64:
        return False
    return len({_bits_at(generator, state).state["state"]["inc"] for state in (one, other)}) == 1
