"""The collate call alone, on one thread."""

import functools
import os
import statistics
import time

import numpy as np
import torch
from torch.utils.data import default_collate

from slabloader import Collator
from slabloader.cli.fingerprint import fingerprint, first_difference
from tools.benchmark import goals
from tools.benchmark.isolation import interleaved
from tools.benchmark.report import progress, section, spread, table, times
from tools.benchmark.trial import WrongBatches

_CALLS = 5
_random = np.random.default_rng(0)


def _floats(*shape):
    return _random.random(shape, np.float32)


def _mixed_dict(i):
    return {
        "floats": _floats(16),
        "ints": np.arange(8) + i,
        "score": np.float32(i),
        "label": i,
        "weight": i / 3,
    }


def _tensor_dict(i):
    return {"floats": torch.rand(16), "ints": torch.arange(i, i + 8), "label": torch.tensor(i)}


# (samples, what each is, how to make one, target)
_BATCHES = [
    (10_000, "(1x28x28 array, int)", lambda i: (_floats(1, 28, 28), i), 15),
    (10_000, "dict of five small NumPy and Python fields", _mixed_dict, 40),
    (10_000, "(1x28x28 tensor, int)", lambda i: (torch.rand(1, 28, 28), i), 1.5),
    (10_000, "dict of three small tensors", _tensor_dict, 3),
    (128, "(3x224x224 tensor, int)", lambda i: (torch.rand(3, 224, 224), i), 8),
]


def _time_calls(count, make, ours):
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # so that no copy is spread over cores
    torch.set_num_threads(1)
    samples, collate = [make(index) for index in range(count)], Collator() if ours else default_collate
    if difference := first_difference(
        [fingerprint(default_collate(samples))], [fingerprint(collate(samples))]
    ):
        raise WrongBatches(difference)
    seconds = []
    for _ in range(_CALLS):
        start = time.perf_counter()
        collate(samples)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def run(options):
    progress("the collate call")
    figures, rows = [], []
    for count, about, make, target in _BATCHES:
        trial = functools.partial(_time_calls, options.size(count), make)
        trials = {"torch_s": functools.partial(trial, False), "ours_s": functools.partial(trial, True)}
        seconds = interleaved(trials, options.rounds)
        ratio = statistics.median(seconds["torch_s"]) / statistics.median(seconds["ours_s"])
        name = f"{options.size(count):,} x {about}"
        figures.append({"batch": name, "target": target, **seconds})
        rows.append([name, *map(spread, seconds.values()), times(ratio)])
        goals.at_least(f"collating {name}, over torch", ratio, target)
    header = "batch", "`default_collate`", "`Collator`", "speed-up"
    return figures, section("The collate call", "One thread, milliseconds (range).", table(header, rows))
