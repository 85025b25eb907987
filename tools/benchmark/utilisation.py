"""How busy a loader keeps an accelerator. Samples and the training step sleep, so the cores do not matter.

Utilisation is the time in the step over all the time from the first batch's arrival.
"""

import contextlib
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

import slabloader
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.isolation import at_once
from tools.benchmark.peers import Epochs
from tools.benchmark.report import progress, section, table


class Sleeping:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return len(self.seconds)

    def __getitem__(self, index):
        time.sleep(self.seconds[index])
        return np.full((3, 32, 32), index, np.float32), index


@dataclasses.dataclass(frozen=True)
class Job:
    about: str
    samples: int
    cost: Callable  # from a generator and a count, the seconds of each sample
    batch_size: int
    workers: int
    step_s: float
    epochs: int
    concurrency: int = 1  # for those that have it, samples in flight for each worker

    def dataset(self):
        return Sleeping(self.cost(np.random.default_rng(0), self.samples))


def _steady(seconds):
    return lambda _, count: np.full(count, seconds)


def _now_and_then_slow(rng, count):
    return rng.permutation(np.where(np.arange(count) < round(0.02 * count), 0.4, 0.004))


JOBS = {
    "short-epochs": Job("10 ms each", 128, _steady(0.01), 16, 4, 0.05, 8),
    "big-batches": Job("4 ms each", 1024, _steady(0.004), 256, 8, 0.16, 4),
    "slow-samples": Job("4 ms, but 2% take 400 ms", 960, _now_and_then_slow, 8, 4, 0.032, 1),
    "volumes": Job(
        "exponential around 50 ms",
        320,
        lambda rng, count: rng.exponential(0.05, count).clip(max=0.223),
        2,
        4,
        0.03,
        1,
    ),
    "remote": Job(
        "log-normal around 25 ms",
        640,
        lambda rng, count: rng.lognormal(np.log(0.025), 0.5, count),
        32,
        2,
        0.06,
        1,
        16,
    ),
}


def loader_for(job, kind=slabloader.DataLoader, **options):
    options = {"num_workers": job.workers, "persistent_workers": True, **options}
    return contextlib.nullcontext(kind(job.dataset(), job.batch_size, shuffle=True, **options))


def seeded(job, **options):
    return loader_for(job, prefetch_next_epoch=True, concurrency=job.concurrency, **options)


@contextlib.contextmanager
def with_flags(job):
    """The script's own loader has torch's defaults, and so no persistent workers."""
    slabloader.install(prefetch_next_epoch=True, concurrency=job.concurrency)
    try:
        yield torch.utils.data.DataLoader(
            job.dataset(), job.batch_size, shuffle=True, num_workers=job.workers
        )
    finally:
        slabloader.uninstall()


def _orders(job):
    return [np.random.default_rng(epoch).permutation(job.samples) for epoch in range(job.epochs + 1)]


def _stack(samples):
    return [torch.from_numpy(np.stack(column)) for column in zip(*samples, strict=True)]


def _in_epochs(job, batches):
    return Epochs(lambda: itertools.islice(batches, -(-job.samples // job.batch_size)))


@contextlib.contextmanager
def spdl(job, order):
    from spdl.pipeline import PipelineBuilder

    threads = job.workers * job.concurrency
    builder = PipelineBuilder().add_source(np.concatenate(_orders(job)).tolist())
    builder = builder.pipe(job.dataset().__getitem__, concurrency=threads, output_order=order)
    builder = builder.aggregate(job.batch_size).pipe(_stack).add_sink(32)
    pipeline = builder.build(num_threads=threads + 2)  # the source and the stacking take one each
    with pipeline.auto_stop():
        yield _in_epochs(job, iter(pipeline))


@contextlib.contextmanager
def grain(job):
    import grain

    order = np.concatenate(_orders(job)).tolist()
    reading = grain.ReadOptions(job.workers * job.concurrency, max(500, 4 * job.batch_size))
    samples = grain.MapDataset.source(order).map(job.dataset().__getitem__).to_iter_dataset(reading)
    with contextlib.closing(iter(samples.batch(job.batch_size, batch_fn=_stack))) as batches:
        yield _in_epochs(job, batches)


_TORCH = functools.partial(loader_for, kind=torch.utils.data.DataLoader)
LOADERS = {  # each with the contender that it belongs to
    "torch": ("torch", _TORCH),
    "torch, prefetch 8": ("torch", functools.partial(_TORCH, prefetch_factor=8)),
    "torch, prefetch 8, out of order": (
        "torch",
        functools.partial(_TORCH, prefetch_factor=8, in_order=False),
    ),
    "SPDL": ("spdl", functools.partial(spdl, order="input")),
    "SPDL, out of order": ("spdl", functools.partial(spdl, order="completion")),
    "Grain": ("grain", grain),
    "`slabloader.DataLoader`, sample seeding": ("drop-in", seeded),
    "torch's loader, with those options as flags": ("drop-in", with_flags),
}
_METHOD = (
    "Samples and the training step sleep, so the number of cores does not matter. A figure is the time in "
    "the step, over all the time from the first batch's arrival. The rounds run side by side, each with its "
    "own shuffle. Workers are persistent. With torch's seeding, slabloader follows torch's schedule. Sample "
    "seeding has `prefetch_next_epoch=True`, and on `remote` also `concurrency=16`. SPDL and Grain get as "
    "many threads as that makes samples in flight, and all epochs as one stream."
)


def train(job, open_loader, seeds):
    """The utilisation. Each round has its own order."""
    torch.manual_seed(seeds)
    busy, began, seen = 0.0, None, []
    with open_loader(job) as loader:
        for _ in range(job.epochs):
            for images, indices in loader:
                start = time.perf_counter()
                began = began or start
                seen.append((images[:, 0, 0, 0].clone(), indices))
                time.sleep(job.step_s)
                ended = time.perf_counter()
                busy += ended - start
    images, indices = map(torch.cat, zip(*seen, strict=True))
    # A peer that is out of order mixes the end of one epoch with the start of the next.
    if not torch.equal(images.long(), indices) or len(indices) != job.samples * job.epochs:
        raise AssertionError("wrong batches")
    return busy / (ended - began)


def shrunk(job, options):
    batches = max(2, options.size(job.samples // job.batch_size))
    return dataclasses.replace(job, samples=batches * job.batch_size, epochs=options.size(job.epochs))


def percent(shares):
    low, middle, high = (
        f"{100 * each:.0f}" for each in (min(shares), statistics.median(shares), max(shares))
    )
    return f"{middle}% ({low}-{high})" if len(shares) > 1 else f"{middle}%"


def run(options):
    chosen = [name for name in options.pick_contenders(CONTENDERS) if not CONTENDERS[name].missing()]
    loaders = {title: loader for title, (contender, loader) in LOADERS.items() if contender in chosen}
    results = {}
    for name in options.pick_workloads(JOBS):
        job = shrunk(JOBS[name], options)
        results[name] = {
            title: at_once([functools.partial(train, job, loader, seed) for seed in range(options.rounds)])
            for title, loader in loaders.items()
        }
        progress(f"utilisation, {name}")
    if not results or not loaders:
        return results, ""
    rows = [[title, *(percent(found[title]) for found in results.values())] for title in loaders]
    jobs = [[name, *_described(shrunk(JOBS[name], options))] for name in results]
    return results, section(
        "Keeping an accelerator busy",
        _METHOD,
        table(("workload", "samples", "batch", "workers", "step", "epochs"), jobs),
        table(("loader", *results), rows),
    )


def _described(job):
    cells = job.batch_size, job.workers, f"{job.step_s * 1000:.0f} ms", job.epochs
    return f"{job.samples:,}, {job.about}", *map(str, cells)
