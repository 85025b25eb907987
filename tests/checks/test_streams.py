"""A stream that takes no share of itself, and those that only look so."""

import itertools
import random

import pytest
import torch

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
    "one value and a short batch": lambda *_: [7] * 18,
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
