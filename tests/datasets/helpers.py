import contextlib
import os
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import default_collate

from slabloader.known.gather import plan_gather

GUARD = 64


class Field:
    """Stands in for a slab: dirty memory between two guards."""

    def __init__(self, shape, dtype):
        size = int(np.prod(shape)) * dtype.itemsize
        self.memory = torch.full((size + 2 * GUARD,), 0xA5, dtype=torch.uint8)
        self.tensor = self.memory[GUARD : GUARD + size].view(dtype).view(shape)
        self.address = self.memory.data_ptr() + GUARD

    def result(self):
        assert (self.memory[:GUARD] == 0xA5).all() and (self.memory[-GUARD:] == 0xA5).all()
        return self.tensor


def gathered(dataset, indices, threads=2):
    fields = plan_gather(dataset)(np.array(indices, dtype=np.int64), Field, threads)
    if isinstance(fields, dict):
        return {name: field.result() for name, field in fields.items()}
    return [field.result() for field in fields]


def assert_same(ours, theirs):
    """Bit for bit, with the same types all the way down."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    elif isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(_bytes_of(ours), _bytes_of(theirs))
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (
            ours.tolist() == theirs.tolist() if ours.dtype.hasobject else ours.tobytes() == theirs.tobytes()
        )
    else:
        assert ours == theirs


def _bytes_of(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten()).view(torch.uint8)


def assert_gathers_like_torch(dataset, indices):
    ours, theirs = gathered(dataset, indices), default_collate([dataset[i] for i in indices])
    assert_same(ours, theirs)
    assert all(field.is_contiguous() for field in (theirs.values() if isinstance(theirs, dict) else theirs))


class Logged:
    """Ragged samples. Each load leaves a line in a file, whichever process makes it."""

    classes = ("cat", "dog")

    def __init__(self, log, length=40, shift=0, before_load=None):
        self.log, self.length, self.shift, self.before_load = log, length, shift, before_load
        log.touch()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with self.log.open("a") as log:
            log.write(f"{index}\n")
        if self.before_load:
            self.before_load(index)
        return sample(index + self.shift)

    def describe(self, index):
        return f"file {index}"

    def loads(self):
        return sorted(map(int, self.log.read_text().split()))


def sample(index):
    return {
        "image": torch.full((3, 900), float(index)),
        "boxes": np.ones((index % 3, 4)),
        "name": f"n{index}",
    }


def memory_files(pid="self"):
    """The inodes of the dataset memory that a process holds."""
    found = set()
    for path in list(Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path).startswith(("/memfd:slabcache", "/memfd:slablist", "/memfd:slabcolumn")):
                found.add(path.stat().st_ino)
    return found
