"""A new worker shows that its stream, or its dataset's state, is where the old one's was."""

import contextlib
import logging
import os
import signal

import pytest
from torch.utils.data import IterableDataset

import slabloader
from slabloader import DataLoader, WorkerError
from tests.collate.helpers import assert_same
from tests.loader import datasets, zoo
from tests.loader.datasets import Trouble, kill
from tests.loader.helpers import TorchLoader, indices_of, seeded

ADVICE = 'on_worker_death="replace"'


class Inbox(IterableDataset):
    """Each sample is claimed once, by whoever comes first."""

    def __init__(self, folder, dies_at):
        self.folder, self.dies_at = folder, dies_at

    def __iter__(self):
        for number in range(12):
            with contextlib.suppress(FileExistsError):
                (self.folder / str(number)).mkdir()
                yield (kill() if number == self.dies_at else number,)


@pytest.mark.parametrize(("batch_size", "dies_at"), [(4, 0), (4, 3), (4, 6), (12, 11)])
def test_samples_that_the_old_worker_had_claimed_are_missed(batch_size, dies_at, tmp_path):
    found, loader = [], DataLoader(Inbox(tmp_path, dies_at), batch_size, num_workers=1)
    with loader, pytest.raises(WorkerError, match=ADVICE):
        found.extend(loader)
    assert indices_of(found) == list(range(dies_at - dies_at % batch_size))


def test_on_trust_it_goes_on(tmp_path):
    loader = DataLoader(Inbox(tmp_path, 3), 4, num_workers=1, on_worker_death="replace")
    assert indices_of(loader) == list(range(4, 12))


def test_a_plain_stream_survives_a_death_in_its_first_batch(tmp_path):
    def batches(bad):
        stream = datasets.TroubledShuffledStream(Trouble(tmp_path, bad, kill))
        return list(DataLoader(stream, 4, num_workers=1, generator=seeded()))

    expected = batches([])
    assert_same(batches(indices_of(expected)[:1]), expected)


@pytest.mark.parametrize("counts_at_the_end", [False, True])
def test_between_epochs_a_count_is_brought_back_or_missed(counts_at_the_end):
    def make(kind):
        stream = zoo.CountsItsEpochs(counts_at_the_end=counts_at_the_end)
        return kind(stream, 4, num_workers=2, persistent_workers=True)

    def kill_the_first():
        (process, _) = loader._iterator._workers
        os.kill(process.pid, signal.SIGKILL)

    torchs = make(TorchLoader)
    with make(DataLoader) as loader:
        assert indices_of(loader) == indices_of(torchs)
        kill_the_first()
        assert indices_of(loader) == indices_of(torchs)
        kill_the_first()
        for _ in range(2):
            with pytest.raises(WorkerError, match="last epoch gave other samples"):
                next(iter(loader))


class Forgets(zoo.CountsItsLoads):
    def __init__(self, trouble, hides):
        self.trouble, self.hides, self.hidden = trouble, hides, 0

    def __getitem__(self, index):
        self.trouble(index)
        self.hidden += self.hides
        return *super().__getitem__(index), self.hidden


@pytest.mark.parametrize("every", [1, 0])
def test_a_dataset_whose_state_is_not_whole_is_found_out(every, tmp_path):
    def batches(dies_at, hides, **options):
        dataset = Forgets(Trouble(tmp_path, dies_at, kill), hides)
        options |= {"num_workers": 1, "generator": seeded(), "snapshot_every_n_steps": every}
        with DataLoader(dataset, 4, **options) as loader:
            return list(loader)

    assert_same(batches([5, 13], False), batches([], False))
    with pytest.raises(WorkerError, match=ADVICE):
        batches([14], True)
    assert indices_of(batches([15], True, on_worker_death="replace")) == list(range(zoo.SIZE))


@pytest.mark.parametrize("workers", [0, 1])
def test_under_install_no_state_is_taken(workers, tmp_path):
    def state_dict(self):
        (tmp_path / "called").touch()
        return {}

    def spying(kind):
        return type("Spy", (kind,), {"state_dict": state_dict})

    class OnIterator(IterableDataset):
        def __iter__(self):
            return spying(zoo.Items)(range(8))

    slabloader.install()
    try:
        list(TorchLoader(spying(zoo.CountsItsLoads)(), 4, sampler=spying(zoo.GoesOn)(), num_workers=workers))
        list(TorchLoader(spying(datasets.StatefulStream)(), 4, num_workers=workers))
        list(TorchLoader(OnIterator(), 4, sampler=None, num_workers=workers))
    finally:
        slabloader.uninstall()
    assert not (tmp_path / "called").exists()


def test_a_state_that_needs_arguments_is_left_to_its_library(caplog):
    class Library(datasets.StatefulStream):
        def state_dict(self, delivered):
            raise AssertionError

    caplog.set_level(logging.WARNING)
    first, second = DataLoader(Library(), 4), DataLoader(Library(), 4)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert (indices_of(second), caplog.records) == (list(range(4, 23)), [])
