"""One side of the suite: an ordinary program, which is started with or without `slabloader run`.

It imports torch once. For each socket that arrives on its stdin, a fresh fork then builds one loader, and
runs an epoch whenever it is asked to. That way the sides take turns, and none waits for imports twice.
"""

import contextlib
import hashlib
import multiprocessing
import os
import pickle
import random
import socket
import sys
import time
import traceback
import zlib
from collections.abc import Mapping
from multiprocessing.connection import Connection

import numpy as np
import torch

from slabwatch import linux
from tools.benchmark.consumer import WrongBatches, timed_epoch
from tools.benchmark.pipelines import common, files, libraries, rewrites

PIPELINES = common.PIPELINES | libraries.PIPELINES
_MEMORY_INTERVAL_S = 0.1


def described(value):
    """Types, dtypes, shapes, strides and a checksum of every byte. It shares no code with what it judges."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        data = zlib.crc32(value.contiguous().numpy().tobytes())
        return kind, str(value.dtype), tuple(value.shape), value.stride(), data
    if isinstance(value, np.ndarray):
        return kind, str(value.dtype), value.shape, zlib.crc32(value.tobytes())
    if hasattr(value, "to_dict"):
        return kind, described(value.to_dict())
    if isinstance(value, Mapping):
        return kind, [(key, described(item)) for key, item in value.items()]
    return (kind, [described(item) for item in value]) if isinstance(value, list | tuple) else repr(value)


def _seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def _generators():
    states = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2:]
    return hashlib.sha256(pickle.dumps(states) + torch.get_rng_state().numpy().tobytes()).hexdigest()


class _Memory:
    """The peaks of private memory: of one worker, and of all other processes below the trainer together.

    Batches are shared memory on both sides, and do not count.
    """

    def __init__(self, arguments):
        self._workers = multiprocessing.RawArray("q", arguments["num_workers"])
        self._theirs, self._due = arguments.get("worker_init_fn"), 0.0
        self.peaks = {"worker": 0, "helpers": 0}

    def worker_init_fn(self, number):
        self._workers[number] = os.getpid()
        if self._theirs is not None:
            self._theirs(number)

    def measure(self, is_last=False):
        if self._workers and all(self._workers) and (is_last or time.monotonic() > self._due):
            used = {pid: linux.private_memory(pid) for pid in linux.descendants(os.getpid())}
            found = {"worker": max(used.pop(pid) for pid in self._workers), "helpers": sum(used.values())}
            self.peaks = {key: max(self.peaks[key], found[key]) for key in found}
            self._due = time.monotonic() + _MEMORY_INTERVAL_S


def _epochs(name, size):
    """Gives each epoch's seconds, and what must be equal on all sides. The first gives memory instead."""
    _seed(0)
    dataset, arguments = PIPELINES[name][1](size)
    memory, batches = _Memory(arguments), []
    arguments |= {"persistent_workers": arguments["num_workers"] > 0, "worker_init_fn": memory.worker_init_fn}
    loader = torch.utils.data.DataLoader(dataset, **arguments)
    _seed(0)
    for batch in loader:
        batches.append(described(batch))
        memory.measure()
    memory.measure(is_last=True)
    if (ours := sys.modules.get("slabloader")) and not ours.report()[-1]["accelerated"]:
        raise WrongBatches(f"it stayed on torch, because {ours.report()[-1]['reason']}")
    yield memory.peaks, {"batches": batches, "generators": _generators()}
    for number in range(1, sys.maxsize):
        _seed(number)
        seconds = timed_epoch(loader, seen := [])
        yield seconds, {"batches": [zlib.crc32(each) for each in seen], "generators": _generators()}


def _serve(fd):
    with Connection(fd) as suite, contextlib.suppress(EOFError, ConnectionError):
        name, rewrite, shrink, files.real_photos = suite.recv()
        suite.send(os.getpid())

        def size(full):
            return max(1, full // shrink)

        epochs = _epochs(name, size) if rewrite is None else rewrites.epochs(rewrite, name, size)
        with contextlib.closing(epochs):
            while suite.recv():
                try:
                    answer = next(epochs)
                except Exception:
                    answer = traceback.format_exc().strip()
                suite.send(answer)


def main():
    with contextlib.suppress(ImportError):
        import torchvision  # noqa: F401
    requests = socket.socket(fileno=0)
    while fds := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(fds[0]):  # Only the fork keeps it, so the suite notices if that dies.
            multiprocessing.get_context("fork").Process(target=_serve, args=fds).start()


if __name__ == "__main__":
    main()
