"""The record of what has been delivered."""

import random

from slabloader.loader.progress import START, Progress

NOTHING = Progress(0, (), 0, 0, 0, (START,))


def test_it_knows_the_undelivered_batches_after_any_order():
    order = random.Random(0).sample(range(50), 50)
    progress = NOTHING
    for count, number in enumerate(order, start=1):
        progress = progress.after(number, 1, 0, None)
        left = sorted(set(range(55)) - set(order[:count]))
        assert (progress.batches, list(map(progress.undelivered, range(len(left))))) == (count, left)


def test_it_does_not_grow_with_the_batches_that_overtake_one():
    progress = NOTHING
    for number in range(1, 1000):
        progress = progress.after(number, 1, 0, None)
    assert (progress.frontier, progress.gaps) == (1000, (0,))
