"""The sampler and the dataset are read exactly as far ahead as torch reads them."""

import itertools
import time

import pytest
from torch.utils.data import SubsetRandomSampler

from slabloader import DataLoader
from tests.collate.helpers import assert_same
from tests.loader import datasets
from tests.loader.datasets import Augmented
from tests.loader.helpers import TorchLoader, every_mode, seed_all, seeded
from tests.sharing.helpers import by_sample


def test_a_trainer_that_waits_leaves_the_workers_at_torchs_depth():
    class Counting(Augmented):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            time.sleep(0.05 if index == 4 else 0.001)
            return self.loads

    def run(kind):
        loader = kind(Counting(200), 2, num_workers=2, persistent_workers=True)
        return [list(itertools.islice(loader, 6)) for _ in range(2)]

    assert_same(run(DataLoader), run(TorchLoader))


@every_mode
@pytest.mark.parametrize("at", [1, 12])
def test_a_batch_size_that_changes_in_mid_epoch(mode, at):
    def run(kind):
        seed_all()
        loader, found = kind(Augmented(80), 2, shuffle=at == 1, **mode), []
        for step, batch in enumerate(itertools.chain(loader, loader)):
            found.append(batch)
            loader.batch_sampler.batch_size = {at: 5, at + 6: 3}.get(step, loader.batch_sampler.batch_size)
        return found

    assert_same(run(DataLoader), run(TorchLoader))


def test_a_state_from_after_such_a_change():
    for make in (by_sample, lambda dataset: DataLoader(dataset, 4, shuffle=True)):
        iterator = iter(loader := make(Augmented()))
        next(iterator)
        loader.batch_sampler.batch_size = 7
        next(iterator)
        (resumed := make(Augmented())).batch_sampler.batch_size = 7
        resumed.load_state_dict(loader.state_dict())
        assert_same([len(batch[0]) for batch in resumed], [len(batch[0]) for batch in iterator])


@every_mode
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_streams_batch_size_that_changes_in_mid_epoch(mode, drop_last):
    def run(kind):
        seed_all()
        loader, found = kind(datasets.Stream(40), 2, drop_last=drop_last, **mode), []
        for batch in itertools.chain(loader, loader):
            found.append(batch)
            loader.batch_sampler.batch_size = 5
        return found

    assert_same(run(DataLoader), run(TorchLoader))


def test_a_subset_samplers_list_that_changes_in_mid_epoch():
    def run(kind):
        indices, found = list(range(12)), []
        for batch in kind(range(100), 2, sampler=SubsetRandomSampler(indices, seeded())):
            found.append(batch.tolist())
            indices[:] = [index + 1 for index in indices]
        return found

    assert run(DataLoader) == run(TorchLoader)
