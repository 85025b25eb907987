"""The datasets, samplers and collate functions from which programs are drawn.

Each writes the calls that it gets into a Journal. The trainer's journal is compared whole. A worker's shows
in the samples that it makes, so a call too many in there changes a later batch.
"""

import collections
import io
import json
import random
import zlib

import numpy as np
import torch
from PIL import Image
from torch.utils import data

LENGTH = 24
Pair = collections.namedtuple("Pair", "left right")


class Journal(list):
    def stamp(self):
        return zlib.crc32(repr(self).encode())


class Lazy:
    """A sample that notices when anything but the program looks at it."""

    def __init__(self, index):
        self.index, self.looks = index, 0

    def _look(self, *_):
        self.looks += 1
        return "lazy"

    __repr__ = __str__ = getpixel = _look
    width = height = property(lambda self: len(self._look()))


def jpeg(index):
    pixels = np.random.default_rng(index).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return Image.open(file)


# Any collate function can take these. The large ones get slabs of their own.
STACKABLE = {
    "numbers": lambda at: (at, at / 2, at % 2 == 0, np.float32(at), str(at)),
    "draws": lambda at: [torch.rand(3), np.random.rand(2), random.random()],
    "large": lambda at: {"image": torch.full((3, 48, 48), float(at)), "mask": np.full((96, 96), at)},
    "nested": lambda at: Pair({"a": [torch.tensor(at), at]}, collections.OrderedDict(b=np.arange(3) + at)),
    "views": lambda at: torch.arange(at, at + 24.0).reshape(2, 3, 4).permute(2, 0, 1)[1:],
    "clips": lambda at: torch.full((2, 3, 4, 5), float(at)).contiguous(memory_format=torch.channels_last),
    "mixed floats": lambda at: np.full(5, at, np.float64 if at % 5 == 4 else np.float32),
    "mixed numbers": lambda at: at if at % 3 else at + 0.5,
}
FAILING = {
    "bad record": lambda at: json.loads("{" if at % 11 == 5 else str(at)),
    "missing key": lambda at: {}[at] if at % 11 == 5 else at,
    "odd shape": lambda at: torch.zeros(3 if at % 11 == 5 else 2),
}
UNSTACKABLE = {"lazy": Lazy, "jpeg": jpeg}


class Plain:
    def __init__(self, make, journal):
        self.make, self.journal, self.offset = make, journal, 0

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        self.journal.append(("load", index))
        return self.make(index + self.offset), self.journal.stamp()

    def describe(self, index):
        self.journal.append("describe")


class Stateful(Plain):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rng = np.random.default_rng(3)

    def __getitem__(self, index):
        return *super().__getitem__(index), self.rng.random()

    def state_dict(self):
        self.journal.append("state_dict")
        return {}

    def load_state_dict(self, state):
        self.journal.append("load_state_dict")


class Together(Plain):
    def __getitems__(self, indices):
        self.journal.append(("load together", type(indices), list(indices)))
        return [self[index] for index in indices]


class Stream(Stateful, data.IterableDataset):
    def __iter__(self):
        self.journal.append("iter")
        worker = data.get_worker_info()
        return map(self.__getitem__, range(worker.id, 20, worker.num_workers) if worker else range(20))


class Generating(Plain, data.IterableDataset):
    def __iter__(self):
        for index in torch.randperm(10).tolist():
            yield self[index]


def tensors(make, journal):
    return data.TensorDataset(torch.rand(LENGTH, 4), torch.arange(LENGTH))


DATASETS = {
    **{kind.__name__: kind for kind in (Plain, Stateful, Together, Stream, Generating)},
    "tensors": tensors,
    "subset of tensors": lambda *parts: data.Subset(tensors(*parts), list(range(LENGTH))),
    "split": lambda *parts: data.random_split(Plain(*parts), [LENGTH, 0])[0],
    "concatenation": lambda *parts: data.ConcatDataset([Plain(*parts), Stateful(*parts)]),
}


def change(dataset):
    """As a program does that relabels its data or narrows it while it trains."""
    if isinstance(dataset, data.Subset):
        dataset.indices = dataset.indices[::-1]
    elif isinstance(dataset, data.TensorDataset):
        dataset.tensors = dataset.tensors[0].add_(1), -dataset.tensors[1]
    elif isinstance(dataset, Plain):
        dataset.offset += 1


class Onward:
    """It goes on across epochs, so each index that is drawn too early is missing later."""

    def __init__(self, journal):
        self.journal, self.drawn = journal, 0

    def __iter__(self):
        self.journal.append("sample")
        for _ in range(LENGTH):
            self.drawn += 1
            self.journal.append(("draw", self.drawn))
            yield (self.drawn * 7 + int(torch.randint(2, ()))) % LENGTH

    def state_dict(self):
        self.journal.append("state_dict of the sampler")
        return {}

    def load_state_dict(self, state):
        self.journal.append("load_state_dict of the sampler")


SAMPLERS = {
    "in order": lambda dataset, journal: {},
    "shuffled": lambda dataset, journal: {"shuffle": True},
    "own generator": lambda dataset, journal: {
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "replacing": lambda dataset, journal: {"sampler": data.RandomSampler(dataset, True, 40)},
    "weighted": lambda dataset, journal: {"sampler": data.WeightedRandomSampler(torch.rand(LENGTH), 20)},
    "subset": lambda dataset, journal: {"sampler": data.SubsetRandomSampler(range(3, 21))},
    "distributed": lambda dataset, journal: {"sampler": data.DistributedSampler(dataset, 2, 1)},
    "onward": lambda dataset, journal: {"sampler": Onward(journal)},
}


def wrapping(samples):
    return {"batch": data.default_collate(samples), "mask": torch.rand(len(samples)) < 0.5}


def aliasing(samples):
    tokens = torch.cat([torch.full((1, 6000), float(len(samples))) + row for row in range(len(samples))])
    return samples, tokens, tokens[:, 1:], tokens[0].expand(3, -1), np.ones((len(samples), 9000))


def growing(samples):
    usual = torch.zeros(20_000)
    return samples, torch.cat([torch.rand(9000) for _ in range(3)], out=usual.resize_(0))


def shrinking(samples):
    for image in (sample[0] for sample in samples if isinstance(sample[0], Image.Image)):
        image.thumbnail((8, 8))
    return samples


STACKING = {"default": None, "wrapping": wrapping}
LISTING = {"list": list, "aliasing": aliasing, "growing": growing, "shrinking": shrinking}
