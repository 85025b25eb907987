"""The checksum by which a replay is held against what was delivered."""

import collections
import dataclasses
import datetime
import pathlib

import numpy as np
import PIL.Image
import pytest
import torch

from slabloader.loader.sampling.checksum import checksum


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


def test_it_is_what_stored_states_hold():
    assert checksum([make(1) for make in KINDS.values()]) == 1327357013
