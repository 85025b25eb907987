"""What each of two ranks checks under torchrun. test_torchrun.py starts it."""

import logging.handlers
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from slabloader import Collator, DataLoader
from tests.frameworks.data import Augmented, listed, seed_all

TorchLoader = torch.utils.data.DataLoader
CORRUPT = {5, 7}  # the whole second batch of rank 1


def batches_equal_torchs(rank):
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


def replace_keeps_the_ranks_in_step(rank):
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


def skip_points_to_replace(rank):
    for workers in (0, 2):
        if rank == 0:
            assert len(listed(corrupt(workers, on_error="skip"))) == 4
            continue
        with pytest.raises(RuntimeError, match=r'(?s)on_error="replace".*rank 1'):
            listed(corrupt(workers, on_error="skip"))


def errors_name_the_rank(rank):
    for workers in (0, 2) if rank else ():
        with pytest.raises(OSError, match="file 5 is corrupt") as caught:
            listed(corrupt(workers))
        assert "rank 1" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


CHECKS = [batches_equal_torchs, replace_keeps_the_ranks_in_step, skip_points_to_replace, errors_name_the_rank]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for check in CHECKS:
        check(dist.get_rank())
        dist.barrier()
        sys.stdout.write(f"rank {dist.get_rank()} passed {check.__name__}\n")
    dist.destroy_process_group()
