"""Equal contents give one digest, in any process, and any difference gives another."""

import collections
import dataclasses
import enum
import functools
import io
import logging
import multiprocessing
import os
import random
import re
import sqlite3
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from slabloader import ArrayDataset, Convert, Images, SharedCache, SharedList
from slabloader.introspect.digest import changed_places, digest, survey
from tests.datasets.test_cache import Meta, Pair

SETTING = 0
labels = None  # as a script's training loop would leave it


class Record:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Holder:
    labels: object = None
    file: object = None

    def __getitem__(self, index):
        return self.labels[index] + SETTING

    def __getstate__(self):
        raise AssertionError("the program's own methods are not called")


class Rows(list):
    def __iter__(self):
        raise AssertionError("the program's own methods are not called")


Split = enum.Enum("Split", "TRAIN TEST")


def tagged(value):
    tensor = torch.ones(2).as_subclass(Meta)
    tensor.note = value
    return tensor


def cyclic(value):
    loop = [value]
    loop += [loop, loop, Record(loop)]
    return loop


def layer(value):
    made = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(made.weight, value)
    torch.nn.init.zeros_(made.bias)
    return made


MAKERS = {
    "slots": Record,
    "cycle": cyclic,
    "tensor subclass": tagged,
    "module": layer,
    "list subclass": lambda value: Rows([value]),
    "named tuple": lambda value: Pair(0, value),
    "type of a number": lambda value: [1, 1.0][value],
    "type of a container": lambda value: [[1], (1,)][value],
    "type of an array in a list": lambda value: [np.zeros(2, ["i4", "f4"][value])],
    "shape": lambda value: torch.zeros([(2, 3), (3, 2)][value]),
    "one of many records": lambda value: [(f"{at}.jpg", {"id": value * (at == 777)}) for at in range(2000)],
    "one part many times": lambda value: [[list(range(value, 3000))] * 3000] * 3000,
    "long text": lambda value: "\ud800" * 1000 + str(value),
    "end of a large array": lambda value: np.append(np.zeros(600_000), value),
    "large strided tensor": lambda value: torch.eye(1100).index_fill(0, torch.tensor(1099), value).mT,
    "large bytes": lambda value: bytes(200_000) + bytes([value]),
    "strided array": lambda value: np.array([[0, 1], [value, 3]]).T[::-1],
    "objects in an array": lambda value: np.array([Record(value)]),
    "fields": lambda value: np.array([(value, 0.5)], np.dtype("u1, f8", align=True)),
    "dates": lambda value: np.array([value], "M8[s]"),
    "mask": lambda value: np.ma.array([1, 2], mask=[0, value]),
    "sparse": lambda value: torch.tensor([0, value]).to_sparse(),
    "bfloat16": lambda value: torch.full((2, 2), value, dtype=torch.bfloat16).mT,
    "gradient": lambda value: torch.tensor([float("nan"), value], requires_grad=True),
    "set": lambda value: {"cat", "dog", Path("a"), str(value)},
    "order of a dict": lambda value: dict.fromkeys(["ab", "ba"][value]),
    "deque": lambda value: collections.deque([value]),
    "counter": lambda value: collections.Counter(cat=value),
    "namespace": lambda value: types.SimpleNamespace(size=value),
    "enum": lambda value: list(Split)[value],
    "pattern": lambda value: re.compile(str(value)),
    "bytes in a stream": lambda value: io.BytesIO(bytes([value])),
    "closure": lambda value: lambda: value,
    "code": lambda value: [lambda x: x + 1, lambda x: x + 2][value],
    "partial": lambda value: functools.partial(max, value),
    "cached function": lambda value: functools.cache(lambda: value),
    "library function": lambda value: [np.sin, np.cos][value],
    "bound method": lambda value: [value].__getitem__,
    "picture": lambda value: Image.new("L", (2, 2), value),
    "SharedList": lambda value: SharedList(["a", str(value)]),
    "SharedCache": lambda value: SharedCache([value]),
    "Convert": lambda value: ArrayDataset(Convert(np.ones((2, 2)), dtype="f4", divide=value + 1)),
    "Images": lambda value: Images([f"{value}.png"], size=4, crop="center", cache=True),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_digest_follows_the_contents(name):
    make = MAKERS[name]
    assert digest(Holder(make(0))) == digest(Holder(make(0))) != digest(Holder(make(1)))


def every_kind():
    return digest([make(0) for make in MAKERS.values()]).hex()


def test_another_python_finds_the_same():
    program = "from tests.datasets.test_digest import every_kind; print(every_kind())"
    environment, root = os.environ | {"PYTHONHASHSEED": "12"}, Path(__file__).parents[2]
    found = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=root, text=True)
    assert found.strip() == every_kind()


def test_equal_values_need_not_be_one_object_or_lie_alike():
    row, grid = ["cat" * 3, 1000], np.arange(600_000).reshape(2000, 300)
    assert digest([row, row]) == digest([row, ["".join(["cat"] * 3), int("1000")]])
    assert digest(grid) == digest(np.asfortranarray(grid))
    assert digest(torch.tensor(grid)) == digest(torch.tensor(grid.T.copy()).T)


def test_generators_and_handles_count_as_none(tmp_path):
    generators = [random.Random(), np.random.default_rng(), np.random.RandomState(), torch.Generator()]
    with (tmp_path / "file").open("w") as file:
        connection = sqlite3.connect(":memory:")
        handles = [file, connection, threading.Lock(), threading.local(), logging.getLogger("slabloader")]
        handles += [multiprocessing.Value("i", 3), (each for each in "ab")]
        for each in [*generators, *handles]:
            assert digest(Holder([1], each)) == digest(Holder([1]))
            assert digest(Holder(file=[2, each])) == digest(Holder(file=[2, None]))
            assert digest(Holder(file={os.getpid(): each})) == digest(Holder(file={}))
        assert survey(Holder([Record(each) for each in generators] * 2)).generators == generators
        connection.close()


def test_the_globals_that_the_code_reads_count_and_no_others(monkeypatch):
    before = survey(dataset := Holder([Holder([0])]), "it")
    monkeypatch.setitem(globals(), "labels", [1, 2])
    assert digest(dataset) == before.digest
    monkeypatch.setitem(globals(), "SETTING", 1)
    dataset.labels[0].labels[0] = 1
    places = changed_places(before, after := survey(dataset, "it"))
    assert places == {"it.__getitem__.SETTING", "it.labels[].labels"} and after.digest != before.digest


def test_a_memmap_counts_as_its_file_unless_it_can_be_written(tmp_path):
    np.save(path := tmp_path / "labels.npy", np.zeros(100))
    writable = np.load(path, mmap_mode="r+")
    before = digest(writable)
    writable[50] = 1
    assert digest(writable) != before
    before = digest(read_only := np.load(path, mmap_mode="r"))
    times, writable[60] = path.stat(), 1
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # Only a read of the values would see that.
    assert digest(np.load(path, mmap_mode="r")) == before and digest(read_only[:9]) != digest(read_only[1:10])
    os.utime(path, (0, 0))
    assert digest(read_only) != before


def test_a_tensor_can_still_be_resized():
    digest(tensor := torch.zeros(2))
    assert len(tensor.resize_(1000)) == 1000
