"""Code that reaches into torch's iterator gets torch's results under install(), or else an error."""

import itertools
import queue

import pytest
import torch

import slabloader
from tests.loader.helpers import TorchLoader, with_and_without_workers


def skips_in_the_sampler(loader):
    iterator = iter(loader)
    next(iterator._sampler_iter)
    return list(iterator)


def replaces_the_sampler(loader):
    iterator = iter(loader)
    iterator._sampler_iter = itertools.islice(iterator._sampler_iter, 2, None)
    return list(iterator)


def skips_an_index(loader):
    iterator = iter(loader)
    iterator._next_index()
    return list(iterator)


class Monitor:
    def __init__(self, loader):
        self.iterator = iter(loader)

    def run(self):
        return [self.iterator._tasks_outstanding, *self.iterator]


class WithItsOwnQueue:
    def __init__(self, loader):
        self._data_queue = queue.SimpleQueue()
        self._data_queue.put(list(loader))

    def run(self):
        return self._data_queue.get()


@pytest.mark.parametrize(
    ("use", "workers", "reason"),
    [
        (skips_in_the_sampler, 0, f"skips_in_the_sampler in {__file__} uses _sampler_iter"),
        (replaces_the_sampler, 1, f"replaces_the_sampler in {__file__} uses _sampler_iter"),
        (skips_an_index, 1, f"skips_an_index in {__file__} uses _next_index"),
        (skips_an_index, 0, None),
        (lambda loader: Monitor(loader).run(), 1, f"run in {__file__} uses _tasks_outstanding"),
        (lambda loader: WithItsOwnQueue(loader).run(), 1, None),
    ],
    ids=["sampler read", "sampler replaced", "index", "index, no workers", "other method", "own attribute"],
)
def test_the_result_is_torchs(use, workers, reason):
    expected = use(TorchLoader(range(12), 2, num_workers=workers))
    slabloader.install()
    try:
        found = use(TorchLoader(range(12), 2, num_workers=workers))
    finally:
        slabloader.uninstall()
    torch.testing.assert_close(found, expected)
    assert slabloader.report()[-1]["reason"] == (reason and f"{reason}, a private part of torch's iterator")


@with_and_without_workers
def test_our_iterator_refuses_what_it_would_ignore(workers):
    iterator = iter(slabloader.DataLoader(range(4), 2, num_workers=workers))
    assert not hasattr(iterator, "_data_queue")
    with pytest.raises(AttributeError, match=r"_sampler_iter is a private part .* Use torch's DataLoader"):
        iterator._sampler_iter = iter([[3]])
    assert [batch.tolist() for batch in iterator] == [[0, 1], [2, 3]]
