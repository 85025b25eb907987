"""What no loader can avoid: calling `__getitem__`, or copying the bytes once. Both use all cores."""

import concurrent.futures
import contextlib
import multiprocessing

import numpy as np
import torch

from slabloader.system.cpus import usable_cpus
from tools.benchmark.peers import Epochs, Order
from tools.benchmark.samples import stack_pairs

_dataset = None  # in the pool's processes


def limit(workload):
    return _plain_copy(workload) if workload.copy_is_the_limit else _getitem_alone(workload)


def _adopt(dataset):
    global _dataset
    _dataset = dataset
    torch.set_num_threads(1)


def _fetch(indices):
    dataset = _dataset
    for index in indices.tolist():
        dataset[index]


@contextlib.contextmanager
def _getitem_alone(workload):
    cores = usable_cpus()
    shares = np.array_split(np.random.default_rng(0).permutation(len(workload.dataset)), cores)
    with multiprocessing.get_context("fork").Pool(cores, _adopt, [workload.dataset]) as pool:
        yield Epochs(lambda: pool.map(_fetch, shares, chunksize=1))


@contextlib.contextmanager
def _plain_copy(workload):
    """An epoch's bytes, in order, into one batch's worth of memory."""
    cores, batches = usable_cpus(), Order(workload).per_epoch
    sample_bytes = sum(field.nbytes for field in stack_pairs([workload.dataset[0]]))
    source = np.ones((cores, batches, sample_bytes * workload.batch_size // cores), np.uint8)
    target = np.ones_like(source[:, 0])

    def copy(core):
        for part in source[core]:
            np.copyto(target[core], part)

    with concurrent.futures.ThreadPoolExecutor(cores) as pool:
        yield Epochs(lambda: list(pool.map(copy, range(cores))))
