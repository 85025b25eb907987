"""The seeds of sample seeding, which follow from the loader's seed, the epoch, the rank and a position.

Stored states rely on the values of these seeds, so they never change.
"""

import bisect
import hashlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from slabloader.datasets.draws import Sample, current_sample
from slabloader.introspect.walk import held, is_own_generator
from slabloader.loader.sampling.randomness import GLOBAL, twister_filler
from slabloader.system.native import NATIVE
from slabloader.torch_internals import numpy_bit_generator

Seeds = tuple[int, ...]  # They are the loader's, and those for a sampler's Python, NumPy and torch draws.
_WORDS = 312  # A Mersenne Twister has this many of 64 bits.
_FEW_GENERATORS = 8  # To seed so many costs less than to look for those of a part.
_CONCATENATES = ConcatDataset.__getitem__


class Place(NamedTuple):
    """Under sample seeding, the random numbers of some rows follow from their place."""

    key: int  # It stands for the epoch and the rank.
    position: int  # This many samples of the rank's order come before the first row.
    is_guess: bool = False  # Their epoch has not begun.


def derive(*parts: int | str) -> int:
    """Returns a key of 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def plain_twister_words(key: int, position: int) -> bytes:
    """The words come from SplitMix64, from a stretch of its sequence that no other position has."""
    words = np.arange(position * _WORDS, (position + 1) * _WORDS, dtype=np.uint64)
    words = words * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bytes((words ^ words >> np.uint64(31)).tobytes())


if TYPE_CHECKING or NATIVE:
    from slabloader.loader.sampling._twister import twister_words
else:
    twister_words = plain_twister_words


def _torch_seed(key: int, position: int) -> int:
    """Torch keeps 32 bits. An odd factor maps positions to those one to one, where a hash would collide."""
    return (key + (key >> 31 | 1) * position) & 0xFFFFFFFF


def seeder_of(generator: Any, key: int) -> Callable[[int], object]:
    if isinstance(generator, torch.Generator):
        seed = generator.manual_seed
        return lambda position: seed(_torch_seed(key, position))
    if (fill := twister_filler(generator)) is not None:
        return lambda position: fill(twister_words(key, position))

    def seed_bits(position: int) -> None:
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            type(bits).__init__(bits, [key, position])  # To set its state would leave spawn() as it was.
        else:
            generator.set_state(type(numpy_bit_generator(generator))([key, position]).state)

    return seed_bits


def torch_seeds(key: int, first: int) -> Callable[[int], int]:
    """Returns a function from a row to the seed that a Seeder of this key gives torch's global generator."""
    key = derive(key, "torch")
    return lambda row: _torch_seed(key, first + row)


def rng() -> np.random.Generator:
    """The current sample's own NumPy generator, which is reproducible also under `concurrency`.

    Without sample seeding, each call gives a new one, seeded from torch's global generator.
    """
    if (sample := current_sample.get()) is None:
        return np.random.default_rng(draw_seed(None))
    if sample.generator is None:
        sample.generator = np.random.default_rng([sample.key, sample.position])
    return sample.generator


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


class Seeder:
    """Seeds the global generators and those `held`. Each has its own key, or all would draw alike."""

    def __init__(self, key: int, held: Mapping[str, Any]) -> None:
        self._key = key
        self._seeders = [seeder_of(each, derive(key, name)) for name, each in (GLOBAL | dict(held)).items()]

    def __call__(self, position: int) -> None:
        for seed in self._seeders:
            seed(position)
        current_sample.set(Sample(self._key, position))


class SampleSeeder:
    """A Seeder for single samples. Of a ConcatDataset's parts, it seeds only the one that holds the sample.

    Each part may hold generators, and to seed them all would cost each sample time in the number of parts.
    """

    def __init__(self, key: int, held: Mapping[str, Any], dataset: Any) -> None:
        self._key, self._held, self._dataset = key, held, dataset
        self._all, self._by_part = Seeder(key, held), dict[int, tuple[Any, Seeder]]()
        self._routes = (
            len(held) > _FEW_GENERATORS and getattr(type(dataset), "__getitem__", None) is _CONCATENATES
        )

    def __call__(self, position: int, index: Any) -> None:
        """`index` is None where it is not known."""
        if self._routes and type(index) is int and 0 <= index < self._dataset.cumulative_sizes[-1]:
            self._of_part(bisect.bisect_right(self._dataset.cumulative_sizes, index))(position)
        else:
            self._all(position)

    def _of_part(self, number: int) -> Seeder:
        part, (known, seeder) = self._dataset.datasets[number], self._by_part.get(number, (None, self._all))
        if part is not known:
            # A generator that parts share is named after the first of them, so the name does not tell.
            reached = set(map(id, held({"part": part}, is_own_generator)))
            seeder = Seeder(
                self._key, {name: each for name, each in self._held.items() if id(each) in reached}
            )
            self._by_part[number] = part, seeder
        return seeder
