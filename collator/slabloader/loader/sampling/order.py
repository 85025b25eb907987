"""A loader's samplers and generators: all that decides the order of its samples."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from slabloader.introspect.walk import is_own_generator
from slabloader.loader.config import Config
from slabloader.loader.sampling.index_sources import (
    ArraySource,
    IndexSource,
    SamplerSource,
    StreamSource,
    is_stock,
)
from slabloader.loader.sampling.randomness import Generators
from slabloader.loader.sampling.sampler_state import SamplerState
from slabloader.loader.sampling.seeds import SamplerGenerators, Seeds, derive, draw_loader_seeds
from slabloader.loader.sampling.shards import shard_of
from slabloader.loader.sampling.stateful import attribute, epoch_of
from slabloader.torch_internals import index_sampler, share_datapipe_seed

_MAX_LAYERS = 5


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def _layers(sampler: Any) -> list[Any]:
    """A sampler, and those that it wraps."""
    layers: list[Any] = []
    while sampler is not None and len(layers) < _MAX_LAYERS:
        layers.append(sampler)
        inner = attribute(sampler, "batch_sampler")
        sampler = attribute(sampler, "sampler") if inner is None else inner
    return layers


def _samplers_generators(layers: list[Any]) -> dict[str, Any]:
    return {
        f"sampler {at}" if name == "generator" else f"sampler {at} {name}": value
        for at, layer in enumerate(layers)
        for name, value in (attribute(layer, "__dict__") or {}).items()
        if is_own_generator(value)
    }


class Order:
    def __init__(self, loader: DataLoader[Any], config: Config) -> None:
        self.sampler, self.generator, self._config = index_sampler(loader), loader.generator, config
        self._layers = [] if config.is_stream else _layers(self.sampler)
        self._told_the_epoch = self._layers or [config.dataset]
        found = _samplers_generators(self._layers)
        own = {"generator": self.generator} if is_own_generator(self.generator) else {}
        for name, generator in found.items():
            if generator not in own.values():
                own[name] = generator
        self.is_seeded = config.seeding == "sample"  # Then each epoch's order follows from Seeds.
        self.generators = SamplerGenerators(own, self.is_stock()) if self.is_seeded else Generators(own)
        self.shuffling = [name for name, generator in own.items() if generator in found.values()]
        # Only a sampler can say how much of the dataset is this rank's.
        self.knows_length = not config.is_stream and (
            not config.batched or type(self.sampler) is BatchSampler
        )
        self._datapipe_group: list[Any] = []

    def draw_datapipe_seed(self) -> int | None:
        return share_datapipe_seed(self._config.dataset, self.generator, self._datapipe_group)

    def draw_base_seed(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))

    def draw_seeds(self) -> Seeds:
        own = (each for each in self.generators.own.values() if each is not self.generator)
        return draw_loader_seeds(self.generator, next(own, None), self.is_stock())

    def seed_epoch(self, seeds: Seeds | None, number: int) -> None:
        if seeds is not None and isinstance(self.generators, SamplerGenerators):
            self.generators.seed_epoch(seeds, number)

    def key(self, seed: int, number: int, offset: int = 0) -> int:
        """What the random numbers of this rank's samples follow from, in that epoch."""
        shard = shard_of(self.sampler)
        return derive(seed, number, int(shard.rank) if shard else self._config.log_rank or 0, offset)

    def own_layers(self) -> list[Any]:
        """The samplers that are not torch's."""
        return [layer for layer in self._layers if not is_stock(layer)]

    def is_stock(self) -> bool:
        return all(map(is_stock, self._layers))

    def guess(self, seeds: Seeds, number: int, epoch: int | None, count: int) -> IndexSource:
        """The first batches of a coming epoch, from copies of stock samplers. It changes nothing."""
        twin = copy.copy(self)
        twin._told_the_epoch = twin._layers = [copy.copy(layer) for layer in self._layers]
        for outer, inner in itertools.pairwise(twin._layers):
            outer.sampler = inner
        twin.sampler, twin.generators = twin._layers[0], SamplerGenerators(self.generators.own, True)
        before = twin.generators.snapshot()
        try:
            twin.set_epoch(epoch)
            twin.seed_epoch(seeds, number)
            source = twin.open()
            source.reach(count)
        finally:
            twin.generators.restore(before)
        return source

    def state(self) -> SamplerState:
        config = self._config
        return SamplerState(
            self._layers, self.generators, config.snapshot_every_n_steps, not config.is_installed
        )

    def open(self) -> IndexSource:
        """Calls iter() on the sampler."""
        if self._config.is_stream:
            return StreamSource(self.sampler, self._config.batch_size)
        state = self.state()
        if self._config.batched and not state.is_kept and ArraySource.can_stand_for(self.sampler):
            return ArraySource(self.sampler, self.generators, not self.is_seeded)
        state.note_step(0)
        return self.source_of(state.iterate(self.sampler), state)

    def source_of(self, batches: Iterator[Any], state: SamplerState | None, first: int = 0) -> SamplerSource:
        config = self._config
        return SamplerSource(batches, self.generators, first, state, config, self.is_seeded)

    def ran_out_in(self, indices: Any) -> bool:
        """Whether drawing this batch took the sampler to its end."""
        return type(self.sampler) is BatchSampler and len(indices) < self.sampler.batch_size

    def epoch(self) -> int | None:
        return next((epoch for epoch in map(epoch_of, self._told_the_epoch) if epoch is not None), None)

    def replicas(self) -> int | None:
        """Among how many ranks a sampler says that it shares out the samples."""
        counts = (attribute(layer, "num_replicas") for layer in self._layers)
        return next((count for count in counts if type(count) is int), None)

    def world_size(self) -> int:
        """The sampler's own count holds also where there is no process group."""
        return self.replicas() or self._config.world_size

    def set_epoch(self, epoch: int | None) -> None:
        if epoch is not None and self.epoch() not in (None, epoch):
            next(filter(None, (attribute(each, "set_epoch") for each in self._told_the_epoch)))(epoch)

    def samples_per_epoch(self) -> int | None:
        config = self._config
        if not self.knows_length:
            return length_of(config.dataset)
        return length_of(self.sampler.sampler if config.batched else self.sampler)
