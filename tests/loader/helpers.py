import random

import numpy as np
import pytest
import torch

import slabloader

TorchLoader = torch.utils.data.DataLoader

both_loaders = pytest.mark.parametrize(
    "loader_type", [TorchLoader, slabloader.DataLoader], ids=["torch", "ours"]
)
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])
MODES = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


def as_rank(monkeypatch, rank, ranks=2):
    """A real process group would need a process for each rank."""
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: ranks)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)


def next_draws():
    return [random.random(), np.random.rand(), torch.rand(1)]


def epochs(loader, count=2):
    return [list(loader) for _ in range(count)]


def indices_of(batches):
    return [index for batch in batches for index in batch[0].tolist()]


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "slabloader"]
