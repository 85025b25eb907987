"""The ways to get batches to a GPU, and data in which any foreign byte shows."""

import os
import signal
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import slabloader

BATCH, BATCHES = 16, 48
ROW = 1 << 14  # float32s, for batches of 1 MiB


class Ramp(Dataset[Any]):
    """Sample i is a row that is i throughout, and i. With a `fuse`, it kills one worker halfway."""

    def __init__(self, row: int = ROW, fuse: Path | None = None) -> None:
        self.row, self.fuse = row, fuse

    def __len__(self) -> int:
        return BATCH * BATCHES

    def __getitem__(self, index: int) -> Any:
        if self.fuse and index == len(self) // 2 and not self.fuse.exists():
            self.fuse.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.full(self.row, index, np.float32), index


def changed(results: list[torch.Tensor]) -> list[int]:
    """The numbers of the batches of a Ramp that are not what they were."""
    if len(results) != BATCHES:
        raise AssertionError(f"{len(results)} of {BATCHES} batches came")
    expected = torch.arange(BATCH * BATCHES).view(BATCHES, BATCH, 1)
    return [at for at, rows in enumerate(results) if (rows.cpu() != expected[at]).any()]


def stock(dataset: Any, batch_size: int = BATCH, **options: Any) -> Any:
    return DataLoader(dataset, batch_size, pin_memory=True, **options)


def unchanged(dataset: Any, batch_size: int = BATCH, **options: Any) -> Any:
    """Torch's loader, in a process that is under `slabloader run`."""
    return stock(dataset, batch_size, **options)


def fallback(dataset: Any, batch_size: int = BATCH, **options: Any) -> Any:
    """The drop-in, in a process whose driver has been made to refuse the fence."""
    return drop_in(dataset, batch_size, **options)


def plug_in(dataset: Any, batch_size: int = BATCH, **options: Any) -> Any:
    return DataLoader(dataset, batch_size, collate_fn=slabloader.Collator(pin_memory=True), **options)


def drop_in(dataset: Any, batch_size: int = BATCH, **options: Any) -> Any:
    return slabloader.DataLoader(dataset, batch_size, pin_memory=True, **options)


def on_device(dataset: Any, batch_size: int = BATCH, **options: Any) -> Any:
    return slabloader.DataLoader(dataset, batch_size, device="cuda", **options)
