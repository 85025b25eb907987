"""The workloads, with their targets."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import TensorDataset

from slabloader.cli import mnist
from tools.benchmark import samples


@dataclasses.dataclass(frozen=True)
class Workload:
    about: str
    dataset: Any
    batch_size: int
    stack: Callable | None = None  # the hand-written NumPy collate
    collate: Callable | None = None  # torch's, where that is not the default
    load_batch: Callable | None = None  # for the peers, where fetching and stacking can be bettered
    workers_only: bool = False
    target: float | None = None  # torch's time over ours
    peer_target: float | None = None  # the best peer's time over ours

    def batch_function(self):
        return self.load_batch or functools.partial(samples.fetch_and_stack, self.dataset, self.stack)


@functools.cache
def fashion(count):
    return mnist.load().first(count)


@functools.cache
def ready_rows(count):
    data = fashion(count)
    return mnist.Rows(data.images.transpose(0, 3, 1, 2).astype("float32", order="C") / 255, data.labels)


def transform(size):
    data = fashion(size(60_000))
    about = f"{'Fashion-MNIST' if data.source else 'generated images'}, channel first, float32, / 255"
    dataset = mnist.Transformed(data.images, data.labels)
    return Workload(about, dataset, size(10_000), samples.stack_pairs, peer_target=1.5)


def gather(size):
    columns = ready_rows(size(60_000)).images, fashion(size(60_000)).labels
    return Workload(
        "ready Fashion-MNIST rows in a `TensorDataset`",
        TensorDataset(*map(torch.from_numpy, columns)),
        size(10_000),
        samples.stack_tensor_pairs,
        load_batch=functools.partial(samples.take, columns),
        target=15,
        peer_target=1.5,
    )


def records(size):
    about, dataset = "dicts of 16 floats, 8 ints, an int and a float", samples.Records(size(60_000))
    return Workload(about, dataset, size(10_000), samples.stack_dicts, target=8, peer_target=1.5)


def images(size):
    about, dataset = "fresh 3x224x224 float32 tensors", samples.FreshImages(range(size(2048)))
    return Workload(about, dataset, size(128), samples.stack_tensor_pairs, target=8, peer_target=1.5)


def small(size):
    dataset = samples.Records(size(32_000))
    return Workload(
        "the records, in small batches", dataset, 32, samples.stack_dicts, target=8, peer_target=1.5
    )


def small_with_workers(size):
    about = "`small`, with workers on both sides"
    return Workload(about, samples.Records(size(32_000)), 32, workers_only=True, target=25)


def detection(size):
    about, dataset = "images with ragged boxes, `tuple(zip(*batch))`", samples.Detections(range(size(800)))
    return Workload(about, dataset, 8, samples.transpose_as_arrays, samples.transpose, target=2.5)


WORKLOADS = {
    build.__name__.replace("_", "-"): build
    for build in (transform, gather, records, images, small, small_with_workers, detection)
}
