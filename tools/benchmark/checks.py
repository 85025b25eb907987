"""What the checks for silent bugs cost. That is less than epochs vary, so their own calls are timed."""

import functools
import multiprocessing
import statistics
import time

import slabloader
from slabloader.loader.checks.runner import Checks, Probes
from tools.benchmark.isolation import interleaved
from tools.benchmark.report import section, spread, table
from tools.benchmark.trial import timed_epoch
from tools.benchmark.workloads import WORKLOADS

_WORKLOADS = ("transform", "small-with-workers", "images", "detection", "jpeg")
_TIMED = {Probes: ("__init__", "_ask"), Checks: ("begin", "weigh")}


def _timed(method, total, share):
    def call(*arguments, **keywords):
        began = time.thread_time()
        try:
            return method(*arguments, **keywords)
        finally:
            seconds = time.thread_time() - began
            with total.get_lock():
                total.value += share * seconds

    return call


def _trial(workload, workers):
    """A later epoch's seconds, and those that the checks took of the trainer and of one worker."""
    total = multiprocessing.Value("d")
    for kind, names in _TIMED.items():
        for name in names:
            setattr(kind, name, _timed(getattr(kind, name), total, 1 / workers if kind is Probes else 1))
    options = {"shuffle": True, "num_workers": workers, "collate_fn": workload.collate}
    with slabloader.DataLoader(workload.dataset, workload.batch_size, **options) as loader:
        timed_epoch(loader)
        total.value, began = 0, time.perf_counter()
        timed_epoch(loader)
        return time.perf_counter() - began, total.value


def run(options):
    results, rows = {}, []
    for name in options.pick_workloads(_WORKLOADS):
        trial = functools.partial(_trial, WORKLOADS[name](options.size), options.workers)
        found = results[name] = interleaved({name: trial}, options.rounds)[name]
        share = statistics.median(checks / epoch for epoch, checks in found)
        rows.append([name, *map(spread, zip(*found, strict=True)), f"{share:.1%}"])
    header = "workload", "epoch ms (range)", "checks ms (range)", "share"
    return results, section("The checks", table(header, rows)) if rows else ""
