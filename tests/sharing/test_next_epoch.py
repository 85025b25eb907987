"""A right guess at the next epoch saves its loading, and a wrong one changes nothing."""

import itertools

import pytest
import torch
from torch.utils.data import DistributedSampler

from tests.collate.helpers import assert_same
from tests.leaks import wait_until
from tests.loader import datasets
from tests.loader.datasets import Augmented, Calls, StatefulSampler, Trouble, Troubled
from tests.loader.helpers import epochs, logged
from tests.sharing.helpers import FORK, Loads, ahead, by_sample


@pytest.mark.parametrize("sampler", ["shuffled", "set_epoch"])
def test_the_next_epoch_is_loaded_before_it_is_asked_for(sampler):
    loads, is_open = Loads(16), FORK.RawValue("b", True)

    def load(index):
        assert wait_until(lambda: is_open.value)
        loads(index)
        return index

    options = {"sampler": DistributedSampler(range(16), 1, 0)} if sampler == "set_epoch" else {}
    loader = ahead(Calls(load, 16), **options)
    for epoch in range(3):
        if options:
            loader.sampler.set_epoch(epoch)
        iterator, is_open.value = iter(loader), epoch == 0
        first, is_open.value = next(iterator), True
        assert sorted(torch.cat([first, *iterator]).tolist()) == list(range(16))
        assert wait_until(lambda epoch=epoch: loads.total() == 16 * (epoch + 2))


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


def test_discard_prefetched_drops_what_was_read_before_a_change():
    loads, version = Loads(8), FORK.RawValue("i", 0)
    loader = ahead(Calls(lambda index: [version.value, loads(index)][0], 8))
    for version.value in range(3):
        loader.discard_prefetched()
        assert torch.cat(list(loader)).tolist() == [version.value] * 8
        assert wait_until(lambda: loads.total() == 16 * (version.value + 1))


def test_a_sampler_that_cannot_be_guessed_is_said_once(caplog):
    expected = epochs(by_sample(Augmented(), sampler=StatefulSampler(True)), 3)
    assert_same(epochs(ahead(Augmented(), sampler=StatefulSampler(True)), 3), expected)
    (warning,) = logged(caplog)
    assert "prefetch_next_epoch has no effect" in warning
