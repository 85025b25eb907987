"""Draws a training program from a seed, and runs it, writing down all that it can observe."""

import os
import random
import zlib

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from tests.differential import parts
from tests.loader.helpers import seed_all

STEPS = ("keep", "draw", "edit", "resize", "change", "fork", "peek")


def draw_program(seed):
    draw = random.Random(seed)
    sample = draw.choice([*parts.STACKABLE, *parts.FAILING, *parts.UNSTACKABLE])
    workers = draw.choice([0, 0, 1, 2])
    options = {"batch_size": draw.choice([1, 3, 4, 5]), "drop_last": draw.random() < 0.3}
    if workers:
        options |= {"persistent_workers": draw.random() < 0.5, "prefetch_factor": draw.choice([None, 1, 3])}
    collates = [*parts.LISTING] if sample in parts.UNSTACKABLE else [*parts.LISTING, *[*parts.STACKING] * 3]
    dataset = draw.choice([*parts.DATASETS])
    if workers and "tensors" in dataset:
        # Torch would deliver views of the worker's own dataset, and an edit would race with its loading.
        collates = [*parts.STACKING]
    return {
        "sample": sample,
        "dataset": dataset,
        "sampler": draw.choice([*parts.SAMPLERS]),
        "collate": draw.choice(collates),
        "options": options | {"num_workers": workers},
        # For each epoch, what is done after each batch. The loop breaks off where the list ends.
        "epochs": [draw.choices(STEPS, (4, 2, 3, 1, 1, 1, 0.3), k=draw.choice([1, 3, 50])) for _ in range(3)],
    }


def leaves(value):
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def observed(value):
    kind = type(value)
    if isinstance(value, dict):
        return kind, {key: observed(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return kind, [observed(each) for each in value]
    if isinstance(value, torch.Tensor):
        content = zlib.crc32(value.clone().numpy().tobytes())
        return kind, value.dtype, value.shape, value.stride(), value.requires_grad, content
    if isinstance(value, np.ndarray):
        return (
            kind,
            value.dtype,
            value.shape,
            value.strides,
            value.flags.writeable,
            zlib.crc32(value.tobytes()),
        )
    if isinstance(value, Image.Image):
        return kind, value.size, zlib.crc32(value.tobytes())
    return kind, dict(vars(value)) if kind is parts.Lazy else value


def edit(batch, kinds=(torch.Tensor, np.ndarray)):
    for leaf in leaves(batch):
        if isinstance(leaf, kinds) and 0 not in getattr(leaf, "stride", tuple)():
            leaf[...] = leaf == 0


def generators():
    states = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()
    return hash(states[0][1]), zlib.crc32(states[1][0]), states[1][1], zlib.crc32(states[2])


class Run:
    def __init__(self, program):
        seed_all()
        self.seen, self._journal, self._kept, self._iterators = [], parts.Journal(), [], []
        make = (parts.STACKABLE | parts.FAILING | parts.UNSTACKABLE)[program["sample"]]
        dataset = parts.DATASETS[program["dataset"]](make, self._journal)
        is_stream = isinstance(dataset, IterableDataset)
        order = {} if is_stream else parts.SAMPLERS[program["sampler"]](dataset, self._journal)
        collate = (parts.STACKING | parts.LISTING)[program["collate"]]
        self._loader = DataLoader(dataset, collate_fn=collate, **order, **program["options"])
        try:
            for steps in program["epochs"]:
                self._epoch(steps)
        finally:
            # Left to the collector after an error, torch's takes five seconds to end.
            for iterator in self._iterators if self._loader.num_workers else ():
                iterator._shutdown_workers()
        self.seen += [observed(self._kept), list(self._journal)]

    def _epoch(self, steps):
        self._iterators.append(batches := iter(self._loader))
        for step in steps:
            if (batch := self._next(batches)) is StopIteration:
                break
            getattr(self, step)(batch)
            self.seen.append((step, observed(batch), generators(), len(self._journal)))

    def _next(self, batches):
        try:
            batch = next(batches, StopIteration)
        except Exception as error:
            # From a worker, the one argument is a message with that process's traceback.
            self.seen.append((type(error), len(error.args) if self._loader.num_workers else error.args))
            return None
        self.seen.append(observed(batch))
        return batch

    def keep(self, batch):
        self._kept.append(batch)

    def draw(self, batch):
        self.seen.append((torch.rand(1).item(), random.random(), np.random.rand()))

    def edit(self, batch):
        edit(batch)

    def resize(self, batch):
        """Torch's batches from workers lie in shared memory, where growing them is not defined."""
        tensor = next((each for each in leaves(batch) if isinstance(each, torch.Tensor)), None)
        if tensor is not None and not self._loader.num_workers:
            size = tensor.numel()
            tensor.resize_(2 * size)[size:] = 0

    def change(self, batch):
        parts.change(self._loader.dataset)

    def fork(self, batch):
        """Whether a tensor from a worker is shared with the child is a matter of is_shared()."""
        self.keep(batch)
        if not (child := os.fork()):
            try:
                edit(self._kept, np.ndarray if self._loader.num_workers else (torch.Tensor, np.ndarray))
            finally:
                os._exit(0)
        os.waitpid(child, 0)

    def peek(self, batch):
        self._iterators.append(batches := iter(self._loader))
        self._next(batches)
