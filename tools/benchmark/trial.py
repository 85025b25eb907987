"""What one fresh process does: a first epoch, which is checked or timed, and then timed epochs."""

import mmap
import os
import statistics
import time
from collections.abc import Mapping

import torch

from slabloader import DataLoader
from slabloader.cli.fingerprint import fingerprint, first_difference
from slabloader.system.cpus import family_memory
from tools.benchmark.peers import Order

_LEAST_S, _MOST_EPOCHS = 0.25, 9  # short epochs are repeated, and give their median
_MEMORY_READINGS = 3


class WrongBatches(Exception):
    pass


def touch(value):
    """Reads from every page of every tensor, so that no loader can leave its page faults for later."""
    if isinstance(value, torch.Tensor):
        array = value.numpy()
        if array.nbytes > mmap.PAGESIZE:
            array.reshape(-1)[:: mmap.PAGESIZE // array.itemsize].copy()
        elif array.size:
            array.item(0)
    elif isinstance(value, list | tuple):
        if value and not isinstance(value[0], str):
            for part in value:
                touch(part)
    elif hasattr(value, "values"):  # a mapping, or a batch of graphs
        for part in value.values():
            touch(part)


def timed_epoch(loader):
    first = 0.0
    cpu, start = time.process_time(), time.perf_counter()
    for batch in loader:
        first = first or time.perf_counter() - start
        touch(batch)
    return {
        "epoch_s": time.perf_counter() - start,
        "first_batch_s": first,
        "cpu_s": time.process_time() - cpu,
    }


def timed_epochs(loader):
    epochs = [timed_epoch(loader)]
    while len(epochs) < _MOST_EPOCHS and sum(epoch["epoch_s"] for epoch in epochs) < _LEAST_S:
        epochs.append(timed_epoch(loader))
    return {key: statistics.median(epoch[key] for epoch in epochs) for key in epochs[0]}


def plain(batch):
    """Contenders may differ in their containers, such as BatchEncoding for dict."""
    if isinstance(batch, Mapping):
        return {key: plain(batch[key]) for key in sorted(batch)}
    return [plain(part) for part in batch] if isinstance(batch, list | tuple) else batch


def expected_batches(workload, whose):
    """From stock torch without workers, in the order of "torch", of a "peer" or of "sample" seeding."""
    order = {"batch_size": workload.batch_size, "shuffle": True}
    torch.manual_seed(0)
    if whose != "torch":
        indices = range(len(workload.dataset))
        batches = Order(workload) if whose == "peer" else DataLoader(indices, seeding="sample", **order)
        order = {"batch_sampler": [batch.tolist() for batch in batches]}
        torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(workload.dataset, collate_fn=workload.collate, **order)
    return [fingerprint(plain(batch)) for batch in loader]


def run_trial(workload, setting, expected):
    """Memory is read in the checked epoch, whose slow consumer lets every queue fill."""
    root = os.getppid()  # the parent shares pages with this process, so the sum must include it
    before = peak = family_memory(root) if expected else 0
    with setting.open(workload) as loader:
        torch.manual_seed(0)
        if expected:
            found, stride = [], -(-len(expected) // _MEMORY_READINGS)
            for number, batch in enumerate(loader):
                found.append(fingerprint(plain(batch)))
                if number % stride == stride // 2:
                    peak = max(peak, family_memory(root))
            batch = None
            if difference := first_difference(expected, found):
                raise WrongBatches(difference)
            if setting.runs_ahead:
                timed_epoch(loader)  # uses up the head start that the slow consumer gave it
            first = {"peak_bytes": peak - before}
        else:
            first = {"cold_epoch_s": timed_epoch(loader)["epoch_s"]}
        return first | timed_epochs(loader)
