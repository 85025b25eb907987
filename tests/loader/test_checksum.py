"""The checksum by which a replay is held against what was delivered."""

import collections
import dataclasses
import datetime
import io
import pathlib

import numpy as np
import PIL.Image
import pytest
import torch

from slabloader.introspect.checksum import checksum, evidence
from slabloader.introspect.checksum_v2 import checksum_v2


@dataclasses.dataclass
class Graph:
    nodes: object


@dataclasses.dataclass(slots=True)
class Slotted:
    nodes: object


KINDS = {
    "number": lambda n: n,
    "text": lambda n: [f"{n}\udc80.jpg"],
    "long text": lambda n: str(n) * 100_000,
    "long list": lambda n: [n] * 10_000,
    "tensor": lambda n: torch.tensor([0, n]),
    "large tensor": lambda n: torch.full((64, 3, 64, 64), n),
    "transposed": lambda n: torch.full((4, 2), n, dtype=torch.bfloat16).T,
    "array": lambda n: np.full((3, 2), n).T,
    "objects": lambda n: np.array([None, str(n)], object),
    "scalar": lambda n: np.float32(n),
    "image": lambda n: PIL.Image.new("L", (4, 4), n),
    "mapping": lambda n: collections.UserDict(ids=(n,)),
    "object": lambda n: Graph([torch.tensor(n)]),
    "path": lambda n: pathlib.Path(f"{n}.jpg"),
    "bytearray": lambda n: bytearray([n]),
    "sparse": lambda n: (n * torch.eye(2)).to_sparse(),
    "known by its repr": lambda n: datetime.date(2000, n, 1),
    "slots": lambda n: Slotted(n),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_it_follows_the_values_and_nothing_else(make):
    first, again = make(1), make(1)
    assert checksum(first) == checksum(again) != checksum(make(2))


def test_it_takes_what_it_cannot_read():
    endless = []
    endless.append(endless)
    closed = PIL.Image.new("L", (4, 4))
    closed.close()
    odd = [endless, closed, object(), torch.empty(0), torch.empty(2, device="meta")]
    assert checksum([odd, 1]) != checksum([odd, 2])


def test_it_says_when_it_could_read_nothing():
    assert evidence([object(), None, {}, torch.empty(0), len, np]) is None
    assert evidence([object(), 0]) is not None


def test_it_is_what_stored_states_hold():
    batch = [make(1) for make in KINDS.values()]
    assert checksum_v2(batch) == 1327357013
    assert checksum([batch[:9], batch[9:], torch.arange(100_000), np.arange(5000.0)]) == 717487691


def test_it_runs_none_of_a_samples_code():
    calls = []

    def spying(base):
        def spy(name):
            return lambda *arguments, **options: calls.append((base, name))

        names = "__repr__ __str__ __len__ __iter__ __getitem__ __array__ __int__ values"
        names += " data_ptr" if base is torch.Tensor else " __getattribute__"
        methods = {name: spy(name) for name in names.split()}
        methods |= {"__dict__": property(spy("__dict__")), "__torch_function__": spy("__torch_function__")}
        return type("Spy", (base,), methods)

    def samples(n):
        return [
            *(spying(base)(value) for base, value in [(int, n), (str, n), (list, [n]), (dict, {0: n})]),
            spying(Slotted)(n),
            spying(Graph)(n),
            torch.tensor([n]).as_subclass(spying(torch.Tensor)),
            np.array([n]).view(spying(np.ndarray)),
        ]

    pairs = list(zip(samples(1), samples(2), strict=True))
    calls.clear()
    assert [evidence(one) != evidence(other) for one, other in pairs] == [True] * len(pairs)
    assert calls == []


def test_an_image_that_is_not_decoded_yet_is_known_by_its_file():
    def opened(n):
        PIL.Image.new("L", (64, 64), n).save(file := io.BytesIO(), "PNG")
        return PIL.Image.open(file)

    image = opened(1)
    assert evidence(image) == evidence(opened(1)) != evidence(opened(200))
    assert image.tile, "which decoding empties"
