"""A dataset whose batches show any foreign byte, and both ways of loading it."""

import contextlib
import os
import signal
import traceback
from pathlib import Path

import numpy as np
import torch

import slabloader

BATCH = 4
ROW = 8192  # float32s, which makes a batch too large for the heap
BATCH_BYTES = BATCH * ROW * 4


class Ramp(torch.utils.data.Dataset):
    """Sample i is a row that is i throughout, and i."""

    def __init__(self, batches=8, row=ROW):
        self.length, self.row = batches * BATCH, row

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(self.row, index, np.float32), index


def is_batch(rows, number):
    return bool((np.arange(number * BATCH, (number + 1) * BATCH) == np.asarray(rows).T).all())


def plug_in(dataset, batch_size=BATCH, collate_fn=None, pin_memory=False, **options):
    collator = slabloader.Collator(collate_fn, pin_memory=pin_memory)
    return torch.utils.data.DataLoader(dataset, batch_size, collate_fn=collator, **options)


def drop_in(dataset, batch_size=BATCH, **options):
    return slabloader.DataLoader(dataset, batch_size, **options)


def pool_bytes(loader):
    return (loader if isinstance(loader, slabloader.DataLoader) else loader.collate_fn).stats()["pool_bytes"]


def most_slabs(loader):
    """In flight, and behind nine fences. Torch's iterator may take in four batches between two of those."""
    return 13 + 9 * (4 if loader.num_workers and not isinstance(loader, slabloader.DataLoader) else 1)


def churn(loader):
    """Another epoch, overwritten, so that a slab that was freed too early gets other values."""
    for rows, _ in loader:
        rows.fill_(-1)


def place_in_pool(data):
    """The offset of its bytes in the pool's file, or None if they lie elsewhere."""
    address = data.data_ptr() if isinstance(data, torch.Tensor) else data.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end and "memfd:slabloader" in line:
            return int(line.split()[2], 16) + address - start
    return None


def in_shared_slab(data):
    return place_in_pool(data) is not None


@contextlib.contextmanager
def forked(check):
    """Forks now. The child runs `check` when the block ends, and its failure is the block's."""
    read, write = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(100)  # a stuck child must not outlive the test run
            os.close(write)
            os.read(read, 1)
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(read)
    try:
        yield
    finally:
        os.write(write, b"!")  # not EOF: workers that were forked meanwhile hold this end too
        os.close(write)
        status = os.waitpid(pid, 0)[1]
    assert status == 0, "the child's check failed: see its stderr"


def in_child(check):
    with forked(check):
        pass
