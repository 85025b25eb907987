"""Time an epoch through stock torch, the plug-in and the drop-in, and check that the batches are equal."""

import argparse
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch.utils.data

from slabloader import Collator, DataLoader
from slabloader.cli import mnist
from slabloader.cli.epochs import inspect_epoch, time_epoch
from slabloader.cli.errors import CheckFailed
from slabloader.cli.fingerprint import first_difference
from slabloader.cli.output import counted, milliseconds, say, show_table
from slabloader.cli.paths import existing_path
from slabloader.system.cpus import usable_cpus

_BATCH = 10_000
_MOST_SAMPLES = 60_000  # of a larger set, such as EMNIST
_ROUNDS = 3
_WORKLOAD_BUDGET_S = 5.0  # a slow machine gets fewer rounds
_TORCH, _PLUG_IN, _DROP_IN, _FUSED = "stock torch", "plug-in", "drop-in", "drop-in with Convert"


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        metavar="DIR",
        help="a folder of Fashion-MNIST or MNIST IDX files, gzipped or not "
        "(default: Debian's dataset-fashion-mnist, or else generated data)",
    )


def execute(arguments: argparse.Namespace) -> None:
    data = mnist.load(None if arguments.data is None else existing_path(arguments.data))
    data = mnist.Mnist(data.images[:_MOST_SAMPLES], data.labels[:_MOST_SAMPLES], data.source)
    count, height, width, _ = data.images.shape
    images = f"{counted(count, 'image')} of {height}x{width}"
    if data.source is None:
        say(f"Fashion-MNIST was not found, so the data is generated: {images}.")
        say("For the real data, give --data DIR or install Debian's dataset-fashion-mnist.")
    else:
        say(f"{images} from {data.source}.")
    say(f"Shuffled, in batches of {_BATCH:,}. Each loader runs with or without workers, whichever is faster.")
    for title, datasets in _workloads(data):
        say()
        say(title, "bold")
        show_table(("loader".ljust(len(_FUSED)), "workers", "ms per epoch", "speed-up"), _race(datasets))
    say()
    say("Every loader gave exactly torch's batches. To try your own: slabloader compare FILE.py:FUNCTION")


def _workloads(data: mnist.Mnist) -> Iterator[tuple[str, dict[str, Any]]]:
    def for_each_loader(dataset: Any) -> dict[str, Any]:
        return dict.fromkeys((_TORCH, _PLUG_IN, _DROP_IN), dataset)

    per_sample, fused = mnist.Transformed(data.images, data.labels), data.fused()
    yield "Each sample made channel first, float32, / 255", {**for_each_loader(per_sample), _FUSED: fused}
    ready = data.images.transpose(0, 3, 1, 2).astype("float32", order="C") / 255
    yield "Samples that are ready in memory", for_each_loader(mnist.Rows(ready, data.labels))
    costly = mnist.Spectra(data.images, data.labels[: 2 * _BATCH])
    title = f"A Fourier transform of each of {len(costly):,} samples: costly samples gain little"
    yield title, for_each_loader(costly)


def _race(datasets: dict[str, Any]) -> list[list[str]]:
    deadline = time.monotonic() + _WORKLOAD_BUDGET_S
    loaders = {}
    for name, dataset in datasets.items():
        settings = [_loader(name, dataset, workers) for workers in (0, min(2, usable_cpus()))]
        trials = [time_epoch(loader).total_s for loader in settings]
        loaders[name] = settings[trials.index(min(trials))]
    batches = {name: inspect_epoch(loader).batches for name, loader in loaders.items()}
    for name, found in batches.items():
        if difference := first_difference(batches[_TORCH], found):
            raise CheckFailed(f"the {name} differs from torch: {difference}. This is a bug in slabloader.")
    times: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(_ROUNDS):
        for name, loader in loaders.items():
            times[name].append(time_epoch(loader).total_s)
        if time.monotonic() > deadline:
            break
    medians = {name: statistics.median(rounds) for name, rounds in times.items()}
    return [
        [name, str(loaders[name].num_workers), milliseconds(median), f"{medians[_TORCH] / median:.1f}x"]
        for name, median in medians.items()
    ]


def _loader(name: str, dataset: Any, workers: int) -> torch.utils.data.DataLoader[Any]:
    kind = torch.utils.data.DataLoader if name in (_TORCH, _PLUG_IN) else DataLoader
    collate = Collator() if name == _PLUG_IN else None
    return kind(dataset, batch_size=_BATCH, shuffle=True, num_workers=workers, collate_fn=collate)
