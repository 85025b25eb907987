"""Samplers, streams and datasets that keep their place or their randomness in all the usual ways."""

import random

import numpy as np
import torch
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import sampler as torchdata

from tests.loader import datasets
from tests.loader.datasets import Augmented, StatefulSampler, Stream, augmented
from tests.loader.helpers import seeded

SIZE = 22


class Position:
    position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Items(Position):
    """An iterator with a state."""

    def __init__(self, items, load=int):
        self.items, self.load = items, load

    def __iter__(self):
        return self

    def __next__(self):
        if self.position >= len(self.items):
            raise StopIteration
        self.position += 1
        return self.load(self.items[self.position - 1])


class StateOnIterator:
    def __iter__(self):
        return Items(torch.randperm(SIZE).tolist())


class OwnIterator(Items):
    def __init__(self):
        super().__init__(range(SIZE // 2), lambda half: [half, SIZE - 1 - half])

    def __iter__(self):
        self.position = 0
        return self


class GoesOn(Position):
    """Its state holds its whole order, and a new iter() goes on where the last one stood."""

    def __init__(self):
        self.order = random.Random(0).sample(range(SIZE), SIZE)

    def __iter__(self):
        while self.position < SIZE:
            self.position += 1
            yield self.order[self.position - 1]
        self.position, self.order = 0, random.Random(self.order[0]).sample(self.order, SIZE)

    def state_dict(self):
        return {"position": self.position, "order": self.order}

    def load_state_dict(self, state):
        vars(self).update(state)


class ShufflesInItsBody(Position):
    """Its state is a position in an order that its generator function draws."""

    start = 0

    def items(self):
        return range(SIZE)

    def load(self, index):
        return index

    def __iter__(self):
        self.position, self.start = self.start, 0
        for index in random.sample(self.items(), len(self.items()))[self.position :]:
            self.position += 1
            yield self.load(index)

    def load_state_dict(self, state):
        self.start = state["position"]


class DrawsAsItGoes(ShufflesInItsBody):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < SIZE:
            self.position += 1
            yield int(self.generator.integers(SIZE))


class StreamThatShufflesInItsBody(ShufflesInItsBody, Stream):
    items, load = Stream.share, Stream.load


class StreamThatIsItsOwnIterator(Items, Stream):
    def __init__(self):
        Stream.__init__(self)
        super().__init__([], augmented)

    def __iter__(self):
        self.items, self.position = self.share(), 0
        return self


class StreamWithStateOnIterator(Stream):
    def __iter__(self):
        return Items(self.share(), augmented)


class BufferedStream(Stream):
    """Shuffles through a buffer, with a generator of its own, and has no state."""

    def __init__(self):
        super().__init__()
        self.generator = random.Random(3)

    def __iter__(self):
        buffer = []
        for index in self.share():
            buffer.append(index)
            if len(buffer) > 6:
                yield self.load(buffer.pop(self.generator.randrange(len(buffer))))
        yield from map(self.load, buffer)


class LargeStateStream(datasets.CountingStream):
    def state_dict(self):
        return {**super().state_dict(), "buffer": "x" * 100_000}


class Transform:
    def __init__(self):
        self.legacy, self.steps = np.random.RandomState(1), [{"python": random.Random(2)}]

    def __call__(self, value):
        return value + self.legacy.standard_normal() + self.steps[0]["python"].random()


class HoldsGenerators(Augmented):
    """One lies deep inside a transform, one in a closure, and one is made on first use."""

    def __init__(self):
        super().__init__(SIZE)
        hidden = torch.Generator().manual_seed(4)
        self.transform, self.noise, self.late = Transform(), lambda: torch.rand((), generator=hidden), None

    def __getitem__(self, index):
        if self.late is None:
            self.late = np.random.default_rng(info.id if (info := get_worker_info()) else 9)
        return index, self.transform(0.0), self.noise(), self.late.random()


class LateCollator:
    generator = None

    def __call__(self, samples):
        self.generator = self.generator or random.Random(5)
        return [*torch.utils.data.default_collate(samples), self.generator.random()]


class CountsItsLoads(Position):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.position += 1
        return index, self.position, random.random()


class NeverRepeats(IterableDataset):
    def __iter__(self):
        return zip(random.Random().sample(range(1000), 40))


class CountsItsEpochs(IterableDataset):
    """Its workers share out one order, which follows from a count that it keeps to itself."""

    def __init__(self, short=False, counts_at_the_end=False):
        self.passes, self.short, self.counts_at_the_end = 0, short, counts_at_the_end

    def __iter__(self):
        self.passes += not self.counts_at_the_end
        order, info = random.Random(self.passes).sample(range(SIZE), SIZE), get_worker_info()
        share = order[info.id :: info.num_workers] if info else order
        yield from zip(share[:3] if self.short and info.id else share)
        self.passes += self.counts_at_the_end


class SamplerThatCounts:
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(range(SIZE), SIZE)


class Unseeded(IterableDataset):
    def __iter__(self):
        return zip(random.Random().sample(Stream().share(), len(Stream().share())))


def _sampled(make):
    return lambda: (Augmented(SIZE), {"sampler": make()})


def _torchdatas_batches():
    sampler = torchdata.RandomSampler(range(SIZE), generator=seeded())
    return Augmented(SIZE), {"batch_size": 1, "batch_sampler": torchdata.BatchSampler(sampler, 4, False)}


SAMPLERS = {
    "torch's shuffle": lambda: (Augmented(SIZE), {"shuffle": True}),
    "torch's distributed": _sampled(lambda: DistributedSampler(range(SIZE), 1, 0)),
    "torchdata's distributed": _sampled(lambda: torchdata.StatefulDistributedSampler(range(SIZE), 1, 0)),
    "torchdata's shuffle": _sampled(lambda: torchdata.RandomSampler(range(SIZE), generator=seeded())),
    "torchdata's, with replacement": _sampled(
        lambda: torchdata.RandomSampler(range(SIZE), True, 45, seeded())
    ),
    "torchdata's batches": _torchdatas_batches,
    "sampler that rewinds": _sampled(lambda: StatefulSampler(True)),
    "sampler that stays": _sampled(lambda: StatefulSampler(False)),
    "sampler that goes on": _sampled(GoesOn),
    "sampler with state on its iterator": _sampled(StateOnIterator),
    "sampler that is its own iterator": lambda: (
        Augmented(SIZE),
        {"batch_size": 1, "batch_sampler": OwnIterator()},
    ),
    "sampler that shuffles in its body": _sampled(ShufflesInItsBody),
    "sampler that draws as it goes": _sampled(DrawsAsItGoes),
}
DATASETS = {
    "dataset with generators": lambda: (HoldsGenerators(), {"shuffle": True}),
    "collator with a generator": lambda: (Augmented(SIZE), {"collate_fn": LateCollator()}),
    "dataset with a state": lambda: (CountsItsLoads(), {"shuffle": True}),
}
STREAMS = {
    "stream with no state": lambda: (Stream(), {}),
    "stream that shuffles": lambda: (datasets.ShuffledStream(), {}),
    "stream with a buffer": lambda: (BufferedStream(), {}),
    "stream that rewinds": lambda: (datasets.StatefulStream(), {}),
    "stream that stays": lambda: (datasets.StatefulStream(24, rewinds=False), {}),
    "stream that shuffles, stateful": lambda: (datasets.ShuffledStatefulStream(), {}),
    "stream that counts": lambda: (datasets.CountingStream(), {}),
    "stream with a large state": lambda: (LargeStateStream(), {}),
    "stream that shuffles in its body": lambda: (StreamThatShufflesInItsBody(), {}),
    "stream that is its own iterator": lambda: (StreamThatIsItsOwnIterator(), {}),
    "stream with state on its iterator": lambda: (StreamWithStateOnIterator(), {}),
    "stream and a collator's generator": lambda: (datasets.StatefulStream(), {"collate_fn": LateCollator()}),
}
ZOO = SAMPLERS | DATASETS | STREAMS
# Nothing but an error can keep these from losing samples.
UNREPEATABLE = {
    "stream that counts its epochs": lambda: (CountsItsEpochs(), {}),
    "stream that counts its ends": lambda: (CountsItsEpochs(counts_at_the_end=True), {}),
    "stream with no seed": lambda: (Unseeded(), {}),
    "sampler that counts its epochs": _sampled(SamplerThatCounts),
}
