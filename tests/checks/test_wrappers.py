"""A wrapper whose __getitem__ is passed over, and those that lose nothing."""

import pytest
from torch.utils.data import Subset

from tests.loader.helpers import with_and_without_workers


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)


class Negated(Forwarding):
    def __getitem__(self, index):
        return -self.inner[index]


class Mended(Negated):
    __getitems__ = None


class Guarded(Negated):
    def __getattr__(self, name):
        if name[0] == "_":
            raise AttributeError(name)
        return getattr(self.inner, name)


def batched():
    return Subset(range(8), range(8))


@with_and_without_workers
@pytest.mark.parametrize("seeding", ["torch", "sample"])
def test_a_wrapper_that_is_passed_over(warnings_of, workers, seeding):
    (warning,) = warnings_of(Negated(batched()), 4, workers, seeding=seeding)
    assert f"Negated.__getitem__ ({__file__}:" in warning and "__getitems__ = None" in warning


@with_and_without_workers
def test_wrappers_that_lose_nothing(warnings_of, workers):
    for dataset in (Mended(batched()), Guarded(batched()), Negated(range(8))):
        assert warnings_of(dataset, 4, workers, epochs=1) == []
    assert warnings_of(Negated(batched()), None, workers, epochs=1) == []
