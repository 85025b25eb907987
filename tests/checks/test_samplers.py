"""A shuffling DistributedSampler that never gets set_epoch, and the loops that need none."""

import contextlib

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler

import slabloader

DATA = range(16)


def loader_of(sampler, in_batches=False, **arguments):
    if in_batches:
        return slabloader.DataLoader(DATA, batch_sampler=BatchSampler(sampler, 2, False), **arguments)
    return slabloader.DataLoader(DATA, 2, sampler=sampler, **arguments)


def orders(loader, epochs=4):
    return {tuple(torch.cat(list(loader)).tolist()) for _ in range(epochs)}


@pytest.mark.parametrize(
    "arguments", [{}, {"in_batches": True}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_the_same_order_in_every_epoch(said, arguments):
    with loader_of(DistributedSampler(DATA, 2, 0), **arguments) as loader:
        assert len(orders(loader, 3)) == 1
    (warning,) = said()
    assert "sampler.set_epoch(epoch)" in warning


def test_a_loop_that_sets_it_after_looks_and_a_whole_pass(said):
    loader = loader_of(DistributedSampler(DATA, 2, 0))
    for _ in range(3):
        next(iter(loader))
    list(loader)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        list(loader)
    assert len(orders(loader)) == 1 and said() == []


@pytest.mark.parametrize(
    ("shuffle", "mode"),
    [(False, contextlib.nullcontext), (True, torch.no_grad), (True, torch.inference_mode)],
)
def test_an_evaluation(said, shuffle, mode):
    with mode():
        assert len(orders(loader_of(DistributedSampler(DATA, 2, 0, shuffle)))) == 1
    assert said() == []


def test_a_subclass_that_shuffles_by_other_means(said):
    class Fresh(DistributedSampler):
        def __iter__(self):
            return iter(torch.randperm(8).tolist())

    assert len(orders(loader_of(Fresh(DATA, 2, 0)))) > 1 and said() == []
