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
    pad: dict | None = None  # what slabloader gets in the place of `collate`
    drop_in_dataset: Any = None
    load_batch: Callable | None = None  # for the peers, where fetching and stacking can be bettered
    copy_is_the_limit: bool = False  # otherwise __getitem__ is
    workers_only: bool = False
    target: float | None = None  # torch's time over ours
    peer_target: float | None = None  # the best peer's time over ours
    limit_target: float | None = None  # our time over the limit, at most

    def batch_function(self):
        return self.load_batch or functools.partial(samples.fetch_and_stack, self.dataset, self.stack)


@functools.cache
def fashion(count):
    data = mnist.load()
    return mnist.Mnist(data.images[:count], data.labels[:count], data.source)


@functools.cache
def ready_rows(count):
    data = fashion(count)
    return mnist.Rows(data.images.transpose(0, 3, 1, 2).astype("float32", order="C") / 255, data.labels)


def transform(size):
    data = fashion(size(60_000))
    about = f"{'Fashion-MNIST' if data.source else 'generated images'}, channel first, float32, / 255"
    dataset = mnist.Transformed(data.images, data.labels)
    return Workload(about, dataset, size(10_000), samples.stack_pairs, peer_target=1.5, limit_target=1.10)


def fused(size):
    return dataclasses.replace(
        transform(size),
        about="the batches of `transform`, from `ArrayDataset(Convert(...))`",
        stack=None,  # the peers would only repeat `transform`
        drop_in_dataset=fashion(size(60_000)).fused(),
        copy_is_the_limit=True,
        target=25,
        peer_target=None,
        limit_target=None,
    )


def rows(size):
    return Workload(
        "(1x28x28 float32 array, int)",
        ready_rows(size(60_000)),
        size(10_000),
        samples.stack_pairs,
        copy_is_the_limit=True,
        target=8,
        peer_target=1.5,
    )


def gather(size):
    columns = ready_rows(size(60_000)).images, fashion(size(60_000)).labels
    return Workload(
        "ready Fashion-MNIST rows in a `TensorDataset`",
        TensorDataset(*map(torch.from_numpy, columns)),
        size(10_000),
        samples.stack_tensor_pairs,
        load_batch=functools.partial(samples.take, columns),
        copy_is_the_limit=True,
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


def detection_with_workers(size):
    about = "`detection`, with workers on both sides"
    return dataclasses.replace(detection(size), about=about, stack=None, workers_only=True, target=None)


def text(size):
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

    vocabulary = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1}, unk_token="[UNK]"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="[PAD]")
    return Workload(
        "token lists, padded; torch uses `DataCollatorWithPadding`",
        samples.Listed(samples.token_lists(size(6400))),
        64,
        samples.pad_tokens,
        DataCollatorWithPadding(tokenizer),
        pad={"input_ids": 0, "attention_mask": 0},
        target=4,
    )


def jpeg(size):
    dataset = samples.Jpegs(samples.jpeg_files(size(512)))
    return Workload("PIL decode, crop, normalise", dataset, size(64), samples.stack_pairs, target=1.4)


WORKLOADS = {
    build.__name__.replace("_", "-"): build
    for build in (
        transform,
        fused,
        rows,
        gather,
        records,
        images,
        small,
        small_with_workers,
        detection,
        detection_with_workers,
        text,
        jpeg,
    )
}
