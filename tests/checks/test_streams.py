"""A stream that takes no share of itself, and those that only look so."""

import itertools
import multiprocessing
import random

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tests.checks.helpers import Stream


@pytest.mark.parametrize("batch_size", [None, 1, 8])
def test_the_same_items_in_every_worker(warnings_of, batch_size):
    def everything(*_):
        return ({"x": torch.full((3,), at, dtype=torch.bfloat16), "name": str(at)} for at in range(16))

    (warning,) = warnings_of(Stream(everything), batch_size, 3)
    assert "Stream.__iter__ (" in warning and "helpers.py:" in warning and "3 times" in warning


def one_odd_pixel(stream, worker, workers):
    for at in range(20):
        image = torch.zeros(100_000, dtype=torch.uint8)
        image[1] = worker
        yield image, at


RIGHT = {
    "sharded": lambda _, worker, workers: range(worker, 80, workers),
    "one value": lambda *_: itertools.repeat(torch.zeros(3), 80),
    "at random": lambda *_: (random.random() for _ in range(40)),
    "a common header": lambda _, worker, workers: [*range(8), *range(100 + worker, 180, workers)],
    "one worker does all": lambda _, worker, workers: range(0 if worker else 80),
    "nearly alike": one_odd_pixel,
}


@pytest.mark.parametrize("read", RIGHT.values(), ids=RIGHT)
def test_streams_that_are_right(warnings_of, read):
    assert warnings_of(Stream(read)) == []


def test_one_worker_needs_no_share(warnings_of):
    assert warnings_of(Stream(lambda *_: range(40)), 4, 1) == []


class Blind(IterableDataset):
    """Unlike Stream, it does not ask for its worker."""

    def __init__(self, read):
        self.read = read

    def __iter__(self):
        return iter(self.read())


WHOLE = {
    "short": lambda: range(10),
    "one batch": lambda: range(3),
    "augmented": lambda: ((at, torch.rand(2)) for at in range(100)),
    "named": lambda: ({"path": f"{at * 7 % 20}.png", "x": random.random()} for at in range(20)),
}


@pytest.mark.parametrize("read", WHOLE.values(), ids=WHOLE)
def test_a_stream_that_never_asks_for_its_worker(warnings_of, read):
    (warning,) = warnings_of(Blind(read), epochs=1)
    assert "Blind.__iter__ (" in warning


NEEDS_NO_SHARE = {
    "constants and labels": lambda: ((1, at % 25, torch.rand(2)) for at in range(100)),
    "one value and a short batch": lambda: [7] * 18,
    "the lines of its own file": lambda: ((at, get_worker_info().id + random.random()) for at in range(20)),
}


@pytest.mark.parametrize("read", NEEDS_NO_SHARE.values(), ids=NEEDS_NO_SHARE)
def test_equal_fields_that_prove_nothing(warnings_of, read):
    assert warnings_of(Blind(read), epochs=1) == []


def test_shares_that_come_from_a_queue(warnings_of):
    queue = multiprocessing.SimpleQueue()
    queue.put("a"), queue.put("b")
    stream = Blind(lambda: ((name, at, random.random()) for name in [queue.get()] for at in range(20)))
    assert warnings_of(stream, epochs=1) == []
    queue.close()
