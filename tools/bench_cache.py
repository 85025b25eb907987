"""Measures SharedCache and SharedList: python tools/bench_cache.py [copies] [fill] [reads] [list]

copies  Two separately started ranks of two workers shuffle all samples twice. The memory that they hold, less
        that of the same job without a cache, is given in multiples of the data.
fill    fill()'s rate for three sizes of dataset.
reads   What one read of a cached sample costs, beside unpickling it.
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
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

from slabloader.datasets import SharedCache, SharedList
from slabwatch.units import format_size

SAMPLES, SAMPLE_BYTES = 4000, 64 << 10
PATHS = 1_000_000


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
        done = time.process_time() + self.load_s
        while time.process_time() < done:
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
    dataset = Scans(SAMPLES, SAMPLE_BYTES, counter=counter)
    dataset = SharedCache(dataset, key=key) if key else dataset
    loader = DataLoader(
        dataset,
        8,
        True,
        num_workers=2,
        collate_fn=len,
        multiprocessing_context=method,
        persistent_workers=True,
    )
    pipe.send(sum(sum(loader) for _ in range(2)))
    pipe.recv()


def run_job(key, method):
    context = multiprocessing.get_context("spawn")
    with tempfile.NamedTemporaryFile() as counter:
        pipes = [context.Pipe() for _ in range(2)]
        ranks = [context.Process(target=rank, args=(key, method, counter.name, far)) for _, far in pipes]
        for process, (_, far) in zip(ranks, pipes, strict=True):
            process.start()
            far.close()
        assert [near.recv() for near, _ in pipes] == [2 * SAMPLES] * 2
        tops = [psutil.Process(process.pid) for process in ranks]
        held = held_bytes([process for top in tops for process in (top, *top.children(recursive=True))])
        for process, (near, _) in zip(ranks, pipes, strict=True):
            near.send("done")
            process.join()
        return held, os.path.getsize(counter.name)


def copies():
    data = SAMPLES * SAMPLE_BYTES
    print(f"2 ranks x 2 workers, {format_size(data)} of samples")
    for method in ("fork", "spawn"):
        baseline, _ = run_job(None, method)
        held, loads = run_job(f"bench-{os.getpid()}-{method}", method)
        print(f"  {method:6} {(held - baseline) / data:.3f} copies, {loads / SAMPLES:.3f} loads per sample")


def fill():
    print("fill(), samples of 16 KiB, per second (median of 3)")
    for load_s in (0.0, 0.0005):
        for length in (350, 3500, 35_000):
            rates = []
            for _ in range(3):
                with SharedCache(Scans(length, 16 << 10, load_s)) as cache:
                    started = time.perf_counter()
                    cached = cache.fill(progress=False).stats()["cached"]
                    rates.append(cached / (time.perf_counter() - started))
            print(f"  {load_s * 1e3:g} ms a load, {length:6} samples: {statistics.median(rates):8,.0f}")


def microseconds(read, count=2000):
    def once():
        started = time.perf_counter()
        for index in range(count):
            read(index % 100)
        return (time.perf_counter() - started) / count * 1e6

    return min(once() for _ in range(3))


def reads():
    print("one read in microseconds, and bytes stored for each sample")
    for name, make in {
        "28x28 uint8 array, int": lambda: (np.ones((28, 28), np.uint8), 3),
        "28x28 float32 tensor, int": lambda: (torch.ones(1, 28, 28), 3),
        "3x224x224 float32 tensor": lambda: torch.ones(3, 224, 224),
    }.items():
        samples = [make() for _ in range(100)]
        cache, pickles = SharedCache(samples).fill(0, progress=False), [pickle.dumps(s) for s in samples]
        ours, theirs = microseconds(cache.__getitem__), microseconds(lambda i, p=pickles: pickle.loads(p[i]))
        stored = cache.stats()["bytes"] // 100
        print(f"  {name:26} cache {ours:6.1f}, pickle.loads {theirs:6.1f}, {stored} bytes")
    paths = SharedList(map(path_of, range(100)))
    print(f"  {'a path in a SharedList':26} {microseconds(paths.__getitem__):.1f}")


def path_of(index):
    return f"/data/imagenet/train/n{index % 1000:08}/n{index % 1000:08}_{index:07}.JPEG"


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
    print(f"{PATHS:,} paths read by four workers: the most that one's private memory grew")
    for kind, method in ((SharedList, "fork"), (SharedList, "spawn"), (list, "fork")):
        reader = Reader(kind(map(path_of, range(PATHS))))
        growth, size = max(DataLoader(reader, None, num_workers=4, multiprocessing_context=method))
        print(f"  {kind.__name__:10} {method:6} {format_size(growth):>10}, {growth / size:.1%} of their text")


if __name__ == "__main__":
    parts = {"copies": copies, "fill": fill, "reads": reads, "list": shared_list}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for part in sys.argv[1:] or parts:
        parts[part]()
