"""What it costs to start and stop a loader."""

import functools
import statistics
import time

from tools.benchmark.consumer import touch
from tools.benchmark.contenders import CONTENDERS, LOADERS
from tools.benchmark.isolation import interleaved
from tools.benchmark.report import progress, section, spread, table
from tools.benchmark.samples import Records
from tools.benchmark.workloads import Workload

_CYCLES = 7


def _one_batch(build, workers):
    """The workload is made first, since it is no part of what is timed."""
    workload = Workload("", Records(3200), 32)

    def start():
        loader = build(workload, workers, False).__enter__()  # and never left: it is only dropped
        iterator = iter(loader)
        touch(next(iterator))
        return iterator

    return start


def _time_cycles(build, workers):
    start_loader, seconds = _one_batch(build, workers), []
    for _ in range(_CYCLES):
        start = time.perf_counter()
        start_loader()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def run(options):
    progress("build, take one batch, drop")
    names = options.pick_contenders(LOADERS)
    trials = {name: functools.partial(_time_cycles, LOADERS[name], options.workers) for name in names}
    seconds = interleaved(trials, options.rounds)
    rows = [[CONTENDERS[name].title, spread(values)] for name, values in seconds.items()]
    intro = (
        f"Building a loader of {options.workers} workers, taking one batch, and dropping it. slabloader's "
        "DataLoader starts one more process, the supervisor. Persistent workers pay this once."
    )
    return seconds, section("Starting and stopping", intro, table(("loader", "ms (range)"), rows))
