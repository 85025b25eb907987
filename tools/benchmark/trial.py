"""What one fresh process does: a first epoch, which may be checked, and then timed epochs."""

import statistics
from collections.abc import Mapping

import torch

from slabloader.cli.fingerprint import fingerprint, first_difference
from tools.benchmark.consumer import WrongBatches, timed_epoch
from tools.benchmark.peers import Order

_LEAST_S, _MOST_EPOCHS = 0.25, 9  # Short epochs are repeated, and give their median.


def plain(batch):
    """Contenders may differ in their containers, such as BatchEncoding for dict."""
    if isinstance(batch, Mapping):
        return {key: plain(batch[key]) for key in sorted(batch)}
    return [plain(part) for part in batch] if isinstance(batch, list | tuple) else batch


def expected_batches(workload, is_peer, workers=0):
    """From stock torch, in its own order or in that of the peers."""
    order = {"batch_size": workload.batch_size, "shuffle": True}
    if is_peer:
        order = {"batch_sampler": [batch.tolist() for batch in Order(workload)]}
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(
        workload.dataset, collate_fn=workload.collate, num_workers=workers, **order
    )
    return [fingerprint(plain(batch)) for batch in loader]


def run_trial(workload, setting, expected):
    with setting.open(workload) as loader:
        torch.manual_seed(0)
        if expected and (fault := first_difference(expected, [fingerprint(plain(each)) for each in loader])):
            raise WrongBatches(fault)
        if not expected or setting.runs_ahead:
            timed_epoch(loader)  # This warms it up, or uses up the head start that the check gave it.
        seconds = [timed_epoch(loader)]
        while len(seconds) < _MOST_EPOCHS and sum(seconds) < _LEAST_S:
            seconds.append(timed_epoch(loader))
        return statistics.median(seconds)
