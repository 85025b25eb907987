"""What an unchanged script pays under install(), against torch, in the cases that suit us least."""

import functools
import multiprocessing
import random
import re
import statistics
import threading
import time
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader

import slabloader
from tools.benchmark import goals
from tools.benchmark.isolation import interleaved
from tools.benchmark.report import progress, section, table, times

_MIB = 1 << 20
_IMAGE = (3, 224, 224)
_RANKS = 8


class Made:
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Folder:
    """It lists its files as ImageFolder does, and a sample says what its worker has used so far."""

    def __init__(self, count):
        self.samples = [(f"train/n{at % 1000:08}/{at}.JPEG", at % 1000) for at in range(count)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return time.process_time(), psutil.Process().memory_full_info().uss if index == 15 else 0


def _workers_start(size, column):
    dataset, found = Folder(size(1_281_167)), []
    for _ in range(5):
        *_, (_, fourth) = zip(range(4), DataLoader(dataset, 4, num_workers=1), strict=False)
        found.append(float(fourth[column][-1]))
    return statistics.median(found) * (1000, 1 / _MIB)[column]


def _short_epoch(size):
    heap, seconds = [bytearray(b"x" * 40_000) for _ in range(size(40_000))], []
    for _ in range(9):
        began = time.perf_counter()
        list(DataLoader(range(16), 8, num_workers=2))
        seconds.append(time.perf_counter() - began)
    del heap
    return 1000 * statistics.median(seconds)


def _pinned_batch(size):
    """The accelerator is a stand-in, and the copy is real."""
    block = torch.zeros(64, *_IMAGE)
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: None
    torch.Tensor.pin_memory = lambda tensor: block.copy_(tensor)
    count, seconds = max(size(20), 4), []
    batches = iter(DataLoader([torch.ones(_IMAGE)] * 64 * count, 64, num_workers=1, pin_memory=True))
    for _ in range(count):
        time.sleep(0.1)
        began = time.thread_time()
        next(batches)
        seconds.append(time.thread_time() - began)
    return 1000 * statistics.median(seconds[3:])


def _used_mebibytes():
    found = re.findall(r"^(?:AnonPages|Shmem): +(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return sum(map(int, found)) / 1024


def _peak(train, size):
    """Of the whole machine, since torch's batches lie in files that no process may have mapped."""
    before, used, done = _used_mebibytes(), [], threading.Event()

    def watch():
        while not done.wait(0.002):
            used.append(_used_mebibytes())

    (watcher := threading.Thread(target=watch)).start()
    train(size)
    done.set()
    watcher.join()
    return max(used, default=before) - before


def _consume(loader, step_s):
    for _ in loader:
        time.sleep(step_s)


def _ranks(size):
    def uneven(index):
        time.sleep(0.3 if index % 13 == 9 else 0.01)
        return row

    def rank():
        _consume(DataLoader(Made(size(40), uneven), num_workers=2), 0.08)

    row = torch.ones(2 * _MIB)
    ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(_RANKS)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()


def _varied_shapes(size):
    clips = Made(size(200), lambda at: torch.ones(1).expand(int(2 ** random.Random(at).uniform(18, 23))))
    _consume(DataLoader(clips, num_workers=2), 0.01)


def _finished_loaders(size):
    loaders = [DataLoader([torch.ones(_IMAGE)] * 256, 32, num_workers=2) for _ in range(size(15))]
    for loader in loaders:
        _consume(loader, 0.02)


def _appending(size):
    def collate(rows):
        return functools.reduce(lambda batch, row: torch.cat([batch, row[None]]), rows[1:], rows[0][None])

    _consume(DataLoader([torch.ones(_IMAGE)] * size(192), 64, num_workers=1, collate_fn=collate), 0)


def _expanded_mask(size):
    def collate(rows):
        return torch.stack(rows), torch.ones(1024, 1024).triu(1).expand(len(rows), 1, 1024, 1024)

    _consume(DataLoader(torch.zeros(size(512), 1024), 32, num_workers=1, collate_fn=collate), 0.02)


# Each has its measurement, and its goal: a ratio to torch's figure, and an amount on top of that.
_CASES = {
    "a worker's start with 1.28 million listed files, CPU ms": (
        functools.partial(_workers_start, column=0),
        1.2,
        0,
    ),
    "that worker's private memory, MiB": (functools.partial(_workers_start, column=1), 1, 10),
    "an epoch of two batches in a trainer of 1.6 GB, ms": (_short_epoch, 1.1, 0),
    "`next()` of a pinned batch of 37 MiB, the trainer's CPU ms": (_pinned_batch, 1.2, 0),
    "8 ranks with batches of 8 MiB, peak MiB": (functools.partial(_peak, _ranks), 1, _RANKS * 2 * 8),
    "batches of 1 to 32 MiB, peak MiB": (functools.partial(_peak, _varied_shapes), 1, 2 * 32),
    "15 loaders in turn with batches of 18 MiB, peak MiB": (
        functools.partial(_peak, _finished_loaders),
        1,
        2 * 18,
    ),
    "`cat` in a loop up to 37 MiB, peak MiB": (functools.partial(_peak, _appending), 1, 2 * 37),
    "a mask of 4 MiB expanded 32 times, peak MiB": (functools.partial(_peak, _expanded_mask), 1, 2 * 4),
}


def _trial(measure, size, is_installed):
    torch.set_num_threads(1)
    if is_installed:
        slabloader.install()
    return measure(size)


def run(options):
    results, rows = {}, []
    for name, (measure, ratio, extra) in _CASES.items():
        progress(name)
        sides = {
            side: functools.partial(_trial, measure, options.size, side == "ours")
            for side in ("torch", "ours")
        }
        found = results[name] = interleaved(sides, options.rounds)
        theirs, ours = (max(statistics.median(each), 1e-3) for each in found.values())
        goals.at_most(name, ours / theirs, round(ratio + extra / theirs, 2))
        rows.append([name, *map(_spread, found.values()), times(ours / theirs)])
    intro = (
        "Torch's loader with and without `install()`, which is what `slabloader run` calls. Lower is better. "
        "A peak is that of the whole machine's anonymous and shared memory. The pinned batch is copied for "
        "real, but its accelerator is a stand-in."
    )
    return results, section(
        "An unchanged script", intro, table(("case", "torch", "installed", "ratio"), rows)
    )


def _spread(values):
    digits = 2 if max(values) < 10 else 0
    return "{:,.{n}f} ({:,.{n}f}-{:,.{n}f})".format(
        statistics.median(values), min(values), max(values), n=digits
    )
