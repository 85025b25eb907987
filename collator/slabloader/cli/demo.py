"""`slabloader demo` races torch's loader against itself under install(), on the datasets of mnist.py."""

import argparse
import contextlib
import importlib.util
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.utils.data

from slabloader import install, uninstall
from slabloader.cli import mnist
from slabloader.cli.epochs import inspect_epoch, time_epoch
from slabloader.cli.errors import CheckFailed
from slabloader.cli.fingerprint import first_difference
from slabloader.cli.launch import existing_path
from slabloader.cli.output import counted, milliseconds, say, show_table
from slabloader.system.cpus import usable_cpus

_BATCH = 512
_MOST_SAMPLES = 60_000  # A larger set, such as EMNIST, is cut off here.
_COSTLY_SAMPLES = 10_000
_ROUNDS = 3


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        metavar="DIR",
        help="a folder of Fashion-MNIST or MNIST IDX files, gzipped or not "
        "(default: Debian's dataset-fashion-mnist, or else generated data)",
    )


def execute(arguments: argparse.Namespace) -> None:
    data = mnist.load(None if arguments.data is None else existing_path(arguments.data)).first(_MOST_SAMPLES)
    count, height, width, _ = data.images.shape
    images = f"{counted(count, 'image')} of {height}x{width}"
    if data.source is None:
        say(f"Fashion-MNIST was not found, so the data is generated: {images}.")
        say("For the real data, give --data DIR or install Debian's dataset-fashion-mnist.")
    else:
        say(f"{images} from {data.source}.")
    say(
        f"Torch's own DataLoader, shuffled, in batches of {_BATCH}. The median of {_ROUNDS} epochs, in turns."
    )
    for title, stock, ours in _workloads(data):
        say()
        say(title, "bold")
        rows = [_race(title, stock, ours, workers) for workers in (0, min(2, usable_cpus()))]
        show_table(("workers", "stock torch, ms", "slabloader run, ms", "speed-up"), rows)
    say()
    say("The checked epochs had exactly torch's batches. Try yours: slabloader compare -- python train.py")


def _workloads(data: mnist.Mnist) -> Iterator[tuple[str, Any, Any]]:
    """Each is a title, the dataset for stock torch, and that for slabloader."""
    if importlib.util.find_spec("torchvision"):
        from torchvision import datasets, transforms  # type: ignore[import-not-found]

        with tempfile.TemporaryDirectory() as root:
            data.first(_COSTLY_SAMPLES).save_for_torchvision(Path(root))
            stock = datasets.FashionMNIST(root, transform=transforms.ToTensor())
        yield f"No code change: torchvision's FashionMNIST with ToTensor, {len(stock):,} images", stock, stock
    per_sample = mnist.Transformed(data.images, data.labels)
    yield "No code change: each sample made channel first, float32, / 255", per_sample, per_sample
    costly = mnist.Spectra(data.images, data.labels[:_COSTLY_SAMPLES])
    yield "No code change: a Fourier transform of each sample, and costly samples gain less", costly, costly
    yield "The first dataset rewritten as an ArrayDataset with Convert", per_sample, data.fused()


@contextlib.contextmanager
def _installed() -> Iterator[None]:
    install()
    try:
        yield
    finally:
        uninstall()


def _race(title: str, stock: Any, ours: Any, workers: int) -> list[str]:
    first, second = (
        torch.utils.data.DataLoader(dataset, _BATCH, shuffle=True, num_workers=workers)
        for dataset in (stock, ours)
    )
    expected = inspect_epoch(first).batches
    with _installed():
        if difference := first_difference(expected, inspect_epoch(second).batches):
            raise CheckFailed(f"{title} differs from torch: {difference}. This is a bug in slabloader.")
    slow, fast = [], []
    for _ in range(_ROUNDS):
        slow.append(time_epoch(first).total_s)
        with _installed():
            fast.append(time_epoch(second).total_s)
    before, after = statistics.median(slow), statistics.median(fast)
    return [str(workers), milliseconds(before), milliseconds(after), f"{before / after:.1f}x"]
