"""The trainer's half of sample seeding: each epoch's order follows from the loader's seeds and its number."""

import copy
import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import DataLoader

from slabloader.loader.config import Config
from slabloader.loader.sampling.index_sources import IndexSource
from slabloader.loader.sampling.order import EpochStart, Order
from slabloader.loader.sampling.randomness import GLOBAL, Generators, Snapshot
from slabloader.loader.sampling.seeds import Seeds, derive, draw_seed, seeder_of

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PRIVATE = "private "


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
                seeder_of(generator, derive(by_name.get(name, seeds[3]), "order", name))(number)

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


class SeededOrder(Order):
    has_places = True
    generators: SamplerGenerators

    def __init__(self, loader: DataLoader[Any], config: Config) -> None:
        super().__init__(loader, config)
        self.generators = SamplerGenerators(self.generators.own, self.is_stock())

    def begin(self, start: EpochStart, base_seed: int | None, seeds: Seeds | None) -> IndexSource:
        start.seeds = seeds or self._draw_seeds()
        start.base_seed = derive(start.seeds[0], "workers", start.number) >> 1
        self.seed_epoch(start)
        return self._open_for(start)

    def _draw_seeds(self) -> Seeds:
        """A sampler's seeds come from the generators that it would have drawn from.

        Ranks may agree on an order by seeding just one of those alike, and must then still agree.
        """
        seed = draw_seed(self.generator)
        if self.is_stock():
            own = next((each for each in self.generators.own.values() if each is not self.generator), None)
            return seed, seed, seed, seed if own is None else draw_seed(own)
        of_numpy = int(np.random.randint(1 << 62, dtype=np.int64))
        return seed, random.getrandbits(63), of_numpy, seed if self.generator is None else draw_seed(None)

    def seed_epoch(self, start: EpochStart) -> None:
        assert start.seeds is not None
        self.generators.seed_epoch(start.seeds, start.number)

    def guess(self, start: EpochStart, count: int) -> IndexSource:
        """Draws the first batches of a coming epoch from copies of stock samplers, and changes nothing."""
        twin = copy.copy(self)
        twin._told_the_epoch = twin._layers = [copy.copy(layer) for layer in self._layers]
        for outer, inner in itertools.pairwise(twin._layers):
            outer.sampler = inner
        twin.sampler, twin.generators = twin._layers[0], SamplerGenerators(self.generators.own, True)
        before = twin.generators.snapshot()
        try:
            twin.set_epoch(start.sampler_epoch)
            twin.seed_epoch(start)
            source = twin.open()
            source.reach(count)
        finally:
            twin.generators.restore(before)
        return source
