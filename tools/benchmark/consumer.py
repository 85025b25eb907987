"""What stands for the training loop. It also runs on stock torch, so it must not import slabloader."""

import mmap
import time

import torch


class WrongBatches(Exception):
    pass


def touch(value, seen=None):
    """Reads from every page of every tensor, so that no loader can leave its page faults for later.

    What it has read is added to the list `seen`.
    """
    if isinstance(value, torch.Tensor):
        array = value.numpy()
        if seen is not None or array.nbytes > mmap.PAGESIZE:
            read = array.flat[:: mmap.PAGESIZE // array.itemsize]
            if seen is not None:
                seen.append(read.tobytes())
        elif array.size:
            array.item(0)
    elif isinstance(value, list | tuple):
        if value and not isinstance(value[0], str):
            for part in value:
                touch(part, seen)
    elif hasattr(value, "values"):  # a mapping, or a batch of graphs
        for part in value.values():
            touch(part, seen)


def timed_epoch(loader, seen=None):
    start = time.perf_counter()
    for batch in loader:
        touch(batch, seen)
    return time.perf_counter() - start
