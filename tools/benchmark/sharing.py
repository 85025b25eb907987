"""When any worker may load any rows: an early first batch, flat memory, and a count that finds itself."""

import functools
import statistics
import time
import unittest.mock

import numpy as np

import slabloader
from slabloader.system.cpus import usable_cpus
from tools.benchmark import utilisation
from tools.benchmark.isolation import interleaved
from tools.benchmark.report import section, spread, table, times
from tools.benchmark.trial import timed_epoch
from tools.benchmark.workloads import WORKLOADS

_MANY_CORES = 16
_AUTO_WORKLOADS = ("transform", "images", "jpeg")


class Rows:
    """Each sample sleeps, or computes, for about a tenth of a millisecond."""

    def __init__(self, count, sleeps):
        self.count, self.sleeps, self.row = count, sleeps, np.arange(784, dtype=np.float32)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.sleeps:
            time.sleep(1e-4)
        return self.row + (0 if self.sleeps else sum(range(4000))), index


def _first_batch(dataset, batch_size, workers, seeding):
    """Of a later epoch, so that starting the workers is left out."""
    options = {"num_workers": workers, "persistent_workers": True, "seeding": seeding}
    with slabloader.DataLoader(dataset, batch_size, shuffle=True, **options) as loader:
        timed_epoch(loader)
        return timed_epoch(loader)["first_batch_s"], loader.stats()["pool_bytes"]


def first_batch(options):
    size, rows, results = options.size(10_000), [], {}
    for samples, workers in (("sleep", 8), ("compute", usable_cpus())):
        dataset = Rows(size * (16 if samples == "sleep" else 4), samples == "sleep")
        trial = functools.partial(_first_batch, dataset, size, workers)
        trials = {seeding: functools.partial(trial, seeding) for seeding in ("torch", "sample")}
        found = results[samples] = interleaved(trials, options.rounds)
        whole, parts = ([seconds for seconds, _ in found[seeding]] for seeding in trials)
        ratio = statistics.median(one / other for one, other in zip(whole, parts, strict=True))
        memory = (f"{max(size for _, size in found[seeding]) / 2**20:.0f}" for seeding in trials)
        rows.append([samples, str(workers), spread(whole), spread(parts), times(ratio), " and ".join(memory)])
    header = "samples", "workers", "torch's seeding, ms", "sample seeding, ms", "speed-up", "slabs, MiB"
    return results, section(f"The first batch of {size:,} samples", table(header, rows))


def _with_many_cores(job, workers, seed):
    with unittest.mock.patch("slabloader.loader.config.cpus_of_this_rank", lambda: _MANY_CORES):
        return utilisation.train(job, functools.partial(utilisation.seeded, num_workers=workers), seed)


def _rate(workload, workers, _):
    options = {"num_workers": workers, "persistent_workers": True, "seeding": "sample"}
    with slabloader.DataLoader(workload.dataset, workload.batch_size, shuffle=True, **options) as loader:
        return 1 / statistics.median([timed_epoch(loader)["epoch_s"] for _ in range(7)])


def auto(options):
    """The sleeping workloads are told of more cores than there are, since they need none."""
    races = {
        name: (
            functools.partial(_with_many_cores, utilisation.shrunk(utilisation.JOBS[name], options)),
            _MANY_CORES,
        )
        for name in options.pick_workloads(utilisation.JOBS)
    }
    for name in options.pick_workloads(_AUTO_WORKLOADS):
        races[name] = functools.partial(_rate, WORKLOADS[name](options.size)), usable_cpus()
    results, rows = {}, []
    for name, (trial, cores) in races.items():
        counts = sorted({max(cores // share, 1) for share in (1, 2, 4)})
        trials = {count: functools.partial(trial, count) for count in (*counts, "auto")}
        found = results[name] = utilisation.in_rounds(trials, options.rounds)
        best = max(counts, key=lambda count, found=found: statistics.median(found[count]))
        shares = [one / other for one, other in zip(found["auto"], found[best], strict=True)]
        rows.append([name, str(cores), str(best), utilisation.percent(shares)])
    header = "workload", "cores", "best fixed count", "speed of auto, as a share of that"
    return results, section('`num_workers="auto"`', table(header, rows)) if rows else ""
