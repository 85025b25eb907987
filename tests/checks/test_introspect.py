"""What introspect/ reads of objects and code, and that it runs none of the object's own."""

import types

import numpy as np
import pytest
import torch

from slabloader.introspect.checksum import evidence
from slabloader.introspect.code import Use, uses_in
from slabloader.introspect.digest import digest
from slabloader.introspect.walk import contained, held

TABLE = np.zeros(3)


class Disguised:
    def __init__(self, label):
        self.label = label

    @property
    def __dict__(self):
        raise SystemExit("A method of the object was called.")


class Slotted:
    __slots__ = ("empty", "label")

    def __init__(self, label):
        self.label = label

    def __call__(self, other):
        self.label = other.label, TABLE


@pytest.mark.parametrize("kind", [types.SimpleNamespace, Disguised, Slotted])
@pytest.mark.parametrize("read", [evidence, digest])
def test_attributes_count_however_they_are_stored(read, kind):
    assert read(kind(label=1)) == read(kind(label=1)) != read(kind(label=2))


def test_only_the_search_of_a_dataset_follows_code():
    def is_array(value):
        return type(value) in (torch.Tensor, np.ndarray)

    holder = Slotted([own := torch.zeros(2)])
    assert set(map(id, held({"it": holder}, is_array))) == {id(own), id(TABLE)}
    assert list(map(id, contained(holder, is_array))) == [id(own)]


def test_a_long_list_of_arrays_hides_nothing_behind_it():
    deep = [[[[Slotted(0)]]]]
    found = held({"data": [np.zeros(1) for _ in range(6000)], "deep": deep}, lambda _: True)
    assert {Slotted, np.ndarray} <= set(map(type, found)) and len(found) < 300


def test_uses_tell_globals_from_attributes_and_self_from_others():
    expected = Use("load", "label", False), Use("global", "TABLE", False), Use("store", "label", True)
    assert uses_in(Slotted.__call__.__code__) == expected
