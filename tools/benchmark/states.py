"""What a large state_dict costs while nobody saves it."""

import functools
import statistics
import time

import numpy as np
import psutil
import torch

import slabloader
from tools.benchmark.isolation import interleaved
from tools.benchmark.report import progress, section, spread, table, times

_LOADERS = {"torch": torch.utils.data.DataLoader, "drop-in": slabloader.DataLoader}
_WITHIN = 1.1


class Shuffled:
    """A sampler whose state holds its whole order."""

    def __init__(self, count):
        self.order, self.position = np.random.default_rng(0).permutation(count).tolist(), 0

    def __iter__(self):
        while self.position < len(self.order):
            self.position += 1
            yield self.order[self.position - 1]

    def state_dict(self):
        return {"order": self.order, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class Buffered(torch.utils.data.IterableDataset):
    """A stream whose state holds its shuffle buffer of 10,000 rows of 4 kB."""

    def __init__(self, count):
        self.count, self.position, self.buffer = count, 0, []

    def __iter__(self):
        self.buffer = self.buffer or [np.full(1000, row, np.float32) for row in range(10_000)]
        while self.position < self.count:
            self.position += 1
            slot = self.position * 7919 % len(self.buffer)
            row, self.buffer[slot] = self.buffer[slot], np.full(1000, self.position, np.float32)
            yield row

    def state_dict(self):
        return {"buffer": self.buffer, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


def _sampler(size):
    count = size(1_280_000)
    return {"dataset": range(count), "batch_size": 256, "sampler": Shuffled(count)}


def _stream(size):
    return {"dataset": Buffered(size(200_000)), "batch_size": 64}


_CASES = {"a sampler with 1.28 million indices": _sampler, "a stream with a buffer of 40 MB": _stream}


def _epoch(kind, case, size, **options):
    """Its seconds, and by how many bytes the trainer had grown at most."""
    loader, process = kind(**case(size), **options), psutil.Process()
    before = peak = process.memory_info().rss
    start = time.perf_counter()
    for step, _ in enumerate(loader):
        peak = peak if step % 256 else max(peak, process.memory_info().rss)
    return time.perf_counter() - start, peak - before


def run(options):
    progress("large states")
    workers = {"num_workers": options.workers}
    settings = {
        "no workers": {},
        f"{options.workers} workers": workers,
        f"{options.workers} workers, prefetch 16": {**workers, "prefetch_factor": 16},
    }
    results, rows = {}, []
    for about, case in _CASES.items():
        for label, setting in settings.items():
            trials = {
                name: functools.partial(_epoch, kind, case, options.size, **setting)
                for name, kind in _LOADERS.items()
            }
            found = results[f"{about}, {label}"] = interleaved(trials, options.rounds)
            theirs, ours = ([seconds for seconds, _ in found[name]] for name in _LOADERS)
            grown = statistics.median(size for _, size in found["drop-in"]) / 2**20
            share = statistics.median(ours) / statistics.median(theirs)
            verdict = times(share) if share <= _WITHIN else f"**{times(share)}**"
            rows.append([about, label, spread(theirs), spread(ours), verdict, f"{grown:.0f}"])
    intro = (
        f"Milliseconds per epoch (range). The share of torch's time is in bold where it is above {_WITHIN}."
    )
    header = "state", "setting", "torch", "drop-in", "share of torch's time", "growth of the trainer, MiB"
    return results, section("Large states", intro, table(header, rows))
