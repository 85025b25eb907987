"""Tells a generator that was drawn from from one that was seeded anew. Both have a new state."""

import random
from typing import Any

import numpy as np
import torch

from slabloader.loader.sampling.randomness import Generators
from slabloader.torch_internals import numpy_bit_generator

Kind = tuple[str, str]  # its class, and that of its bit generator, so that another process can make one

FEW_WORDS = 1 << 17  # which take under a millisecond
_FIRST_WORDS, _WORDS_AT_ONCE = 1 << 10, 1 << 16


def kind_of(generator: Any) -> Kind:
    if isinstance(generator, np.random.Generator):
        return "Generator", type(generator.bit_generator).__name__
    if isinstance(generator, np.random.RandomState):
        return "RandomState", type(numpy_bit_generator(generator)).__name__
    return "torch" if isinstance(generator, torch.Generator) else "python", "MT19937"


def seed_of(generator: Any) -> Any:
    """What draws leave as it is. For a generator that forgets its seed, its state."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    if kind_of(generator) == ("Generator", "PCG64"):
        return generator.bit_generator.state["state"]["inc"]
    return Generators({"own": generator}).snapshot()["own"]


def _set_to(state: bytes, spare: Any) -> Any:
    Generators({"spare": spare}).restore({"spare": state})
    return spare


def _bits_at(kind: Kind, state: bytes) -> Any:
    """A new one of NumPy's bit generators, which gives the words that such a one gave from `state` on."""
    bits = getattr(np.random, kind[1])(0)
    if kind[0] == "python":
        *key, position = _set_to(state, random.Random(0)).getstate()[1]
        bits.state = {"bit_generator": "MT19937", "state": {"key": np.array(key, np.uint32), "pos": position}}
    else:
        _set_to(state, getattr(np.random, kind[0])(bits))
    return bits


def leads_to(kind: Kind, before: bytes, after: bytes, most_words: int) -> bool:
    """Whether draws alone led from one state to the other. False too if they were more than that."""
    if kind[0] == "torch":
        return len({seed_of(_set_to(state, torch.Generator())) for state in (before, after)}) == 1
    if kind[1] == "PCG64" and not is_same_sequence(kind, before, after):
        return False
    bits, (first, second) = _bits_at(kind, before), _bits_at(kind, after).random_raw(2)
    words, count = bits.random_raw(1), _FIRST_WORDS
    while most_words > 0:
        words = np.append(words[-1:], bits.random_raw(count))
        if (words[1:][words[:-1] == first] == second).any():
            return True
        most_words, count = most_words - count, min(8 * count, _WORDS_AT_ONCE)
    return False


def is_same_sequence(kind: Kind, one: bytes, other: bytes) -> bool:
    """Whether two states of NumPy's default generator lie on one sequence, however far apart."""
    return (
        kind[1] == "PCG64" and len({_bits_at(kind, each).state["state"]["inc"] for each in (one, other)}) == 1
    )
