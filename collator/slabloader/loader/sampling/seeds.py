"""The seeds of sample seeding, which follow from the loader's seed, the epoch, the rank and a position.

Stored states rely on the values of these seeds, so they never change.
"""

import bisect
import hashlib
import random
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from slabloader.datasets.draws import Sample, current_sample
from slabloader.introspect.walk import held, is_own_generator
from slabloader.loader.sampling.randomness import (
    GLOBAL,
    Generators,
    Snapshot,
    twister_filler,
)
from slabloader.system.native import NATIVE
from slabloader.torch_internals import numpy_bit_generator

_Function = TypeVar("_Function", bound=Callable[..., Any])
Seeds = tuple[int, ...]  # See draw_loader_seeds.
_WORDS = 312  # A Mersenne Twister has this many of 64 bits.
_FEW_GENERATORS = 8  # To seed so many costs less than to look for those of a part.
_CONCATENATES = ConcatDataset.__getitem__
_PRIVATE = "private "


def derive(*parts: int | str) -> int:
    """A key of 63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def plain_twister_words(key: int, position: int) -> bytes:
    """SplitMix64, from a stretch of its sequence that no other position has."""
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


def _seeder(generator: Any, key: int) -> Callable[[int], object]:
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
    """For each row from position `first` on, what a Seeder of this key gives torch's global generator."""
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
        self._seeders = [_seeder(each, derive(key, name)) for name, each in (GLOBAL | dict(held)).items()]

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


def draw_loader_seeds(generator: torch.Generator | None, of_sampler: Any, is_stock: bool) -> Seeds:
    """The loader's seed, and one each for what a sampler draws from Python, from NumPy and from torch.

    Those follow the generators that it would draw from, since ranks may agree on an order by seeding just
    one of them alike. `of_sampler` is a stock sampler's own.
    """
    seed = draw_seed(generator)
    if is_stock:
        return seed, seed, seed, seed if of_sampler is None else draw_seed(of_sampler)
    of_numpy = int(np.random.randint(1 << 62, dtype=np.int64))
    return seed, random.getrandbits(63), of_numpy, seed if generator is None else draw_seed(None)


class SamplerGenerators(Generators):
    """After seed_epoch(), the sampler draws from private states of the generators that others can reach.

    Those are the global ones, the loader's and a stock sampler's. So neither the training step nor the depth
    of the prefetch can change an order.
    """

    def __init__(self, own: Mapping[str, Any], is_stock: bool) -> None:
        super().__init__(own)
        self._shared = Generators({name: own[name] for name in own if is_stock or name == "generator"})
        self._private: Snapshot = {}
        self._is_inside = False

    def seed_epoch(self, seeds: Seeds, number: int) -> None:
        def seed() -> None:
            by_name = {"generator": seeds[0], "python": seeds[1], "numpy": seeds[2]}
            for name, generator in (GLOBAL | dict(self._shared.own)).items():
                _seeder(generator, derive(by_name.get(name, seeds[3]), "order", name))(number)

        self.isolated(seed)()

    def isolated(self, function: _Function) -> _Function:
        def call(*arguments: Any) -> Any:
            if self._is_inside:
                return function(*arguments)
            outer = self._shared.snapshot()
            try:
                self._is_inside = True
                self._shared.restore(self._private)
                return function(*arguments)
            finally:
                self._private, self._is_inside = self._shared.snapshot(), False
                self._shared.restore(outer)

        return call  # type: ignore[return-value]

    def private(self) -> Snapshot:
        return {_PRIVATE + name: state for name, state in self._private.items()}

    def snapshot(self) -> Snapshot:
        return super().snapshot() | self.private()

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self._private |= {
            name: snapshot[_PRIVATE + name] for name in self._private if _PRIVATE + name in snapshot
        }
