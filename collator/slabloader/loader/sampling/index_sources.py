"""One epoch's batches of indices, by number, drawn when torch would draw them.

reach() may run the user's sampler, and get() never does. Both can be repeated, so an interrupt
between them loses nothing.
"""

import copy
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from slabloader.introspect.checksum import checksum
from slabloader.loader.config import Config
from slabloader.loader.sampling.randomness import Generators, Snapshot, differing
from slabloader.loader.sampling.sampler_state import SamplerState
from slabloader.torch_internals import randperm

# How many of an epoch's indices may stand in for bad samples. Each worker is sent them all.
MAX_SPARES = 16_384
_MAX_SAVED_SPARES = 1024  # The spares of a sampler that has its own state are stored in ours.
_SPARES_FROM_A_BATCH, _SPARES_FOR_A_BATCH = 16, 32  # These are for a sampler that must not be read ahead.
_COUNTED_AT_ONCE = 4096

_STOCK_ITER = {
    kind: kind.__iter__
    for kind in (
        BatchSampler,
        DistributedSampler,
        RandomSampler,
        SequentialSampler,
        SubsetRandomSampler,
        WeightedRandomSampler,
    )
}


class IndexSource:
    state: SamplerState | None = None
    is_drawing = False  # It stays set if an interrupt lands in the sampler, which ends a generator.

    def __init__(self) -> None:
        self.asked = 0  # This is the most batches that reach() was asked for.
        self.drawn = sys.maxsize  # get() works for the numbers below this.
        self.exhausted = False
        self.before_draw: Snapshot = {}  # These are the generators that the first draw used, from before it.
        self.spares_so_far: list[Any] = []
        self.sizes: list[tuple[int, int, int]] = []  # Each change of size has (number, position, size).

    def reach(self, count: int) -> None:
        """Draws until there are `count` batches, or no more."""

    def get(self, number: int) -> Any:
        """Returns what the sampler gave. A memoryview stands for a list of ints."""

    def position(self, number: int) -> int:
        """Counts the samples that come before this batch. Only sample seeding asks."""
        raise NotImplementedError

    def anchor(self, number: int, position: int) -> None:
        """Tells a source that was opened in mid-epoch how many samples came before a batch."""

    def forget(self, below: int) -> None:
        pass

    def spares(self) -> list[Any]:
        """Returns the indices that may stand in for bad samples, where all batches have the same."""
        return []

    def spares_for(self, number: int) -> list[Any] | None:
        """Returns the spares of one batch, where each has its own."""

    def inherit_spares(self, spares: list[Any], drawn: int) -> None:
        """Takes over those that a saved loader had found in its first `drawn` batches."""


def _has_another_size(batches: BatchSampler, size: int | None, drawn: int) -> bool:
    """A program may change the size in mid-epoch. With drop_last, torch reads it only once."""
    return batches.batch_size != size and not (drawn and batches.drop_last)


class StreamSource(IndexSource):
    """It never ends, and has no indices. get() gives a batch's size, if that is not the loader's own."""

    def __init__(self, sampler: Any, usual: int | None) -> None:
        super().__init__()
        self._batches = sampler if type(sampler) is BatchSampler else None
        self._size, self._changes = usual, list[tuple[int, int]]()

    def reach(self, count: int) -> None:
        if count > self.asked:
            batches = self._batches
            if batches is not None and _has_another_size(batches, self._size, self.asked):
                self._changes.append((self.asked, int(batches.batch_size)))
                self._size = batches.batch_size
            self.asked = count

    def get(self, number: int) -> int | None:
        for first, size in reversed(self._changes):
            if first <= number:
                return size
        return None


class ArraySource(IndexSource):
    """Torch's BatchSampler over one of its own samplers, with no Python object for an index."""

    def __init__(self, batches: BatchSampler, generators: Generators, runs_out: bool) -> None:
        super().__init__()
        self._batches, self._generators, self._runs_out = batches, generators, runs_out
        self._shuffler: torch.Generator | None = None  # A RandomSampler shuffles again as it runs out.
        self._sampler: Any = batches.sampler
        self._indices: memoryview | range | None = None
        self._size = self._first = self._origin = self._full_batches = 0  # They follow the last of `sizes`.
        self._counted = 0, memoryview(b"")  # This is a part of a range as an array, after its start.

    @staticmethod
    def can_stand_for(batches: Any) -> bool:
        if not (type(batches) is BatchSampler and is_stock(batches) and is_stock(batches.sampler)):
            return False
        sampler: Any = batches.sampler
        if type(sampler) is RandomSampler:
            return not sampler.replacement and vars(sampler).get("_num_samples", 0) is None
        # SubsetRandomSampler reads its list as it goes, and a program may change that meanwhile.
        return type(sampler) not in (BatchSampler, SubsetRandomSampler)

    def reach(self, count: int) -> None:
        if count <= self.asked:
            return
        if self._indices is None:
            before = self._generators.snapshot()
            indices, self._shuffler = self._generators.isolated(_all_indices)(self._sampler)
            self.before_draw = differing(before, self._generators.snapshot())
            self._cut(len(indices), *(self.sizes[-1] if self.sizes else (0, 0, self._batches.batch_size)))
            self._indices = indices
        elif _has_another_size(self._batches, self._size, self.asked) and self.asked < self.drawn:
            self._cut(len(self._indices), self.asked, self.position(self.asked), self._batches.batch_size)
        if self.asked <= self._full_batches < count and self._runs_out and self._shuffler is not None:
            self._run_out()
        self.asked = count

    def _cut(self, length: int, first: int, origin: int, size: int) -> None:
        """The batches from number `first` on have this size."""
        full, rest = divmod(length - origin, size)
        self.sizes = [*(each for each in self.sizes if each[0] < first), (first, origin, size)]
        self._full_batches, self.exhausted = first + full, True
        self.drawn = first + full + (rest > 0 and not self._batches.drop_last)
        self._first, self._origin, self._size = first, origin, size

    def _run_out(self) -> None:
        """RandomSampler shuffles once more as it ends, and gives some of that if the dataset was resized."""
        assert self._indices is not None
        sampler, length, shuffler, self._shuffler = self._sampler, len(self._indices), self._shuffler, None
        if (more := sampler.num_samples % length) or sampler.generator is not None:
            order = randperm(length, shuffler)
            if more:
                self._indices = np.concatenate([self._indices, order[:more]]).view("q").data
                self._cut(length + more, *self.sizes[-1])

    def position(self, number: int) -> int:
        first, origin, size = next(each for each in reversed(self.sizes or [(0, 0, 0)]) if each[0] <= number)
        return origin + (number - first) * size

    def get(self, number: int) -> Any:
        if number >= self._first:
            start = self._origin + (number - self._first) * self._size
            stop = start + self._size
        else:
            start, stop = self.position(number), self.position(number + 1)
        if type(indices := self._indices) is not range:
            return indices[start:stop]  # type: ignore[index]
        offset, counted = self._counted
        if start < offset or min(stop, len(indices)) > offset + len(counted):
            end = min(stop + _COUNTED_AT_ONCE, len(indices))
            offset, counted = self._counted = start, np.arange(start, end, dtype="q").data
        return counted[start - offset : stop - offset]

    def spares(self) -> list[Any]:
        self.reach(1)
        assert self._indices is not None
        return list(self._indices[:: len(self._indices) // MAX_SPARES + 1])


def is_stock(sampler: Any) -> bool:
    return _STOCK_ITER.get(type(sampler), False) is getattr(type(sampler), "__iter__", None)


def starts_over(sampler: Any) -> bool:
    """Whether it is known that reading further ahead takes nothing from its next epoch."""
    if type(sampler) is BatchSampler and is_stock(sampler):
        return starts_over(sampler.sampler)
    return is_stock(sampler) or type(sampler) in (list, tuple, range, np.ndarray, torch.Tensor)


def _all_indices(sampler: Any) -> tuple[memoryview | range, torch.Generator | None]:
    """Makes the same draws as the sampler's own __iter__. It also returns a RandomSampler's generator."""
    kind, generator = type(sampler), None
    if kind is SequentialSampler:
        return range(len(sampler.data_source)), None
    if kind is RandomSampler:
        length, generator = len(sampler.data_source), sampler.generator
        if generator is None:
            generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        if not sampler.num_samples // length:  # It has shrunk in between. An empty one raises, as in torch.
            return randperm(length, generator)[: sampler.num_samples].view("q").data, None
        indices = randperm(length, generator)
    elif kind is WeightedRandomSampler:
        weights, count = sampler.weights, sampler.num_samples
        drawn = torch.multinomial(weights, count, sampler.replacement, generator=sampler.generator)
        indices = drawn.cpu().numpy()
    else:
        indices = np.fromiter(sampler, np.int64)
    return indices.view("q").data, generator


class SamplerSource(IndexSource):
    """Any sampler. Its batches are numbered from `first`."""

    def __init__(
        self,
        iterator: Iterator[Any],
        generators: Generators,
        first: int,
        state: SamplerState | None,
        config: Config,
        has_positions: bool,
    ) -> None:
        super().__init__()
        self.drawn = self._first = self._floor = first
        self._iterator, self._generators, self.state = iterator, generators, state
        self._batched, self._needs_spares = config.batched, config.on_error == "replace"
        self._batches: dict[int, Any] = {}
        self._spared = first  # The batches below this have given their spares.
        self._next = generators.isolated(next)
        self._has_positions, self._positions = has_positions, {first: 0}

    def take_over(self, batches: list[Any]) -> None:
        """Puts batches that a saved loader had drawn before those of the iterator."""
        for number, indices in enumerate(batches, self.drawn):
            self._batches[number] = indices
            self._count(number, indices)
        self.drawn = self._first = self.drawn + len(batches)

    def reach(self, count: int) -> None:
        while self.drawn < count and not self.exhausted and not self.is_drawing:
            self.is_drawing = True
            try:
                before = self._generators.snapshot() if self.drawn == self._first else None
                self._keep(self._next(self._iterator))
                if before is not None:
                    self.before_draw = differing(before, self._generators.snapshot())
            except StopIteration:
                self.exhausted = True
            except Exception:
                self.is_drawing = False
                raise
            self.is_drawing = False
            if self.state is not None and self.state.is_kept:
                self.state.note_step(None if self.exhausted else self.drawn)
        if count > self.asked:
            self.asked = count

    def _keep(self, indices: Any) -> None:
        if type(indices) is list or type(indices) is np.ndarray:
            indices = copy.copy(indices)  # Some samplers refill one list.
        gives_spares = self._needs_spares and self.drawn >= self._spared and not self._has_spares()
        if (gives_spares or self._has_positions) and isinstance(indices, Iterator):
            indices = list(indices)
        if gives_spares:  # Each batch gives as many, so that none need be counted.
            rows, picks = list(indices) if self._batched else [indices], range(_SPARES_FROM_A_BATCH)
            self.spares_so_far += [rows[at * len(rows) // len(picks)] for at in picks if rows]
            self._spared = self.drawn + 1
        self._count(self.drawn, indices)
        if self.drawn >= self._floor:
            self._batches[self.drawn] = indices
        self.drawn += 1

    def _count(self, number: int, indices: Any) -> None:
        if self._has_positions:
            self._positions[number + 1] = self._positions[number] + (len(indices) if self._batched else 1)
            if number < self._floor:
                del self._positions[number]

    def position(self, number: int) -> int:
        return self._positions[min(number, self.drawn)]

    def anchor(self, number: int, position: int) -> None:
        shift = position - self.position(number)
        self._positions = {at: each + shift for at, each in self._positions.items()}

    def get(self, number: int) -> Any:
        return self._batches.get(number)

    def forget(self, below: int) -> None:
        for number in range(self._floor, min(below, self.drawn)):
            self._batches.pop(number, None)
            self._positions.pop(number, None)
        self._floor = max(self._floor, below)
        if self.state is not None:
            self.state.forget(below)

    def spares_for(self, number: int) -> list[Any]:
        """They come from no later batch, which a sampler that goes on across epochs would then lose."""
        batches = max(number + 1, 2)  # The first may be all bad.
        self.reach(batches)
        count = min(batches * _SPARES_FROM_A_BATCH, len(self.spares_so_far))
        draw, chosen = random.Random(number).random, self.spares_so_far
        if count > _SPARES_FOR_A_BATCH:  # An even stride could meet only bad samples that come in a pattern.
            chosen = [chosen[int(draw() * count)] for _ in range(_SPARES_FOR_A_BATCH)]
        else:
            chosen = chosen[:count]
        return list({each if type(each) in (int, str) else id(each): each for each in chosen}.values())

    def _has_spares(self) -> bool:
        wanted = _MAX_SAVED_SPARES if self.state is not None and self.state.is_kept else MAX_SPARES
        return len(self.spares_so_far) >= wanted

    def inherit_spares(self, spares: list[Any], drawn: int) -> None:
        if spares:
            self.spares_so_far, self._spared = list(spares), drawn


def plain_indices(indices: Any) -> Any:
    """Returns them as numbers, strings, lists and tuples, which a state can hold, or else None."""
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    if type(indices) in (list, tuple, range):
        values = [value if type(value) is int else plain_indices(value) for value in indices]
        return None if None in values else tuple(values) if type(indices) is tuple else values
    return indices if type(indices) in (int, float, bool, str) else None


def fingerprint_of(indices: Any) -> int:
    """It tells whether a sampler has repeated its order. Stored states hold it, so it never changes."""
    if (values := plain_indices(indices)) is None:
        return checksum(indices)

    def listed(value: Any) -> Any:
        return [*map(listed, value)] if type(value) in (list, tuple) else value

    return zlib.crc32(repr(listed(values if type(values) in (list, tuple) else [values])).encode())


def fingerprint(source: IndexSource, number: int) -> int | None:
    indices: Any = source.get(number) if 0 <= number < source.drawn else None
    return None if indices is None else fingerprint_of(indices)
