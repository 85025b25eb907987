"""Measures SharedCache and SharedList: python tools/bench_cache.py [copies] [fill] [reads] [digest] [list]

It prints Markdown, and takes about a minute on two idle cores.

copies  Two ranks of two workers, which share nothing but a key, shuffle all samples twice. The memory that
        they hold, less what they held before, is given in multiples of the data.
fill    fill()'s rate for three sizes of dataset, with and without the time that its workers take to start.
reads   What one read of a cached sample costs, beside unpickling it.
digest  What it costs a process, in each epoch, to see whether its dataset has changed.
list    What a million paths add to the private memory of each of four workers that read them all.
"""

import contextlib
import multiprocessing
import os
import pickle
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch
from benchmark.report import machine, ms, progress, section, table
from torch.utils.data import DataLoader

from slabloader.datasets import SharedCache, SharedList
from slabloader.introspect.digest import digest
from slabwatch.units import format_size

SAMPLES, SAMPLE_BYTES = 4000, 64 << 10
PATHS = 1_000_000
FILL_SAMPLE_BYTES = 16 << 10


class Scans:
    """Takes `load_s` of CPU time for each sample, and counts its loads in the length of a file."""

    def __init__(self, length, sample_bytes, load_s=0.0, counter=None):
        self.length, self.sample_bytes, self.load_s, self.counter = length, sample_bytes, load_s, counter

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.counter:
            with open(self.counter, "ab") as counter:
                counter.write(b".")
        done = self.load_s and time.process_time() + self.load_s
        while done and time.process_time() < done:
            pass
        return {"image": torch.full((self.sample_bytes // 4,), float(index)), "name": f"scan-{index}"}


def held_bytes(processes):
    """Anonymous memory, shared pages counted once, plus every cache file that the processes have open."""
    anonymous, files = 0, {}
    for process in processes:
        for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss_Anon:"):
                anonymous += int(line.split()[1]) * 1024
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(path).startswith("/memfd:slab"):
                    files[path.stat().st_ino] = path.stat().st_blocks * 512
    return anonymous + sum(files.values())


def rank(key, method, counter, pipe):
    """Stops twice to be measured: with warm workers and a cache that is all but empty, and at the end."""
    cache = SharedCache(Scans(SAMPLES, SAMPLE_BYTES, counter=counter), key=key)
    order = [0] * 64
    loader = DataLoader(
        cache,
        8,
        sampler=order,
        num_workers=2,
        collate_fn=len,
        multiprocessing_context=method,
        persistent_workers=True,
    )
    pipe.send(sum(loader))
    pipe.recv()
    read = 0
    for _ in range(2):
        order[:] = np.random.default_rng().permutation(SAMPLES).tolist()
        read += sum(loader)
    pipe.send(read)
    pipe.recv()


def run_job(method):
    """The growth in bytes, and the number of loads. The ranks are forked before any cache exists."""
    context, key = multiprocessing.get_context("fork"), f"bench-{os.getpid()}-{method}"
    with tempfile.NamedTemporaryFile() as counter:
        ranks, pipes, held = [], [], []
        for _ in range(2):
            near, far = context.Pipe()
            ranks.append(context.Process(target=rank, args=(key, method, counter.name, far)))
            ranks[-1].start()
            far.close()
            pipes.append(near)
        for _ in range(2):
            read = [pipe.recv() for pipe in pipes]
            tops = [psutil.Process(process.pid) for process in ranks]
            held.append(held_bytes([each for top in tops for each in (top, *top.children(recursive=True))]))
            for pipe in pipes:
                pipe.send("go on")
        for process in ranks:
            process.join()
        assert read == [2 * SAMPLES] * 2
        return held[1] - held[0], os.path.getsize(counter.name)


def copies():
    data, rows = SAMPLES * SAMPLE_BYTES, []
    for method in ("fork", "spawn"):
        growth, loads = run_job(method)
        rows.append([method, f"{growth / data:.3f}", f"{loads / SAMPLES:.3f}"])
    return section(
        "Copies of a SharedCache",
        f"Two ranks of two workers shuffle {format_size(data)} of samples twice.",
        table(["workers start by", "copies in memory", "loads per sample"], rows),
    )


def fill_seconds(length, load_s, rounds):
    def once():
        with SharedCache(Scans(length, FILL_SAMPLE_BYTES, load_s)) as cache:
            started = time.perf_counter()
            assert cache.fill(progress=False).stats()["cached"] == length
            return time.perf_counter() - started

    return statistics.median(once() for _ in range(rounds))


def fill():
    fixed_s, rows = fill_seconds(len(os.sched_getaffinity(0)), 0.0, rounds=5), []
    for load_s in (0.0, 0.0005):
        for length, rounds in ((350, 5), (3500, 3), (35_000, 1)):
            seconds = fill_seconds(length, load_s, rounds)
            started = f"{length / (seconds - fixed_s):,.0f}" if seconds > fixed_s else "too quick to tell"
            rows.append(
                [f"{load_s * 1e3:g}", f"{length:,}", ms(seconds), f"{length / seconds:,.0f}", started]
            )
    return section(
        "SharedCache.fill",
        f"Samples of {format_size(FILL_SAMPLE_BYTES)}. With one sample for each worker, fill() takes "
        f"{ms(fixed_s)} ms. The last column leaves that time out.",
        table(["ms a load", "samples", "ms", "samples a second", "without the start"], rows),
    )


def microseconds(read, count=2000):
    def once():
        started = time.perf_counter()
        for index in range(count):
            read(index % 100)
        return (time.perf_counter() - started) / count * 1e6

    return min(once() for _ in range(3))


def reads():
    rows = []
    for name, make in {
        "28x28 uint8 array, int": lambda: (np.ones((28, 28), np.uint8), 3),
        "28x28 float32 tensor, int": lambda: (torch.ones(1, 28, 28), 3),
        "3x224x224 float32 tensor": lambda: torch.ones(3, 224, 224),
    }.items():
        samples = [make() for _ in range(100)]
        cache, pickles = SharedCache(samples).fill(0, progress=False), [pickle.dumps(s) for s in samples]
        ours, theirs = microseconds(cache.__getitem__), microseconds(lambda i, p=pickles: pickle.loads(p[i]))
        stored = cache.stats()["bytes"] // 100
        rows.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"{stored:,}"])
    paths = SharedList(map(path_of, range(100)))
    stored = paths.nbytes // 100
    rows.append(["a path in a SharedList", f"{microseconds(paths.__getitem__):.1f}", "", f"{stored:,}"])
    return section("One read", table(["sample", "microseconds", "`pickle.loads`", "bytes stored"], rows))


def path_of(index):
    return f"/data/imagenet/train/n{index % 1000:08}/n{index % 1000:08}_{index:07}.JPEG"


def digests():
    rows = []
    for name, make in {
        "an array of 1 GiB": lambda: np.ones(1 << 30, np.uint8),
        "a million (path, label) tuples": lambda: [(path_of(at), at % 1000) for at in range(PATHS)],
        "100,000 `Path` objects": lambda: [Path(path_of(at)) for at in range(PATHS // 10)],
        "a `SharedList` of a million paths": lambda: SharedList(map(path_of, range(PATHS))),
    }.items():
        contents, started = make(), time.process_time()
        digest(contents)
        rows.append([name, f"{time.process_time() - started:.3f}"])
    return section("One digest", table(["the dataset holds", "CPU seconds"], rows))


class Reader:
    """Each sample is one worker's growth in private memory while it reads every path."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return 4

    def __getitem__(self, _):
        before = psutil.Process().memory_full_info().uss
        size = sum(len(self.paths[index]) for index in range(len(self.paths)))
        return psutil.Process().memory_full_info().uss - before, size


def shared_list():
    shared, rows = SharedList(map(path_of, range(PATHS))), []
    for paths, method in ((shared, "fork"), (shared, "spawn"), (list(map(path_of, range(PATHS))), "fork")):
        growth, size = max(DataLoader(Reader(paths), None, num_workers=4, multiprocessing_context=method))
        rows.append([f"`{type(paths).__name__}`", method, format_size(growth), f"{growth / size:.1%}"])
    return section(
        "SharedList",
        f"Four workers each read all of {PATHS:,} paths. This is the most that one's private memory grew.",
        table(["container", "workers start by", "growth", "of the paths' text"], rows),
    )


if __name__ == "__main__":
    parts = {"copies": copies, "fill": fill, "reads": reads, "digest": digests, "list": shared_list}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print(machine(), flush=True)
    for part in sys.argv[1:] or parts:
        progress(f"Measuring: {part}")
        print(f"\n{parts[part]()}", flush=True)
