"""The sampler and the dataset are read exactly as far ahead as torch reads them."""

import itertools
import signal
import time

import pytest
import torch
from torch.utils.data import SubsetRandomSampler

from slabloader import DataLoader
from slabloader.loader import runtime
from slabloader.loader.execution.torch_workers import TorchExecutor
from tests.collate.helpers import assert_same
from tests.leaks import wait_until
from tests.loader import datasets
from tests.loader.datasets import Augmented
from tests.loader.helpers import (
    TorchLoader,
    every_mode,
    next_draws,
    seed_all,
    seeded,
    with_and_without_workers,
)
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


class Resized:
    size, lengths = 10, 0

    def __len__(self):
        self.lengths += 1
        return self.size

    def __getitem__(self, index):
        return index


@every_mode
@pytest.mark.parametrize("size", [7, 10, 13])
@pytest.mark.parametrize("has_generator", [False, True])
def test_a_shuffled_dataset_that_is_resized_in_mid_epoch(mode, size, has_generator):
    def run(kind):
        seed_all()
        dataset, found = Resized(), []
        loader = kind(dataset, 1, True, generator=seeded() if has_generator else None, **mode)
        for batch in itertools.chain(loader, loader):
            found.append(batch)
            dataset.size = size
        return found, dataset.lengths, next_draws()

    assert_same(run(DataLoader), run(TorchLoader))


@with_and_without_workers
def test_getitems_is_called_once_for_a_batch_that_fails(workers):
    class Cursor:
        position = 0

        def __getitems__(self, indices):
            self.position += len(indices)
            if indices[0] == 4:
                raise TimeoutError
            return list(range(self.position - len(indices), self.position))

    def run(kind):
        iterator = iter(kind(Cursor(), 4, sampler=range(24), num_workers=workers))
        first = next(iterator)
        with pytest.raises(TimeoutError):
            next(iterator)
        return [first, *iterator]

    assert_same(run(DataLoader), run(TorchLoader))


@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize("kind", [datasets.Troubled, datasets.TroubledTogether])
def test_a_signal_handlers_exception_is_no_bad_sample(policy, kind, tmp_path):
    class Preempted(Exception):
        pass

    def warn(number, frame):
        raise Preempted

    trouble = datasets.Trouble(tmp_path, [7], lambda: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, warn)
    try:
        seed_all()
        iterator = iter(loader := DataLoader(kind(trouble), 4, on_error=policy))
        first = next(iterator)
        with pytest.raises(Preempted):
            next(iterator)
    finally:
        signal.signal(signal.SIGUSR1, before)
    found = [first, *iterator]
    seed_all()
    assert_same(found, list(TorchLoader(Augmented(), 4)))
    assert not loader.bad_samples


class GoesOn:
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position - 1


@with_and_without_workers
@pytest.mark.parametrize("options", [{"on_error": "replace"}, {"seeding": "sample"}], ids=str)
def test_a_sampler_that_goes_on_loses_no_more_to_a_break_than_under_torch(options, workers):
    def run(kind, **options):
        loader = kind(range(10**6), 10, sampler=GoesOn(), num_workers=workers, **options)
        return [list(itertools.islice(loader, 5)) for _ in range(2)]

    assert_same(run(DataLoader, **options), run(TorchLoader))


@pytest.mark.parametrize("seeding", ["torch", "sample"])
@pytest.mark.parametrize("batch_size", [1, 8])
def test_its_replacements_are_earlier_samples_and_the_same_for_any_worker_count(seeding, batch_size):
    def run(workers):
        dataset = datasets.Calls(lambda index: index if index % 5 else None, 10**6)
        options = {"on_error": "replace", "max_bad_fraction": 1, "seeding": seeding, "generator": seeded()}
        loader = DataLoader(dataset, batch_size, sampler=GoesOn(), num_workers=workers, **options)
        return [index for batch in itertools.islice(loader, 200 // batch_size) for index in batch.tolist()]

    found = run(0)
    assert found == run(1) == run(3)
    assert all(index % 5 and index < at + 16 for at, index in enumerate(found))
    assert len(set(found[::5])) > 20


@pytest.mark.parametrize("persistent", [False, True])
def test_discard_prefetched_in_torchs_own_workers(persistent, tmp_path, monkeypatch):
    monkeypatch.setitem(runtime.SCHEDULES, "sample", TorchExecutor)
    files = datasets.Tries(tmp_path)
    dataset = datasets.Calls(lambda index: (index, files.count("version"), files.add("loads"))[:2])
    with by_sample(dataset, 1, shuffle=False, num_workers=2, persistent_workers=persistent) as loader:
        iterator = iter(loader)
        next(iterator)
        assert wait_until(lambda: files.count("loads") == 5)
        files.add("version")
        loader.discard_prefetched()
        assert [[*map(int, batch)] for batch in iterator] == [[index, 1] for index in range(1, 8)]


def test_under_torchs_seeding_a_discarded_batch_is_refused_and_the_next_epoch_is_whole():
    with DataLoader(range(8), 2, num_workers=1, persistent_workers=True) as loader:
        next(iterator := iter(loader))
        loader.discard_prefetched()
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r'discard_prefetched.*seeding="sample"'):
                next(iterator)
        for batch in loader:
            if 7 in batch:  # Nothing is ahead any more.
                loader.discard_prefetched()
        assert torch.cat(list(loader)).tolist() == list(range(8))
