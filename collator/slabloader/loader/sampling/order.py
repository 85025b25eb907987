"""A loader's samplers and generators: all that decides the order of its samples."""

import copy
import itertools
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from slabloader.loader.config import Config
from slabloader.loader.report.failures import summary
from slabloader.loader.sampling.index_sources import ArraySource, IndexSource, SamplerSource
from slabloader.loader.sampling.randomness import Generators, is_own_generator
from slabloader.torch_internals import index_sampler, share_datapipe_seed

_MAX_LAYERS = 5


def _attribute(thing: object, name: str) -> Any:
    """None also where a __getattr__ raises something odd: torch would never have asked."""
    try:
        return getattr(thing, name, None)
    except Exception:
        return None


def is_stateful(thing: object) -> bool:
    return callable(_attribute(thing, "state_dict")) and callable(_attribute(thing, "load_state_dict"))


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def epoch_of(thing: object) -> int | None:
    """What its set_epoch was last given, as far as that can be seen."""
    for name in ("epoch", "_epoch", "current_epoch"):
        if _attribute(thing, "set_epoch") and isinstance(epoch := _attribute(thing, name), Integral):
            return int(epoch)
    return None


def _layers(sampler: Any) -> list[Any]:
    """A sampler, and those that it wraps."""
    layers: list[Any] = []
    while sampler is not None and len(layers) < _MAX_LAYERS:
        layers.append(sampler)
        inner = _attribute(sampler, "batch_sampler")
        sampler = _attribute(sampler, "sampler") if inner is None else inner
    return layers


def _samplers_generators(layers: list[Any]) -> dict[str, Any]:
    return {
        f"sampler {at}" if name == "generator" else f"sampler {at} {name}": value
        for at, layer in enumerate(layers)
        for name, value in (_attribute(layer, "__dict__") or {}).items()
        if is_own_generator(value)
    }


class Order:
    def __init__(self, loader: DataLoader[Any], config: Config) -> None:
        self.sampler, self.generator, self._config = index_sampler(loader), loader.generator, config
        self._layers = [] if config.is_stream else _layers(self.sampler)
        self._stateful = [layer for layer in self._layers if is_stateful(layer)]
        self._may_be_spent = False
        self.state_error: str | None = None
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

    def draw_datapipe_seed(self) -> int | None:
        return share_datapipe_seed(self._config.dataset, self.generator, self._datapipe_group)

    def draw_base_seed(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))

    def open(self, first: int = 0, state: Any = None, ran_out: bool = False) -> IndexSource:
        """Calls iter() on the sampler. `state` is what it gave after `first` batches, perhaps its last."""
        config = self._config
        if config.is_stream:
            return IndexSource()
        if config.batched and not self._stateful and ArraySource.can_stand_for(self.sampler):
            return ArraySource(self.sampler, self.generators)
        if state is not None:
            self.load_state(state, may_be_spent=ran_out or not first)
        first_state = state or self.state()
        iterator: Any = iter(() if ran_out else self.sampler)
        stateful = bool(self._stateful) or is_stateful(iterator)
        if state is not None and state["iterator"] is not None and is_stateful(iterator):
            iterator.load_state_dict(copy.deepcopy(state["iterator"]))
        elif self._may_be_spent and not ran_out and not is_stateful(iterator):
            iterator = self._unless_spent(iterator)
        return SamplerSource(
            iterator,
            self.generators,
            first=first,
            read_state=self.state if stateful else None,
            first_state=first_state,
            spares_of=None if config.on_error != "replace" else list if config.batched else _alone,
        )

    def _unless_spent(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Given the state of an epoch's end, some samplers begin the next one, and others end again."""
        self._may_be_spent = False
        head = list(itertools.islice(iterator, 1))
        yield from itertools.chain(head, iterator) if head else self.sampler

    def state(self, iterator: Any = None) -> dict[str, Any] | None:
        """From the samplers' own state_dict, if they have one."""
        try:
            is_its_own = iterator not in self._stateful and is_stateful(iterator)
            own = iterator.state_dict() if is_its_own else None
            if own is None and not self._stateful:
                return None
            samplers = [layer.state_dict() for layer in self._stateful]
            return copy.deepcopy({"samplers": samplers, "iterator": own})
        except Exception as error:  # it matters only if somebody saves
            self.state_error = summary(error)
            return None

    def load_state(self, state: dict[str, Any], may_be_spent: bool) -> None:
        for layer, saved in zip(self._stateful, state["samplers"], strict=False):
            layer.load_state_dict(copy.deepcopy(saved))
        self._may_be_spent = may_be_spent

    def ran_out_in(self, indices: Any) -> bool:
        """Whether drawing this batch took the sampler to its end."""
        return type(self.sampler) is BatchSampler and len(indices) < self.sampler.batch_size

    def epoch(self) -> int | None:
        return next((epoch for epoch in map(epoch_of, self._layers) if epoch is not None), None)

    def set_epoch(self, epoch: int | None) -> None:
        if epoch is not None and self.epoch() not in (None, epoch):
            next(filter(None, (_attribute(layer, "set_epoch") for layer in self._layers)))(epoch)

    def samples_per_epoch(self) -> int | None:
        config = self._config
        if not self.knows_length:
            return length_of(config.dataset)
        return length_of(self.sampler.sampler if config.batched else self.sampler)


def _alone(index: Any) -> list[Any]:
    return [index]
