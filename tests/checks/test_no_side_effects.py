"""The checks run none of a dataset's or a sample's code, and leave the user's classes as they are."""

import collections
import functools

import pytest
import torch
from torch.utils.data import IterableDataset, Subset, get_worker_info

import slabloader

CALLS = collections.Counter()


class Spy(list):
    """Counts what is asked of it, in this process."""

    def __reduce__(self):
        CALLS["reduce"] += 1
        return Spy, (), None, list.__iter__(self)


class SpyTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, *arguments):
        CALLS["torch function"] += 1
        return super().__torch_function__(function, *arguments)


def counted(name, self, *arguments):
    CALLS[name] += 1
    return getattr(list, name)(self, *arguments)


for name in ("__len__", "__iter__", "__getitem__", "__eq__"):
    setattr(Spy, name, functools.partialmethod(lambda self, name, *rest: counted(name, self, *rest), name))


class Spies(IterableDataset):
    def __iter__(self):
        return ((at, Spy([at]), torch.zeros(2).as_subclass(SpyTensor)) for at in range(20))


class Wrapper:
    epoch = 0

    def __init__(self):
        self.inner = Subset(range(4), range(4))

    def __getattr__(self, name):
        CALLS["getattr"] += 1
        return getattr(self.inner, name)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return -self.inner[index]


class Phased(list):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return str(vars(Phased)["epoch"]), self.epoch if get_worker_info() is None else 0


@pytest.mark.parametrize(("make", "workers"), [(Spies, 2), (Wrapper, 0)])
def test_a_program_sees_the_same_calls_with_and_without_them(said, monkeypatch, make, workers):
    def calls(setting):
        monkeypatch.setenv("SLABLOADER_CHECKS", setting)
        CALLS.clear()
        list(slabloader.DataLoader(make(), 2, num_workers=workers, collate_fn=tuple))
        return dict(CALLS)

    assert calls("1") == calls("0")
    assert len(said()) == 1


def test_a_class_whose_epoch_is_checked_stays_as_it_is(said):
    dataset = Phased(range(4))
    with slabloader.DataLoader(dataset, None, num_workers=1, persistent_workers=True) as loader:
        for epoch in range(2):
            dataset.set_epoch(epoch)
            assert [text for text, _ in loader] == ["0"] * 4
