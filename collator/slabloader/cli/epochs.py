"""One pass over a loader, either timed or inspected. Inspecting is slow, so no pass does both."""

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from slabloader.cli.fingerprint import Fingerprint, fingerprint
from slabloader.system.memory import family_memory

_MEMORY_INTERVAL_S = 0.1  # A reading takes several milliseconds for each process.


@dataclasses.dataclass(frozen=True)
class Timing:
    total_s: float
    first_batch_s: float  # It is 0 if there was no batch.


@dataclasses.dataclass(frozen=True)
class Inspection:
    batches: list[Fingerprint]
    added_bytes: int


def seed_everything() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def time_epoch(loader: Iterable[Any], most: int | None = None) -> Timing:
    seed_everything()
    start, first = time.perf_counter(), 0.0
    for _ in itertools.islice(loader, most):
        first = first or time.perf_counter() - start
    return Timing(time.perf_counter() - start, first)


def inspect_epoch(loader: Iterable[Any], most: int | None = None, seconds: float = math.inf) -> Inspection:
    """Stops after `most` batches, or `seconds` after the first."""
    before = peak = family_memory()
    batches: list[Fingerprint] = []
    next_reading = first = 0.0
    seed_everything()
    for batch in itertools.islice(loader, most):
        batches.append(fingerprint(batch))
        first = first or time.monotonic()
        if time.monotonic() > next_reading:
            peak = max(peak, family_memory())
            next_reading = time.monotonic() + _MEMORY_INTERVAL_S
        if time.monotonic() - first > seconds:
            break
    return Inspection(batches, peak - before)
