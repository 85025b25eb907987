"""The search for held generators finds what code names, runs none of that code, and has a bounded cost."""

import contextvars
import dataclasses
import functools
import os
import sys
import sysconfig
import types

import numpy as np
import pytest
from torch.utils.data import ConcatDataset

from slabloader import DataLoader
from slabloader.introspect.walk import AttributeWatch, held_generators
from slabloader.loader.sampling.randomness import Generators
from slabloader.loader.sampling.seeds import SampleSeeder, Seeder

DRAWS = {
    "a global": "RNG.random()",
    "a helper": "self.noise()",
    "a function": "noise()",
    "another module": "utils.RNG.random()",
    "a function of another module": "utils.noise()",
    "a class": "Settings.rng.random()",
    "a static method": "Settings.noise()",
}
UTILS = """
import numpy as np
RNG = np.random.default_rng(1)
def noise(): return RNG.random()
"""
DATASET = """
class Settings:
    rng = np.random.default_rng(2)
    @staticmethod
    def noise(): return RNG.random()
class Noisy:
    def __len__(self): return 8
    def noise(self): return RNG.random()
    def __getitem__(self, index): return {}
"""


def imported(folder, name, source, **names):
    vars(module := types.ModuleType(name)).update(names)
    exec(compile(source, os.path.join(folder, f"{name}.py"), "exec"), vars(module))
    return module


@pytest.mark.parametrize("folder", ["/project", sysconfig.get_path("purelib")], ids=["own", "installed"])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_resume_restores_a_generator_that_only_code_names(folder, draw):
    def loader():
        module = imported(
            folder, "data", UTILS + DATASET.format(draw), utils=imported(folder, "utils", UTILS)
        )
        return DataLoader(module.Noisy())

    batches, second = iter(first := loader()), loader()
    for _ in range(4):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches)


@dataclasses.dataclass
class Record:
    label: int


class Loud(list):
    def __len__(self):
        raise SystemExit("A method of the dataset was called.")

    __iter__ = __getitem__ = __len__


def cached(count):
    function = functools.lru_cache(None)(Record)
    list(map(function, range(count)))
    return function


HOLDERS = {
    "records": lambda count: list(map(Record, range(count))),
    "a dict": lambda count: {at: Record(at) for at in range(count)},
    "a subclass": lambda count: Loud(map(Record, range(count))),
    "attributes": lambda count: types.SimpleNamespace(**{f"a{at}": Record(at) for at in range(count)}),
    "a cache": cached,
}


def calls_in(function):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_the_search_does_the_same_work_for_ten_times_the_data(make):
    def work(count):
        roots = {"dataset": types.SimpleNamespace(data=make(count), rng=np.random.default_rng())}
        assert list(held_generators(roots)) == ["dataset.rng (numpy Generator)"]
        return calls_in(lambda: (held_generators(roots), AttributeWatch(roots).has_changed()))

    assert work(20_000) <= work(2_000)


class Subject:
    def __init__(self, shared):
        self.rng, self.shared = np.random.default_rng(), shared

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.rng.random(), self.shared.random()


def test_of_many_parts_only_the_samples_own_is_seeded_and_it_draws_the_same():
    shared = np.random.default_rng()
    dataset = ConcatDataset([Subject(shared) for _ in range(100)])
    generators = Generators(held_generators({"dataset": dataset}))
    one_part, all_parts = SampleSeeder(5, generators.own, dataset), Seeder(5, generators.own)
    context = contextvars.copy_context()  # A seeder also sets the current sample.
    for position, index in enumerate([0, 2, 3, 299, 151, 2]):
        before = generators.snapshot()
        context.run(one_part, position, index)
        sample, after = dataset[index], generators.snapshot()
        assert sum(before[name] != after[name] for name in generators.own) == 2
        context.run(all_parts, position)
        assert sample == dataset[index]


@pytest.mark.parametrize("kind", ["PCG64", "PCG64DXSM", "Philox", "SFC64", "MT19937"])
def test_a_snapshot_follows_every_change_of_a_numpy_generator(kind):
    bits = getattr(np.random, kind)(0)
    generator, states = np.random.Generator(bits), []
    generators = Generators({"it": generator})
    for step in range(40):
        states.append((generators.snapshot(), generator.random(dtype=np.float32)))
        if step % 7 == 6:
            bits.state = getattr(np.random, kind)(step).state
    for snapshot, draw in reversed(states):
        generators.restore(snapshot)
        assert generator.random(dtype=np.float32) == draw
