"""A look at the data leaves a loaded state as it was. A loop that has trained and broken off uses it up."""

import gc
import itertools

import pytest
import torch
from torch.optim import optimizer
from torch.utils.data import DistributedSampler

from slabloader import DataLoader
from tests.collate.helpers import assert_same
from tests.loader.datasets import Augmented, StatefulStream
from tests.loader.helpers import every_mode, indices_of, logged, seed_all


def resumed(make=lambda: DataLoader(Augmented(), 4, True)):
    """A loader that has been given a state, the rest of its epoch, and the next epoch."""
    first = make()
    iterator = iter(first)
    next(iterator)
    state, rest, following = first.state_dict(), list(iterator), list(first)
    seed_all(9)
    loader = make()
    loader.load_state_dict(state)
    return loader, rest, following


@every_mode
@pytest.mark.parametrize("kind", [Augmented, StatefulStream])
def test_looks_leave_the_epoch_whole(kind, mode, caplog):
    loader, rest, following = resumed(lambda: DataLoader(kind(), 4, kind is Augmented, **mode))
    with loader:
        assert_same(next(iter(loader)), rest[0])
        assert_same(list(itertools.islice(loader, 2)), rest[:2])
        held = iter(loader)
        next(held)
        assert_same([*loader, *loader], rest + following)
    assert logged(caplog) == []


def test_a_look_after_the_loops_own_iter_and_looks_in_a_loop():
    loader, rest, _ = resumed()
    iterator = iter(loader)
    for _ in range(3):
        next(iter(loader))
    assert_same(list(iterator), rest)


@pytest.mark.parametrize("sign", ["step", "save", "set_epoch"])
def test_a_batch_that_was_trained_on_uses_up_the_state(sign):
    loader, _, _ = resumed(lambda: DataLoader(Augmented(), 4, sampler=DistributedSampler(range(40), 1, 0)))
    hooks = len(optimizer._global_optimizer_post_hooks)
    next(iter(loader))
    {
        "step": torch.optim.SGD([torch.zeros(1)]).step,
        "save": loader.state_dict,
        "set_epoch": lambda: loader.sampler.set_epoch(1),
    }[sign]()
    assert indices_of(loader) == list(loader.sampler)
    assert len(optimizer._global_optimizer_post_hooks) <= hooks


@pytest.mark.parametrize("steps", [1, 5])
def test_a_loop_with_no_optimizer_goes_on_to_its_next_epoch(steps):
    loader, _, _ = resumed(lambda: DataLoader(Augmented(), 4))
    assert [indices_of(itertools.islice(loader, steps))[0] for _ in range(3)] == [4, 0, 0]


def test_a_long_look_works_beside_an_optimizer_and_is_otherwise_unclear(monkeypatch):
    loader, rest, _ = resumed()
    idle = torch.optim.SGD([torch.zeros(1)])
    list(itertools.islice(loader, 5))
    assert_same(list(itertools.islice(loader, 6)), rest[:6])
    del idle
    monkeypatch.setattr(gc, "get_objects", list)  # Other tests may have left optimizers.
    with pytest.raises(RuntimeError, match="took 6 batches from the loaded state"):
        iter(loader)
    loader.state_dict()
    assert len(list(loader)) == 10
