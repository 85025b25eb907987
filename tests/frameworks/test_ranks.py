"""Loaders on two ranks, with a bad sample on one of them."""

import logging.handlers

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from slabloader import Collator, DataLoader
from tests.frameworks.data import Augmented, listed, seed_all
from tests.frameworks.ranks import in_ranks, own_rank

TorchLoader = torch.utils.data.DataLoader
CORRUPT = {5, 7}  # the whole second batch of rank 1


@in_ranks(2)
def test_batches_equal_torchs():
    rank = own_rank()

    def run(kind, **arguments):
        seed_all(rank)
        sampler, batches = DistributedSampler(dataset := Augmented(21)), []
        loader = kind(dataset, batch_size=4, sampler=sampler, **arguments)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            batches += listed(loader)
        return batches

    for arguments in ({}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}):
        expected = run(TorchLoader, **arguments)
        assert run(DataLoader, **arguments) == expected
    assert run(TorchLoader, collate_fn=Collator(), **arguments) == expected


def corrupt(workers, **options):
    dataset = Augmented(16, bad=CORRUPT)
    sampler = DistributedSampler(dataset, shuffle=False)
    return DataLoader(dataset, 2, sampler=sampler, num_workers=workers, max_bad_fraction=0.5, **options)


@in_ranks(2)
def test_replace_keeps_the_ranks_in_step():
    rank = own_rank()
    for workers in (0, 2):
        logging.getLogger("slabloader").addHandler(log := logging.handlers.BufferingHandler(100))
        loader, totals = corrupt(workers, on_error="replace"), []
        for batch in loader:
            assert all(index % 2 == rank and index not in CORRUPT for index in batch["index"].tolist())
            dist.all_reduce(total := torch.tensor(len(batch["index"])))
            totals.append(int(total))
        assert totals == [4] * 4
        assert {record.index for record in loader.bad_samples} == (CORRUPT if rank else set())
        assert [record.getMessage()[:17] for record in log.buffer] == ["[rank 1] Replaced"] * 2 * rank


@in_ranks(2)
def test_skip_points_to_replace():
    rank = own_rank()
    for workers in (0, 2):
        if rank == 0:
            assert len(listed(corrupt(workers, on_error="skip"))) == 4
            continue
        with pytest.raises(RuntimeError, match=r'(?s)on_error="replace".*rank 1'):
            listed(corrupt(workers, on_error="skip"))


@in_ranks(2)
def test_errors_name_the_rank():
    rank = own_rank()
    for workers in (0, 2) if rank else ():
        with pytest.raises(OSError, match="file 5 is corrupt") as caught:
            listed(corrupt(workers))
        assert "rank 1" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
