"""What starting, stopping, dying and bad samples cost."""

import contextlib
import functools
import multiprocessing
import signal
import statistics
import time

import psutil

import slabloader
from slabloader.cli.mnist import Transformed
from tools.benchmark.contenders import TITLES, drop_in, plug_in, stock_torch
from tools.benchmark.isolation import interleaved
from tools.benchmark.report import progress, section, spread, table, times
from tools.benchmark.samples import Records
from tools.benchmark.trial import WrongBatches, timed_epochs, touch
from tools.benchmark.workloads import Workload, fashion

_LOADERS = {"torch": stock_torch, "plug-in": plug_in, "drop-in": drop_in}
_CYCLES = 7
_TEARDOWN_LIMIT_S = 6  # torch's workers look for their parent every five seconds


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


def cycle(options):
    progress("build, take one batch, drop")
    names = options.pick_contenders(_LOADERS)
    trials = {name: functools.partial(_time_cycles, _LOADERS[name], options.workers) for name in names}
    seconds = interleaved(trials, options.rounds)
    rows = [[TITLES[name], spread(values)] for name, values in seconds.items()]
    intro = (
        f"Building a loader of {options.workers} workers, taking one batch, and dropping it. slabloader's "
        "DataLoader starts one more process, the supervisor. Persistent workers pay this once."
    )
    return seconds, section("Starting and stopping", intro, table(("loader", "ms (range)"), rows))


def _train(start_loader, ready):
    with contextlib.closing(ready):
        _iterator = start_loader()
        ready.send(None)
        signal.pause()


def _runs(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _time_teardown(build, workers):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    trainer = context.Process(target=_train, args=(_one_batch(build, workers), sender))
    trainer.start()
    sender.close()
    receiver.recv()
    family = psutil.Process(trainer.pid).children(recursive=True)
    start = time.perf_counter()
    trainer.kill()
    while any(map(_runs, family)) and time.perf_counter() - start < _TEARDOWN_LIMIT_S:
        time.sleep(0.001)
    return min(time.perf_counter() - start, _TEARDOWN_LIMIT_S)


def teardown(options):
    """The plug-in's workers are torch's. Those wait on a timer, so one round of them is enough."""
    progress("teardown after kill -9")
    seconds = {}
    for name in options.pick_contenders(["torch", "drop-in"]):
        trial = functools.partial(_time_teardown, _LOADERS[name], options.workers)
        seconds |= interleaved({name: trial}, 1 if name == "torch" else options.rounds)
    too_long = f"still running after {_TEARDOWN_LIMIT_S} s"
    rows = [[name, spread(s) if max(s) < _TEARDOWN_LIMIT_S else too_long] for name, s in seconds.items()]
    header = "loader", "ms until the last process has ended (range)"
    return seconds, section("Teardown after `kill -9` of the trainer", table(header, rows))


class Damaged(Transformed):
    def __init__(self, data, share):
        super().__init__(data.images, data.labels)
        self.bad = frozenset(range(0, len(self), round(1 / share))) if share else frozenset()

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"sample {index} is damaged")
        return super().__getitem__(index)


def _time_policy(dataset, policy, workers):
    options = {"shuffle": True, "num_workers": workers, "persistent_workers": True, "on_error": policy}
    with slabloader.DataLoader(dataset, 256, **options) as loader:
        delivered = sum(len(labels) for _, labels in loader)
        wanted = len(dataset) - (len(dataset.bad) if policy == "skip" else 0)
        if delivered != wanted or {bad.index for bad in loader.bad_samples} != dataset.bad:
            raise WrongBatches(f"{delivered} samples of {wanted}, and {len(loader.bad_samples)} bad ones")
        return timed_epochs(loader)["epoch_s"]


def bad_samples(options):
    progress("bad samples")
    data = fashion(options.size(60_000))
    cases = {
        "no bad samples": (0, "raise"),
        '1% bad, `on_error="skip"`': (0.01, "skip"),
        '1% bad, `on_error="replace"`': (0.01, "replace"),
    }
    trials = {
        name: functools.partial(_time_policy, Damaged(data, share), policy, options.workers)
        for name, (share, policy) in cases.items()
    }
    seconds = interleaved(trials, options.rounds)
    clean = statistics.median(seconds["no bad samples"])
    rows = [[name, spread(s), times(statistics.median(s) / clean)] for name, s in seconds.items()]
    intro = f"`transform` in batches of 256, with {options.workers} persistent workers."
    return seconds, section("Bad samples", intro, table(("epoch", "ms (range)", "time"), rows))
