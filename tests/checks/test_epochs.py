"""set_epoch under persistent workers: where it is lost, and where it arrives or need not."""

import multiprocessing
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, Subset

import slabloader
from tests.checks.helpers import Stream


class Phased:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.strength

    @property
    def strength(self):
        return float(self.epoch)


class Wrapped(Subset):
    def set_epoch(self, epoch):
        self.dataset.set_epoch(epoch)


class Sampled(Stream):
    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)


def sampled():
    sampler = DistributedSampler(range(40), 1, 0)
    return Sampled(lambda self, worker, workers: list(self.sampler)[worker::workers], sampler=sampler)


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (Phased, "dataset.epoch"),
        (lambda: Wrapped(Phased(), range(8)), "dataset.dataset.epoch"),
        (sampled, "dataset.sampler.epoch"),
    ],
)
def test_a_change_that_the_workers_miss(warnings_of, make, path):
    (warning,) = warnings_of(make(), 4, 1, epochs=3, persistent_workers=True)
    assert f": {path} has changed" in warning and "multiprocessing.Value" in warning


def test_with_a_sampler_of_the_users_own(warnings_of):
    assert len(warnings_of(Phased(), 4, 1, sampler=list(np.arange(8)), persistent_workers=True)) == 1


@pytest.mark.parametrize("is_ahead", [False, True])
def test_under_sample_seeding(warnings_of, is_ahead):
    arguments = {"persistent_workers": True, "seeding": "sample", "prefetch_next_epoch": is_ahead}
    assert warnings_of(InAValue(), 1, epochs=3, **arguments) == []
    (warning,) = warnings_of(Phased(), 1, epochs=3, **arguments)
    assert "dataset.epoch has changed" in warning


class InAValue(Phased):
    def __init__(self):
        self.shared = multiprocessing.Value("i", 0, lock=False)

    def set_epoch(self, epoch):
        self.epoch = self.shared.value = epoch

    def __getitem__(self, index):
        return self.shared.value


class InATensor(Phased):
    def __init__(self):
        self.epoch = torch.zeros(()).share_memory_()

    def set_epoch(self, epoch):
        self.epoch += epoch - self.epoch


class ForItsOwnOrder(Phased):
    def __iter__(self):
        return iter(torch.arange(8).roll(self.epoch).tolist())

    def __getitem__(self, index):
        return index


class WithEachIndex(Phased):
    def __iter__(self):
        return ((index, self.epoch) for index in range(8))

    def __getitem__(self, index):
        self.set_epoch(index[1])
        return self.strength


class AsADefault(WithEachIndex):
    def __getitem__(self, index):
        return (*index, self.epoch)[1]


class CountsItself(Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


@pytest.mark.parametrize("kind", [InAValue, InATensor, ForItsOwnOrder, WithEachIndex, AsADefault])
def test_an_epoch_that_arrives_or_is_not_needed(warnings_of, kind):
    dataset = kind()
    sampler = dataset if hasattr(kind, "__iter__") else None
    assert warnings_of(dataset, epochs=3, sampler=sampler, persistent_workers=True) == []


def test_a_stream_that_counts_its_own_epochs(warnings_of):
    stream = CountsItself(lambda self, worker, workers: range(worker + self.epoch, 20, workers))
    assert warnings_of(stream, epochs=3, persistent_workers=True) == []


def test_workers_that_are_forked_for_each_epoch(warnings_of):
    assert warnings_of(Phased(), epochs=3) == []


def test_a_sampler_that_the_dataset_only_keeps(said):
    dataset = Phased()
    dataset.parts = types.SimpleNamespace(sampler=DistributedSampler(dataset, 1, 0))
    loader = slabloader.DataLoader(
        dataset, sampler=dataset.parts.sampler, num_workers=1, persistent_workers=True
    )
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        assert len(list(loader)) == 8
    assert said() == []
