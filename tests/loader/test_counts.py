"""A count that a sampler or stream with no state carries between epochs never starts over in silence."""

import json
import random

import pytest
from torch.utils.data import IterableDataset

from slabloader import DataLoader
from tests.loader import zoo
from tests.loader.helpers import indices_of, seed_all

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class Window:
    """Each epoch has the next five indices."""

    start = 0

    def __iter__(self):
        for _ in range(5):
            yield self.start
            self.start += 1
            if self.start == zoo.SIZE:
                self.start = 0


class Tallies:
    """Its numbers do not steer it."""

    def __init__(self):
        self.given = self.at = 0

    def __iter__(self):
        self.at = 0
        for index in random.sample(range(zoo.SIZE), zoo.SIZE):
            self.given += 1
            self.at += 1
            yield index


class TalliesItsShards(IterableDataset):
    shard = given = 0

    def __iter__(self):
        for self.shard in range(2):
            for index in range(5):
                self.given += 1
                yield (5 * self.shard + index,)


def sampled(kind):
    return lambda: DataLoader([*zip(range(zoo.SIZE))], 4, sampler=kind())


def resumed_after_two_epochs(make):
    seed_all()
    with make() as first:
        list(first), list(first)
        state, following = json.loads(json.dumps(first.state_dict())), indices_of(first)
    seed_all()
    (loader := make()).load_state_dict(state)
    return loader, following


@pytest.mark.parametrize(
    ("make", "name", "count"),
    [
        (sampled(zoo.SamplerThatCounts), "passes", 2),
        (sampled(Window), "start", 10),
        (lambda: DataLoader(zoo.CountsItsEpochs(), 4), "passes", 2),
        (lambda: DataLoader(zoo.CountsItsEpochs(counts_at_the_end=True), 4, **PERSISTENT), "passes", 2),
    ],
)
def test_a_lost_count_is_refused_and_the_advice_works(make, name, count):
    loader, _ = resumed_after_two_epochs(make)
    with loader, pytest.raises(RuntimeError, match=f"`{name}`.* set it to {count} "):
        next(iter(loader))
    loader, following = resumed_after_two_epochs(make)
    setattr(loader.dataset if isinstance(loader.dataset, IterableDataset) else loader.sampler, name, count)
    with loader:
        assert indices_of(loader) == following


@pytest.mark.parametrize(
    "make",
    [
        sampled(Tallies),
        lambda: DataLoader(TalliesItsShards(), 4),
        lambda: DataLoader(zoo.CountsItsEpochs(), 4, num_workers=1),  # Each epoch's worker starts over.
    ],
)
def test_other_numbers_do_no_harm(make):
    loader, following = resumed_after_two_epochs(make)
    assert indices_of(loader) == following


def test_a_program_may_set_the_count_in_the_epochs_after_a_resume():
    loader, following = resumed_after_two_epochs(lambda: DataLoader(zoo.CountsItsEpochs(), 4))
    for _ in range(2):
        loader.dataset.passes = 2
        assert indices_of(loader) == following
