"""One seed gives torch's batches, and leaves the trainer's generators as torch leaves them."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    StackDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torch.utils.data.datapipes.iter import IterableWrapper

from slabloader import ArrayDataset, Collator, Convert, DataLoader
from tests.collate.helpers import assert_same
from tests.loader.datasets import Augmented, Calls, Finished, StatefulStream, Stream, Together, unchanged
from tests.loader.helpers import TorchLoader, epochs, every_mode, next_draws, seed_all, seeded


def assert_runs_alike(make, use=epochs):
    results = []
    for loader_type in (TorchLoader, DataLoader):
        seed_all()
        loader = make(loader_type)
        batches = use(loader)
        own = loader.generator and torch.rand(1, generator=loader.generator)
        results.append([batches, next_draws(), own])
    assert len(results[0][0])
    assert_same(results[1], results[0])


class EagerSampler:
    def __iter__(self):
        return iter(np.random.permutation(20))


class LazySampler:
    def __iter__(self):
        for _ in range(7):
            yield random.sample(range(40), 3)


def columns():
    return torch.arange(40), torch.arange(40 * 6000.0).reshape(40, 6000)


def with_generator(**options):
    generator = seeded()
    return {"sampler": RandomSampler(range(40), generator=generator, **options), "generator": generator}


CASES = {
    "in order": lambda: (Augmented(), {"batch_size": 6}),
    "shuffled": lambda: (Augmented(width=6000), {"batch_size": 6, "shuffle": True}),
    "own generator": lambda: (Augmented(), {"batch_size": 8, "shuffle": True, "generator": seeded()}),
    "drop_last": lambda: (Augmented(), {"batch_size": 6, "drop_last": True, **with_generator()}),
    "replacement": lambda: (
        Augmented(),
        {"batch_size": 9, **with_generator(replacement=True, num_samples=70)},
    ),
    "unbatched": lambda: (Augmented(7), {"batch_size": None, "shuffle": True}),
    "weighted": lambda: (Augmented(), {"batch_size": 6, "sampler": WeightedRandomSampler(range(40), 20)}),
    "subset sampler": lambda: (Augmented(), {"batch_size": 2, "sampler": SubsetRandomSampler([9, 4, 7])}),
    "distributed": lambda: (Augmented(), {"batch_size": 6, "sampler": DistributedSampler(range(40), 3, 1)}),
    "eager sampler": lambda: (Augmented(), {"batch_size": 6, "sampler": EagerSampler()}),
    "lazy batches": lambda: (Augmented(), {"batch_sampler": LazySampler()}),
    "batches as indices": lambda: (
        TensorDataset(*columns()),
        {"batch_size": None, "sampler": BatchSampler(SequentialSampler(range(40)), 6, False)},
    ),
    "__getitems__": lambda: (Subset(Together(), range(3, 30)), {"batch_size": 6, "shuffle": True}),
    "finished batches": lambda: (Finished(), {"batch_size": 6, "collate_fn": unchanged}),
    "collate_fn": lambda: (Augmented(width=20000), {"batch_size": 6, "collate_fn": unchanged}),
    "stacked": lambda: (StackDataset(a=Augmented(), b=Together()), {"batch_size": 6}),
    "concatenated": lambda: (ConcatDataset([Augmented(5), Augmented(9)]), {"batch_size": 4}),
    "tensors": lambda: (Subset(TensorDataset(*columns()), [5, -1, 8, 3]), {"batch_size": 3, "shuffle": True}),
    "tensors, listed": lambda: (TensorDataset(*columns()), {"batch_sampler": [[3, 1], np.array([-2, 0])]}),
    "arrays": lambda: (
        ArrayDataset(x=Convert(columns()[1].numpy(), dtype="float32", divide=3), y=np.arange(40)),
        {"batch_size": 6, "shuffle": True},
    ),
    "much text": lambda: (Calls(lambda index: str(index) * 50_000), {"batch_size": 3}),
    "stream": lambda: (Stream(), {"batch_size": 4}),
    "stream, drop_last": lambda: (StatefulStream(), {"batch_size": 4, "drop_last": True}),
    "stream, unbatched": lambda: (Stream(9), {"batch_size": None}),
    "datapipe": lambda: (IterableWrapper(range(30)).shuffle().sharding_filter(), {"batch_size": 4}),
    "empty": lambda: (Augmented(0), {"batch_size": 4}),
}


@every_mode
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_epochs(case, mode):
    def make(loader_type):
        dataset, options = case()
        return loader_type(dataset, **options, **mode)

    assert_runs_alike(make)


@every_mode
@pytest.mark.parametrize("taken", [0, 1, 4, 5])
def test_abandoned_epochs(mode, taken):
    def use(loader):
        return [list(itertools.islice(loader, taken)), next_draws(), list(loader)]

    assert_runs_alike(lambda kind: kind(Augmented(), 8, shuffle=True, generator=seeded(), **mode), use)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods(method):
    def make(loader_type):
        context = method if loader_type is DataLoader else "fork"
        options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
        return loader_type(Augmented(width=6000), 6, shuffle=True, **options)

    assert_runs_alike(make)


def reseed(worker_id):
    np.random.seed(torch.initial_seed() % 1000 + worker_id)


def test_worker_init_fn_and_deep_prefetch():
    assert_runs_alike(
        lambda kind: kind(Augmented(), 3, num_workers=3, worker_init_fn=reseed, prefetch_factor=5)
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_two_live_iterators(workers):
    def use(loader):
        return list(zip(loader, loader, strict=True))

    assert_runs_alike(lambda kind: kind(Augmented(width=6000), 6, shuffle=True, num_workers=workers), use)


@every_mode
def test_a_collator_as_collate_fn(mode):
    def make(loader_type):
        return loader_type(
            Augmented(), 6, collate_fn=Collator() if loader_type is DataLoader else None, **mode
        )

    assert_runs_alike(make)


def test_a_batch_of_more_indices_than_a_socket_holds():
    data = TensorDataset(torch.arange(3_000_000))
    batches = [batch for (batch,) in DataLoader(data, 700_000, num_workers=2)]
    assert torch.equal(torch.cat(batches), data.tensors[0])


def test_a_patched_sampler_is_honoured(monkeypatch):
    monkeypatch.setattr(SequentialSampler, "__iter__", lambda self: iter([2, 0]))
    assert [batch.tolist() for batch in DataLoader(range(3), 2)] == [[2, 0]]
