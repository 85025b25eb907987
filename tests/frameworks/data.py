"""Small datasets whose batches show both the order and the random numbers."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def augmented(index):
    noise = [random.random(), np.random.rand(), torch.rand(()).item()]
    return {"index": index, "x": torch.tensor(noise)}


class Augmented(Dataset):
    def __init__(self, length, bad=()):
        self.length, self.bad = length, bad

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"file {index} is corrupt")
        return augmented(index)


class Stream(IterableDataset):
    """It has no length and no state."""

    def __init__(self, length, bad=()):
        self.length, self.samples = length, Augmented(length, bad)

    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(self.samples.__getitem__, range(first, self.length, step))


def stamped(batch):
    """A batch_transform."""
    return {**batch, "stamp": torch.ones(len(batch["index"]))}


def plain(batch):
    return {name: batch[name].tolist() for name in ("index", "x")}


def listed(loader):
    return [plain(batch) for batch in loader]


OPTIONS = {
    "max_retries": 5,
    "on_error": "replace",
    "max_bad_fraction": 0.5,
    "prefetch_memory": "64MiB",
    "batch_transform": stamped,
}
WORKER_OPTIONS = {**OPTIONS, "sample_timeout": "90s", "worker_memory_limit": "8GiB"}


def options_of(loader):
    return {name: getattr(loader, name) for name in WORKER_OPTIONS}
