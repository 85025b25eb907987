"""One side of the suite: an ordinary program, which is started with or without `slabloader run`.

It imports torch once. For each socket that arrives on its stdin, a fresh fork then builds one loader, and
runs an epoch whenever it is asked to. That way the sides take turns, and none waits for imports twice.
"""

import contextlib
import hashlib
import multiprocessing
import pickle
import random
import socket
import sys
import traceback
import zlib
from collections.abc import Mapping
from multiprocessing.connection import Connection

import numpy as np
import torch

from tools.benchmark.consumer import WrongBatches, timed_epoch
from tools.benchmark.pipelines import common, files, libraries, rewrites

PIPELINES = common.PIPELINES | libraries.PIPELINES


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


def _epochs(name, size):
    """Gives each epoch's seconds, and what must be equal on all sides. The first is not timed."""
    _seed(0)
    dataset, arguments = PIPELINES[name][1](size)
    loader = torch.utils.data.DataLoader(
        dataset, **arguments, persistent_workers=arguments["num_workers"] > 0
    )
    _seed(0)
    batches = [described(batch) for batch in loader]
    if (ours := sys.modules.get("slabloader")) and not ours.report()[-1]["accelerated"]:
        raise WrongBatches(f"it stayed on torch, because {ours.report()[-1]['reason']}")
    yield None, {"batches": batches, "generators": _generators()}
    for number in range(1, sys.maxsize):
        _seed(number)
        seconds = timed_epoch(loader, seen := [])
        yield seconds, {"batches": [zlib.crc32(each) for each in seen], "generators": _generators()}


def _serve(fd):
    with Connection(fd) as suite, contextlib.suppress(EOFError, ConnectionError):
        name, rewrite, shrink, files.real_photos = suite.recv()
        suite.send(multiprocessing.current_process().pid)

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
