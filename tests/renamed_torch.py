"""Gives torch's private names new ones, as a release might, and then checks the loader on that torch.

    python -m tests.renamed_torch PATH[,PATH...] ...

Each argument is one torch, in a fork of its own. A name is deleted where it stood, and torch's own code is
rewritten to use the new one, so that stock torch still works and is the oracle.
"""

import collections
import ctypes
import gc
import itertools
import logging
import multiprocessing
import operator
import os
import sys
import tempfile
import traceback
import types
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

Pair = collections.namedtuple("Pair", "row noise")
TORCH = os.path.dirname(torch.__file__) + os.sep


def _rewritten(code, new):
    def each(items):
        return tuple(
            _rewritten(item, new)
            if type(item) is types.CodeType
            else new.get(item, item)
            if type(item) is str
            else item
            for item in items
        )

    names = {field: each(getattr(code, field)) for field in ("co_names", "co_varnames", "co_consts")}
    return code.replace(**names) if any(names[field] != getattr(code, field) for field in names) else code


def _namespaces(owner):
    """The dictionaries themselves, since a compiled class refuses delattr."""
    if not isinstance(owner, type):
        return [getattr(owner, "__dict__", {})]
    return [gc.get_referents(vars(kind))[0] for kind in (*owner.__mro__, *type.__subclasses__(owner))]


def rename(paths):
    places = [path.rpartition(".") for path in paths]
    owners = [(operator.attrgetter(owner)(torch), name) for owner, _, name in places]
    new = {name: f"renamed_{name}" for _, name in owners}
    # Torch shares a name between its classes and modules, so all that load data follow.
    loading = [module for name, module in sys.modules.items() if name.startswith("torch.utils.data")]
    kinds = [each for module in loading for each in vars(module).values() if isinstance(each, type)]
    others = [*loading, *(kind for kind in kinds if kind.__module__.startswith("torch.utils.data"))]
    others.append(torch.TypedStorage)
    for owner, name in (*owners, *itertools.product(others, new)):
        for namespace in (each for each in _namespaces(owner) if name in each):
            moved = namespace[new[name]] = namespace.pop(name)
            if type(moved) is types.FunctionType:
                moved.__qualname__ = moved.__qualname__.replace(name, new[name])  # for pickle
            if isinstance(owner, type):
                ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    ctypes.pythonapi.PyType_ClearCache()
    for shared in ("pin_memory", "_cdata"):  # with a public argument and with storages, which alone are used
        new.pop(shared, None)
    parts = "utils/data/", "multiprocessing/", "storage.py", "autograd/profiler.py", "_tensor.py"
    users = tuple(TORCH + part for part in parts)
    for each in gc.get_objects():
        if type(each) is types.FunctionType and each.__code__.co_filename.startswith(users):
            each.__code__ = _rewritten(each.__code__, new)
    assert not any(hasattr(owner, name) for owner, name in owners)


class Rows:
    def __init__(self):
        self.shared = torch.arange(8).share_memory_()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        pair = Pair(torch.full((20_000,), index), np.random.rand(2))
        return {"pair": pair, "text": str(index), "numbers": (index, index / 2, np.float32(index))}


class Shares(IterableDataset):
    def __len__(self):
        return 8

    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, 8, info.num_workers))


class Shared(Rows):
    def __getitem__(self, index):
        return self.shared


def two_epochs(kind, dataset, batch_size=2, **options):
    np.random.seed(0)
    loader = kind(dataset, batch_size, generator=torch.Generator().manual_seed(1 << 40), **options)
    return [len(loader), list(loader), list(loader)]


def check(paths, log):
    rename(paths)
    logging.getLogger("slabloader").addHandler(logging.FileHandler(log))  # which workers inherit
    import slabloader
    from slabloader.torch_internals import pin_in_torch
    from tests.collate.helpers import assert_same

    workers = {"num_workers": 2, "persistent_workers": True, "timeout": 30}
    cases = [(Rows(), {"shuffle": True}), (Rows(), workers), (Shares(), workers)]
    cases.append((Shared(), {**workers, "batch_size": None}))
    expected = [two_epochs(DataLoader, dataset, **options) for dataset, options in cases]
    for (dataset, options), batches in zip(cases, expected, strict=True):
        assert_same(two_epochs(slabloader.DataLoader, dataset, **options), batches)
    assert_same(two_epochs(DataLoader, Rows(), collate_fn=slabloader.Collator(), **workers), expected[1])
    (padded,) = slabloader.DataLoader(
        [(torch.ones(1),), (torch.ones(2),)], 2, collate_fn=slabloader.Collator(pad={0: 0})
    )
    assert padded[0].tolist() == [[1, 0], [1, 1]]
    pinnable = types.SimpleNamespace(pin_memory=lambda: "pinned")
    assert pin_in_torch({"key": [Pair(pinnable, 1), "text"]}) == {"key": [Pair("pinned", 1), "text"]}
    slabloader.install()
    assert_same(two_epochs(DataLoader, Rows(), **workers), expected[1])
    assert_same(two_epochs(DataLoader, Shares(), **workers), expected[2])
    with torch.overrides.BaseTorchFunctionMode():
        assert type(iter(DataLoader(range(2)))).__module__.startswith("torch.")

    said = Path(log).read_text()
    assert said.count("lacks private names") == 1, said
    assert all(line.startswith(("torch ", "  Without ")) for line in said.splitlines()), said
    assert all(f"torch.{path}" in said for path in paths), said


def _in_a_fork(paths):
    with tempfile.NamedTemporaryFile() as log:
        if not (pid := os.fork()):  # multiprocessing's would not be the main process
            try:
                check(paths, log.name)
                os._exit(0)
            except BaseException:
                print(f"Without {paths}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            finally:
                os._exit(1)
        return os.waitpid(pid, 0)[1]


if __name__ == "__main__":
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork")
    sys.exit(any([_in_a_fork(argument.split(",")) for argument in sys.argv[1:]]))  # noqa: C419
