"""A right guess at the next epoch saves its loading, and a wrong one changes nothing."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from tests.collate.helpers import assert_same
from tests.leaks import wait_until
from tests.loader import datasets
from tests.loader.datasets import Augmented, Calls, StatefulSampler, Trouble, Troubled
from tests.loader.helpers import epochs, logged
from tests.sharing.helpers import FORK, ahead, by_sample


@pytest.mark.parametrize("sampler", ["shuffled", "set_epoch"])
def test_the_next_epoch_is_loaded_before_it_is_asked_for(sampler, tmp_path):
    loads, is_open = datasets.Tries(tmp_path), FORK.RawValue("b", True)

    def load(index):
        assert wait_until(lambda: is_open.value)
        loads.add("any")
        return index

    options = {"sampler": DistributedSampler(range(16), 1, 0)} if sampler == "set_epoch" else {}
    loader = ahead(Calls(load, 16), **options)
    for epoch in range(3):
        if options:
            loader.sampler.set_epoch(epoch)
        iterator, is_open.value = iter(loader), epoch == 0
        first, is_open.value = next(iterator), True
        assert sorted(torch.cat([first, *iterator]).tolist()) == list(range(16))
        assert wait_until(lambda epoch=epoch: loads.count("any") == 16 * (epoch + 2))


def test_wrong_guesses_and_abandoned_epochs():
    def run(make):
        loader, found = make(Augmented(), sampler=DistributedSampler(range(40), 2, 1)), []
        for epoch, take, size in [
            (0, 9, 4),
            (7, 9, 4),
            (7, 2, 4),
            (8, 9, 4),
            (9, 9, 6),
            (9, 0, 6),
            (10, 9, 6),
        ]:
            loader.sampler.set_epoch(epoch)
            loader.batch_sampler.batch_size = size
            found += itertools.islice(loader, take)
        return found

    assert_same(run(ahead), run(by_sample))


def test_a_guess_reaches_no_state_count_or_error(tmp_path, caplog):
    trouble = Trouble(tmp_path, [3], lambda: trouble.tries.count(3) == 2 and datasets.fail(), times=2)
    loader, plain = (
        ahead(Troubled(trouble, 16), on_error="skip", max_bad_fraction=1),
        by_sample(Augmented(16)),
    )
    assert_same(list(loader), list(plain))
    assert wait_until(lambda: trouble.tries.count(3) == 2)  # it has failed, as a guess
    assert loader.stats()["batches"] == 4
    (resumed := by_sample(Augmented(16))).load_state_dict(loader.state_dict())
    expected = list(plain)
    assert_same([list(loader), list(resumed)], [expected, expected])
    assert (list(loader.bad_samples), logged(caplog)) == ([], [])


def test_discard_prefetched_drops_what_was_read_before_a_change(tmp_path):
    files = datasets.Tries(tmp_path)
    loader = ahead(Calls(lambda index: [files.count("version"), files.add("loads")][0], 8))
    for version in range(1, 4):
        files.add("version")
        loader.discard_prefetched()
        assert torch.cat(list(loader)).tolist() == [version] * 8
        assert wait_until(lambda version=version: files.count("loads") == 16 * version)


SHARED = {
    "array": lambda: FORK.Array("i", 100),
    "tensor": lambda: torch.zeros(100, dtype=torch.int64).share_memory_(),
    "large tensor": lambda: torch.zeros(3 << 20, dtype=torch.int64).share_memory_(),
    "view of a tensor": lambda: torch.zeros(100, dtype=torch.int64).share_memory_().numpy(),
    "view of an array": lambda: np.frombuffer(FORK.RawArray("q", 100), np.int64),
}


@pytest.mark.parametrize("make", SHARED.values(), ids=SHARED)
@pytest.mark.parametrize("held_by", ["closure", "attribute"])
def test_a_write_to_shared_memory_drops_the_guesses(make, held_by, tmp_path):
    class Labelled(Calls):
        def __getitem__(self, index):
            return self.function(index, self.labels)

    def load(index, labels):
        return [int(labels[77]), loads.add("any")][0]

    labels, loads = make(), datasets.Tries(tmp_path)
    dataset = Calls(lambda index: load(index, labels)) if held_by == "closure" else Labelled(load)
    dataset.labels = labels if held_by == "attribute" else None
    loader = ahead(dataset)
    for epoch in range(2):
        labels[77] = epoch
        assert torch.cat(list(loader)).tolist() == [epoch] * 8
        assert wait_until(lambda epoch=epoch: loads.count("any") == 16 * (epoch + 1))


def test_a_dataset_that_is_told_the_epoch_is_not_loaded_early(tmp_path, caplog):
    class Curriculum(Calls):
        def set_epoch(self, epoch):
            files.add("epochs")

    files = datasets.Tries(tmp_path)
    loader = ahead(dataset := Curriculum(lambda index: files.count("epochs")))
    for epoch in range(1, 4):
        dataset.set_epoch(epoch)
        assert torch.cat(list(loader)).tolist() == [epoch] * 8
    (warning,) = logged(caplog)
    assert "has no effect: the dataset is told the epoch by Curriculum.set_epoch" in warning


def test_a_sampler_that_cannot_be_guessed_is_said_once(caplog):
    expected = epochs(by_sample(Augmented(), sampler=StatefulSampler(True)), 3)
    assert_same(epochs(ahead(Augmented(), sampler=StatefulSampler(True)), 3), expected)
    (warning,) = logged(caplog)
    assert "prefetch_next_epoch has no effect" in warning
