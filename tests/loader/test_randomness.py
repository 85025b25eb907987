import functools
import random
import types

import numpy as np
import pytest
import torch

from slabloader.introspect.walk import held_generators
from slabloader.loader.sampling import randomness
from tests.loader.helpers import seed_all


def draws():
    return random.gauss(0, 1), np.random.standard_normal(), float(torch.randn(()))


@pytest.mark.parametrize("warm_up", [0, 1, 700])
def test_a_snapshot_repeats_every_generator_with_its_cached_gaussian(warm_up):
    seed_all()
    for _ in range(warm_up):
        draws()
    generators = randomness.Generators()
    snapshot = generators.snapshot()
    assert snapshot["python"] == randomness._python_by_getter(random._inst)
    assert snapshot["numpy"] == randomness._numpy_by_getter(np.random.mtrand._rand)
    expected = [draws() for _ in range(3)]
    generators.restore(snapshot)
    assert [draws() for _ in range(3)] == expected


def test_the_probes_find_both_generators_in_place(monkeypatch):
    """If one does not, nothing is wrong, but every small batch is several times slower."""
    for getter in ("_python_by_getter", "_numpy_by_getter"):
        monkeypatch.delattr(randomness, getter)
    assert set(randomness.Generators().snapshot()) == set(randomness.GLOBALS)


def test_another_bit_generator_of_numpys():
    stock, generators = np.random.get_bit_generator(), randomness.Generators()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        snapshot, expected = generators.snapshot(), draws()
        generators.restore(snapshot)
        assert draws() == expected
    finally:
        np.random.set_bit_generator(stock)


class Unhashable(type):
    __hash__ = None


class Holder:
    shared = np.random.RandomState(0)


_MODULES_OWN = random.Random(0)


def test_held_generators_are_found_by_paths_and_odd_objects_are_passed_over():
    class Slotted:
        __slots__ = ("empty", "generator")

    def noise():
        return _MODULES_OWN.random()

    dataset = Holder()
    dataset.slotted, dataset.odd = Slotted(), Unhashable("Odd", (), {})()
    dataset.slotted.generator, dataset.step = torch.Generator(), functools.partial(noise)
    dataset.records = [types.SimpleNamespace(owner=dataset) for _ in range(100)]
    dataset.parts = [types.SimpleNamespace(rng=np.random.default_rng()) for _ in range(70)]
    names = {name.partition(" ")[0] for name in held_generators({"d": dataset})}
    parts = {f"d.parts.{at}.rng" for at in range(70)}
    assert names == {"d.shared", "d.slotted.generator", "d.step.func._MODULES_OWN", *parts}
