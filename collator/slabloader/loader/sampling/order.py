"""A loader's samplers and generators: all that decides the order of its samples."""

import dataclasses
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
from slabloader.loader.sampling.randomness import Generators, Snapshot, differing
from slabloader.loader.sampling.sampler_state import SamplerState
from slabloader.loader.sampling.seeds import Seeds, derive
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
    """Returns the sampler, and then those that it wraps."""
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


@dataclasses.dataclass
class EpochStart:
    """How an epoch began. Order.begin() fills in what it draws."""

    number: int
    after_cut_short: bool = False  # The last epoch was cut short. See Epoch.is_cut_short.
    base_seed: int = 0
    datapipe_seed: int | None = None
    sampler_epoch: int | None = None
    # These are the generators that iter(sampler) drew from, as they were before it.
    before_iter: Snapshot = dataclasses.field(default_factory=dict)
    offset: int = 0  # Another number of ranks had taken this much of the order. See Shard.
    seeds: Seeds | None = None  # Only sample seeding has them, and they last for the loader's life.


class Order:
    """This is torch's order. SeededOrder is that of sample seeding."""

    has_places = False  # Whether a batch follows from its Place alone, so that workers have no state.

    def __init__(self, loader: DataLoader[Any], config: Config) -> None:
        self.sampler, self.generator, self._config = index_sampler(loader), loader.generator, config
        self._layers = [] if config.is_stream else _layers(self.sampler)
        self._told_the_epoch = self._layers or [config.dataset]
        found = _samplers_generators(self._layers)
        own = {"generator": self.generator} if is_own_generator(self.generator) else {}
        for name, generator in found.items():
            if generator not in own.values():
                own[name] = generator
        self.generators = Generators(own)
        self.shuffling = [name for name, generator in own.items() if generator in found.values()]
        # Only a sampler can say how much of the dataset is this rank's.
        self.knows_length = not config.is_stream and (
            not config.batched or type(self.sampler) is BatchSampler
        )
        self._datapipe_group: list[Any] = []

    def begin(self, start: EpochStart, base_seed: int | None, seeds: Seeds | None) -> IndexSource:
        """Makes torch's draws, in torch's order. The seeds are those that the last epoch hands on, if any."""
        config, opens_last = self._config, self._config.workers or base_seed is not None
        if base_seed is None:
            start.datapipe_seed = share_datapipe_seed(config.dataset, self.generator, self._datapipe_group)
            if opens_last:  # Torch calls iter(sampler) now, and again once its workers are there.
                iter(self.sampler)
            else:
                source = self._open_for(start)
            base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
        if opens_last:
            source = self._open_for(start)
            later = share_datapipe_seed(config.dataset, self.generator, self._datapipe_group)
            start.datapipe_seed = later if start.datapipe_seed is None else start.datapipe_seed
        start.base_seed = base_seed
        return source

    def _open_for(self, start: EpochStart) -> IndexSource:
        before, source = self.generators.snapshot(), self.open()
        start.before_iter, start.sampler_epoch = differing(before, self.generators.snapshot()), self.epoch()
        return source

    def seed_epoch(self, start: EpochStart) -> None:
        """Prepares the generators from which the sampler will draw. Torch's simply go on."""

    def key(self, start: EpochStart) -> int:
        """Returns the key of this rank's Places in that epoch."""
        if start.seeds is None:
            return 0
        rank = int(shard.rank) if (shard := shard_of(self.sampler)) else self._config.log_rank or 0
        return derive(start.seeds[0], start.number, rank, start.offset)

    def own_layers(self) -> list[Any]:
        """Returns the samplers that are not torch's."""
        return [layer for layer in self._layers if not is_stock(layer)]

    def is_stock(self) -> bool:
        return all(map(is_stock, self._layers))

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
            return ArraySource(self.sampler, self.generators, not self.has_places)
        state.note_step(0)
        return self.source_of(state.iterate(self.sampler), state)

    def source_of(self, batches: Iterator[Any], state: SamplerState | None, first: int = 0) -> SamplerSource:
        return SamplerSource(batches, self.generators, first, state, self._config, self.has_places)

    def ran_out_in(self, indices: Any) -> bool:
        """Whether drawing this batch took the sampler to its end."""
        return type(self.sampler) is BatchSampler and len(indices) < self.sampler.batch_size

    def epoch(self) -> int | None:
        return next((epoch for epoch in map(epoch_of, self._told_the_epoch) if epoch is not None), None)

    def replicas(self) -> int | None:
        """Returns the count of ranks among which a sampler says that it shares out the samples."""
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
