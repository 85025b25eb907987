"""A load that draws random numbers is refused, and one that does not is cached."""

import os
import random
import threading
import uuid

import numpy as np
import pytest
import torch

import slabloader
from slabloader import DataLoader, Images, SharedCache

REFUSED = r"draws random numbers.*transform="
MODULES_OWN = np.random.default_rng(0)


class Computed:
    def __init__(self, function, length=8):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class MakesItsGenerator:
    generator = None

    def __call__(self, index):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random() < 0


def holding(generator, draw):
    steps = [None] * 5000 + [{"generator": generator}]
    return lambda index: draw(steps[-1]["generator"]) < 0


# No outcome of these differs, as with an augmentation that is seldom applied.
DRAWS = {
    "python": lambda: lambda index: random.random() < 0,
    "numpy": lambda: lambda index: np.random.randn() < -100,
    "torch": lambda: lambda index: torch.rand(()).item() < 0,
    "rng": lambda: lambda index: slabloader.rng().random() < 0,
    "seeded for each sample": lambda: lambda index: np.random.seed(index) or np.random.rand() < 0,
    "held python": lambda: holding(random.Random(0), random.Random.random),
    "held numpy": lambda: holding(np.random.RandomState(0), np.random.RandomState.rand),
    "held torch": lambda: holding(torch.Generator(), lambda it: torch.rand((), generator=it).item()),
    "of the module": lambda: lambda index: MODULES_OWN.random() < 0,
    "made on first use": MakesItsGenerator,
    "fresh numpy": lambda: lambda index: np.random.default_rng().random() < 0,
    "fresh python": lambda: lambda index: random.Random().random() < 0,
    "the system's": lambda: lambda index: len(os.urandom(1)),
    "Images": lambda: Images(np.zeros((8, 4, 4), np.uint8), flip=0.5).__getitem__,
}


@pytest.mark.parametrize("seeding", ["torch", "sample"])
@pytest.mark.parametrize("name", DRAWS)
def test_a_load_that_draws_is_refused_and_nothing_is_kept(name, seeding):
    cache = SharedCache(Computed(DRAWS[name]()))
    with pytest.raises(ValueError, match=REFUSED):
        next(iter(DataLoader(cache, seeding=seeding)))
    assert cache.stats()["cached"] == 0


@pytest.mark.parametrize(
    "use",
    [
        lambda cache: list(DataLoader(cache, 2, on_error="skip", max_bad_fraction=1, num_workers=1)),
        lambda cache: list(DataLoader(cache, 2, on_error="replace", max_bad_fraction=1)),
        lambda cache: list(DataLoader(cache, 4, seeding="sample", concurrency=4)),
        lambda cache: cache.fill(0, progress=False),
        lambda cache: cache.fill(2, progress=False),
    ],
)
def test_one_sample_that_draws_is_enough_and_no_policy_hides_it(use):
    with pytest.raises(ValueError, match=f"sample 5 {REFUSED}"):
        use(SharedCache(Computed(lambda index: random.random() if index == 5 else 0.0)))


class DrawsOnFirstUse:
    model = None

    def __call__(self, index):
        self.model = self.model or torch.nn.Linear(1, 1)
        return index


@pytest.mark.parametrize(
    "make",
    [
        DrawsOnFirstUse,
        lambda: lambda index: uuid.uuid4() and index,
        lambda: lambda index: np.random.default_rng(index).random() + random.Random(index).random(),
    ],
)
def test_a_repeatable_load_is_cached_under_a_random_transform(make, caplog):
    cache = SharedCache(dataset := Computed(make()), transform=lambda sample: (sample, random.random()))
    first, second = list(cache), list(cache)
    assert [sample for sample, _ in second] == [dataset[index] for index in range(8)] and first != second
    assert cache.stats()["cached"] == 8 and not caplog.records


@pytest.mark.parametrize(("draws", "cached"), [(1, 20), (1000, 0)])
def test_another_threads_draws_are_not_the_loads(draws, cached, caplog):
    def elsewhere():
        while asked.acquire() and not stopped.is_set():
            next(left, None) is None or random.random()
            answered.release()

    asked, answered, stopped = threading.Semaphore(0), threading.Semaphore(0), threading.Event()
    left, thread = iter(range(draws)), threading.Thread(target=elsewhere)
    thread.start()
    try:
        cache = SharedCache(Computed(lambda index: asked.release() or (answered.acquire() and index), 20))
        assert list(cache) == list(range(20)) and cache.stats()["cached"] == cached
        assert ["other threads draw" in message for message in caplog.messages] == [True] * (not cached)
    finally:
        stopped.set()
        asked.release()
        thread.join()
