"""Under sample seeding, the oracle is the same loader without workers, which loads each batch whole."""

import multiprocessing
import os

from slabloader import DataLoader
from slabloader.loader.execution.process import parts
from tests.loader.helpers import seeded

WIDE = 20_000  # so that batches lie in slabs
FORK = multiprocessing.get_context("fork")


def by_sample(dataset, batch_size=4, **options):
    options.setdefault("shuffle", "sampler" not in options)
    return DataLoader(dataset, batch_size, **{"seeding": "sample", "generator": seeded(), **options})


def ahead(dataset, batch_size=4, **options):
    options = {"num_workers": 2, "persistent_workers": True, "prefetch_next_epoch": True, **options}
    return by_sample(dataset, batch_size, **options)


def always_split(monkeypatch):
    """Or quick samples would not be worth it."""
    monkeypatch.setattr(parts, "_SHORTEST_PART_S", 1e-9)


class Loads:
    """Counts the loads of each sample in any process, and keeps who did the last."""

    def __init__(self, size):
        self.counts, self.pids = FORK.RawArray("i", size), FORK.RawArray("i", size)

    def __call__(self, index):
        self.counts[index] += 1
        self.pids[index] = os.getpid()

    def total(self):
        return sum(self.counts)
