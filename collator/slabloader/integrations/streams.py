"""What is known about the streams of Hugging Face's `datasets`, WebDataset, LitData and Mosaic streaming.

They are recognised by the names of their classes, so none of those libraries is imported.
"""

import copy
import functools
import itertools
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from slabloader.loader.hooks import StreamSupport

_DEEPEST = 200  # Each map() or filter() of a stream is one more level.
_WIDEST = 1000


def _is(value: Any, package: str, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(value).__mro__)


def _inside(value: Any, follow: Callable[[Any], bool], depth: int = _DEEPEST) -> Iterator[Any]:
    """The value, and what `follow` accepts of its attributes and their items, at any depth."""
    yield value
    for attribute in list(getattr(value, "__dict__", {}).values()) if depth else ():
        parts = attribute.values() if type(attribute) is dict else attribute
        for part in (
            itertools.islice(parts, _WIDEST) if type(attribute) in (list, tuple, dict) else [attribute]
        ):
            if type(part) not in (str, int) and follow(part):
                yield from _inside(part, follow, depth - 1)


def _streams_in(dataset: Any, package: str, name: str) -> list[Any]:
    """The streams of that class among the dataset and the streams that it wraps or mixes."""

    def is_stream(part: Any) -> bool:
        return _is(part, "torch.", "IterableDataset") or _is(part, "datasets.", "IterableDataset")

    if package.partition(".")[0] not in sys.modules:
        return []
    return [each for each in _inside(dataset, is_stream, 4) if _is(each, package, name)]


class HuggingFaceStreams(StreamSupport):
    def __init__(self, dataset: Any, streams: list[Any]) -> None:
        steps = [
            step
            for stream in streams
            for step in _inside(
                stream._ex_iterable, lambda part: _is(part, "datasets.", "_BaseExamplesIterable")
            )
        ]
        # A shuffle leaves its buffer out of the state. A worker cannot load the state of its share of a
        # concatenation, since the library first loads that into the whole.
        replayed = ["BufferShuffledExamplesIterable"]
        if get_worker_info() is not None:
            replayed.append("VerticallyConcatenatedMultiSourcesExamplesIterable")
        self.state_loses_samples = any(_is(step, "datasets.", name) for step in steps for name in replayed)
        self.repeats = streams[0] is dataset
        self.state_is_exact = self.repeats and not self.state_loses_samples

    @classmethod
    def recognise(cls, dataset: Any) -> StreamSupport | None:
        streams = _streams_in(dataset, "datasets.", "IterableDataset")
        return cls(dataset, streams) if streams else None


def make_loaded_states_last_one_iter() -> None:
    """A stream of `datasets` begins every iter() from a loaded state, and does not show it before the first.

    It may lie anywhere inside the user's stream, or be made later, so its class is wrapped. A load that
    does not come through the loader is as before.
    """
    if (module := sys.modules.get("datasets.iterable_dataset")) is not None:
        _wrap_load_state_dict(module.IterableDataset)


@functools.cache
def _wrap_load_state_dict(kind: Any) -> None:
    load = kind.load_state_dict

    @functools.wraps(load)
    def load_once(stream: Any, state_dict: Any) -> None:
        load(stream, state_dict)
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        vars(stream).pop("_prepare_ex_iterable_for_iteration", None)
        if any(name.startswith("slabloader.loader.") for name in callers):
            stream._state_dict = copy.deepcopy(state_dict)
            stream._prepare_ex_iterable_for_iteration = _ForgetsAtSecondIter(stream)

    kind.load_state_dict = load_once


class _ForgetsAtSecondIter:
    """Stands in for the method that each iter() calls once."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._was_called = stream, False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        stream = self._stream
        if self._was_called:
            stream._starting_state_dict = None
            del stream._prepare_ex_iterable_for_iteration
        self._was_called = True
        return type(stream)._prepare_ex_iterable_for_iteration(stream, *arguments, **options)


class StreamsWithOwnLoader(StreamSupport):
    def __init__(self, own_loader: str, workers_meet: bool) -> None:
        self.own_loader, self.workers_meet = own_loader, workers_meet

    @classmethod
    def recognise(cls, dataset: Any) -> StreamSupport | None:
        if _streams_in(dataset, "streaming.base.", "StreamingDataset"):
            return cls("streaming.StreamingDataLoader", workers_meet=True)
        if _streams_in(dataset, "litdata.", "StreamingDataset"):
            return cls("litdata.StreamingDataLoader", workers_meet=False)
        return None


class _SeededShuffle:
    """Stands in for a shuffle that seeds itself from the clock. It is as random, but has a seed."""

    def __init__(self, shuffle: Any) -> None:
        self._shuffle, self.__name__ = shuffle, shuffle.__name__
        self.seed(None)

    def seed(self, seed: int | None) -> int:
        seed = int.from_bytes(os.urandom(6), "little") if seed is None else seed
        self._pid, self._seeds = os.getpid(), str(seed)
        return seed

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._pid != os.getpid():  # This is the worker of some other loader.
            self.seed(None)
        generator = random.Random(self._seeds)
        self._seeds = str(generator.getrandbits(64))  # A pipeline may repeat itself.
        return self._shuffle(*arguments, **{**options, "rng": generator})


class WebDatasetStreams(StreamSupport):
    """Its shuffles are seeded from the clock, by a draw in the constructor, or by an epoch count."""

    def __init__(self, stages: list[Any]) -> None:
        self._stages = stages

    @classmethod
    def recognise(cls, dataset: Any) -> StreamSupport | None:
        pipelines = _streams_in(dataset, "webdataset.", "DataPipeline")
        return cls([stage for each in pipelines for stage in each.pipeline]) if pipelines else None

    def pin_order(self, pinned: Any, is_next_epoch: bool) -> Any:
        saved = (
            pinned if pinned is not None and len(pinned) == len(self._stages) else [None] * len(self._stages)
        )
        return [
            self._pin(stage, values, is_next_epoch) for stage, values in zip(self._stages, saved, strict=True)
        ]

    @staticmethod
    def _pin(stage: Any, pinned: Any, is_next_epoch: bool) -> Any:
        if _is(stage, "webdataset.", "detshuffle"):
            if pinned is not None:
                stage.seed, stage.epoch = pinned[0], pinned[1] + is_next_epoch
            return [stage.seed, stage.epoch]
        if not _is(stage, "webdataset.", "FilterFunction") or getattr(stage.f, "__name__", "") != "_shuffle":
            return None
        if stage.kw.get("seed") is not None:
            stage.kw["seed"] = stage.kw["seed"] if pinned is None else pinned
            return stage.kw["seed"]
        if stage.kw.get("rng") is not None or len(stage.args) > 2:  # The dataset holds its generator.
            return None
        if not isinstance(stage.f, _SeededShuffle):
            stage.f = _SeededShuffle(stage.f)
        return stage.f.seed(None if is_next_epoch else pinned)
