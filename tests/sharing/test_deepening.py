"""Under torch's seeding the prefetch deepens while the trainer waits, where that can change nothing."""

import itertools
import random
import time
import types

import numpy as np
import pytest
import torch
from torch.utils.data import SubsetRandomSampler

from slabloader import DataLoader
from tests.collate.helpers import assert_same
from tests.leaks import wait_until
from tests.loader import datasets
from tests.loader.datasets import Augmented
from tests.loader.helpers import TorchLoader, every_mode, logged, next_draws, seed_all, seeded
from tests.sharing.helpers import FORK, by_sample

HELD = 24  # the first sample of batch 12, which is worker 0's


class Uneven(Augmented):
    """Its marks are files, since shared memory would rule deepening out."""

    def __init__(self, folder, waits_for=None):
        super().__init__(80)
        self.folder, self.waits_for = str(folder), waits_for

    def __getitem__(self, index):
        tries = datasets.Tries(self.folder)
        tries.add(index)
        time.sleep(0.002)
        if index == HELD and self.waits_for:
            assert wait_until(lambda: tries.count(self.waits_for))
        elif index == HELD:
            time.sleep(0.1)
        return super().__getitem__(index)


def test_a_free_worker_runs_past_torchs_depth(tmp_path, caplog):
    def run(kind, dataset):
        seed_all()
        loader = kind(dataset, 2, num_workers=2, persistent_workers=True)
        # The first epoch is left while batches are ahead that torch would never have loaded.
        return list(itertools.islice(loader, 13)), list(loader), next_draws()

    assert_same(run(DataLoader, Uneven(tmp_path, waits_for=50)), run(TorchLoader, Augmented(80)))
    assert logged(caplog) == []


ELSEWHERE = types.ModuleType("elsewhere")  # which no search of the dataset opens


def test_state_that_was_missed_is_reported_when_it_matters(tmp_path, caplog):
    class Secretive(Uneven):
        def __getitem__(self, index):
            super().__getitem__(index)
            return next(ELSEWHERE.counter)

    ELSEWHERE.counter = itertools.count()
    with DataLoader(Secretive(tmp_path, waits_for=50), 2, num_workers=2, persistent_workers=True) as loader:
        list(itertools.islice(loader, 13))
        assert len(list(loader)) == 40
    (warning,) = logged(caplog)
    assert "later batches now differ from torch's" in warning


class Counting(Uneven):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index)


class Steered(Uneven):
    def __init__(self, folder):
        super().__init__(folder)
        self.scale = torch.ones(1).share_memory_()


class SteeredFromElsewhere(Uneven):
    def __init__(self, folder):
        super().__init__(folder)
        ELSEWHERE.scale = FORK.RawValue("i", 1)

    def __getitem__(self, index):
        return super().__getitem__(index), ELSEWHERE.scale.value


class CountingInItsClass(Uneven):
    calls = 0

    def __getitem__(self, index):
        CountingInItsClass.calls += 1
        return super().__getitem__(index)


class Scribbling(Uneven):
    def __init__(self, folder):
        super().__init__(folder)
        self.rows = np.zeros((80, 100))

    def __getitem__(self, index):
        self.rows[index] += 1
        return super().__getitem__(index)


class OddlyRandom(Uneven):
    def __init__(self, folder):
        super().__init__(folder)
        self.generator = type("Own", (random.Random,), {})()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(Uneven, {"prefetch_factor": 2}), (Uneven, {"sampler": "own"})],
        *[(kind, {}) for kind in (Counting, CountingInItsClass, OddlyRandom, Steered, SteeredFromElsewhere)],
        (Scribbling, {"persistent_workers": True}),
    ],
)
def test_otherwise_it_stays_at_torchs_depth(kind, options, tmp_path):
    options = {"sampler": (index for index in range(80))} if "sampler" in options else options
    try:
        with DataLoader(kind(tmp_path), 2, num_workers=2, **options) as loader:
            assert len(list(itertools.islice(loader, 13))) == 13
            assert max(filter(datasets.Tries(tmp_path).count, range(80))) < 2 * (13 + 4)
    finally:
        ELSEWHERE.scale = None


@every_mode
@pytest.mark.parametrize("at", [1, 12])
def test_a_batch_size_that_changes_in_mid_epoch(mode, at, tmp_path):
    def run(kind, dataset):
        seed_all()
        loader, found = kind(dataset, 2, shuffle=at == 1, **mode), []
        for step, batch in enumerate(itertools.chain(loader, loader)):
            found.append(batch)
            loader.batch_sampler.batch_size = {at: 5, at + 6: 3}.get(step, loader.batch_sampler.batch_size)
        return found

    dataset = Uneven(tmp_path, waits_for=50 if mode and at == 12 else None)
    assert_same(run(DataLoader, dataset), run(TorchLoader, Augmented(80)))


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
