"""Datasets and samplers for the loader's tests. They are here so that spawned workers can import them."""

import ctypes
import os
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import slabloader


def augmented(index, width=3):
    """Draws from all three generators, and leaves a Gaussian cached in two."""
    noise = np.float32(random.gauss(0, 1) + np.random.standard_normal())
    return index, np.full(width, index + noise, np.float32), torch.rand(2)


class Augmented:
    def __init__(self, size=40, width=3):
        self.size, self.width = size, width

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return augmented(index, self.width)

    def describe(self, index):
        return f"file-{index}.jpg"


class Together(Augmented):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Finished(Augmented):
    def __getitems__(self, indices):
        return torch.utils.data.default_collate([self[index] for index in indices])


def unchanged(batch):
    return batch


class Stream(IterableDataset):
    """Each worker has a share of another length."""

    def __init__(self, size=23):
        self.size = size

    def share(self):
        info = get_worker_info()
        return range(self.size) if info is None else range(100 * info.id, 93 * info.id + self.size)

    def load(self, index):
        return augmented(index)

    def __iter__(self):
        return map(self.load, self.share())


class StatefulStream(Stream):
    """Goes on from its state once. With `rewinds`, its state at the end is that of the next start."""

    def __init__(self, size=23, rewinds=True):
        super().__init__(size)
        self.rewinds, self.position, self.start = rewinds, 0, 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for index in self.share()[self.position :]:
            sample = self.load(index)
            self.position += 1
            yield sample
        if self.rewinds:
            self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class ShuffledStream(Stream):
    """Shuffles in iter(), from all three global generators."""

    def share(self):
        share = random.sample(super().share(), len(super().share()))
        return np.random.permutation(share)[torch.randperm(len(share)).numpy()].tolist()


class ShuffledStatefulStream(ShuffledStream, StatefulStream):
    """Its state is the position alone."""

    def __iter__(self):
        self.position, self.start = self.start, 0
        return map(self._load_and_count, self.share()[self.position :])

    def _load_and_count(self, index):
        sample = self.load(index)
        self.position += 1
        return sample


class CountingStream(Stream):
    """Counts its own epochs, which show in its samples. A new iter() goes on where the last one stood."""

    rounds = position = 0

    def __iter__(self):
        while self.position < len(self.share()):
            sample = self.load(1000 * self.rounds + self.share()[self.position])
            self.position += 1
            yield sample
        self.rounds, self.position = self.rounds + 1, 0

    def state_dict(self):
        return {"rounds": self.rounds, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class StatefulSampler:
    """Has its own randomness, which nothing but its state can repeat."""

    def __init__(self, rewinds):
        self.rewinds, self.round, self.position, self.start = rewinds, 0, 0, 0

    def __len__(self):
        return 14

    def __iter__(self):
        self.position, self.start = self.start, 0
        for index in random.Random(self.round).sample(range(14), 14)[self.position :]:
            self.position += 1
            yield index
        if self.rewinds:
            self.round, self.position = self.round + 1, 0

    def state_dict(self):
        return {"round": self.round, "position": self.position}

    def load_state_dict(self, state):
        self.round, self.start = state["round"], state["position"]


class Tries:
    """Counts across processes and their deaths, in files."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def add(self, name):
        with open(self.folder / f"try-{name}", "ab") as file:
            file.write(b".")
            return file.tell()

    def count(self, name):
        path = self.folder / f"try-{name}"
        return path.stat().st_size if path.exists() else 0


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def exit_at_once():
    os._exit(3)


def exit_politely():
    raise SystemExit(0)


def sleep():
    time.sleep(1000)


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(1000)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def fail():
    raise ValueError("corrupt")


class Trouble:
    """Calls `act` on the first `times` loads of the given indices."""

    def __init__(self, folder, indices, act, times=1):
        self.tries, self.indices, self.act, self.times = Tries(folder), set(indices), act, times

    def __call__(self, index):
        if index in self.indices and self.tries.add(index) <= self.times:
            self.act()


class Troubled(Augmented):
    def __init__(self, trouble, size=40, width=3):
        super().__init__(size, width)
        self.trouble = trouble

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        self.trouble(index)
        return sample


class TroubledTogether(Troubled, Together):
    pass


class TroubledFinished(Troubled, Finished):
    pass


class _TroubledLoads:
    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def load(self, index):
        sample = augmented(index)
        self.trouble(index)
        return sample


class TroubledStream(_TroubledLoads, Stream):
    pass


class TroubledStatefulStream(_TroubledLoads, StatefulStream):
    pass


class TroubledShuffledStream(_TroubledLoads, ShuffledStatefulStream):
    pass


class TroubledCountingStream(_TroubledLoads, CountingStream):
    pass


class Calls:
    """A dataset of `function(index)`."""

    def __init__(self, function, size=8):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


class OwnDraws(Augmented):
    def __getitem__(self, index):
        time.sleep(0.001 * (index % 3))  # so that concurrent samples end out of order
        return index, slabloader.rng().random(self.width), slabloader.rng().integers(1 << 40)
