"""Who races. A setting opens a context that gives an iterable, each pass of which is an epoch."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable

import torch.utils.data

import slabloader
from tools.benchmark import limits, peers
from tools.benchmark.samples import as_tensors


@dataclasses.dataclass(frozen=True)
class Setting:
    label: str
    open: Callable  # takes the workload
    has_workers: bool
    runs_ahead: bool = False  # prepares the next epoch during this one
    seeding: str = "torch"


@dataclasses.dataclass(frozen=True)
class Contender:
    title: str
    kind: str  # "torch", "ours", "peer" or "limit"
    settings: Callable  # from the number of workers
    module: str | None = None
    needs_stack: bool = False

    def missing(self):
        try:
            importlib.import_module(self.module or "torch")
        except ImportError as error:
            return f"{self.title} is left out: {error}. `make benchmark` installs the peers."
        return None


def _loader(kind, dataset, workload, workers, persistent, collate):
    persistent = persistent and workers > 0
    options = {"num_workers": workers, "persistent_workers": persistent, "collate_fn": collate}
    return kind(dataset, workload.batch_size, shuffle=True, **options)


def _in_torch(workload, collate, workers, persistent):
    loader = _loader(torch.utils.data.DataLoader, workload.dataset, workload, workers, persistent, collate)
    return contextlib.nullcontext(loader)


def stock_torch(workload, workers, persistent):
    return _in_torch(workload, workload.collate, workers, persistent)


def torch_with_numpy(workload, workers, persistent):
    return _in_torch(workload, lambda samples: as_tensors(workload.stack(samples)), workers, persistent)


def plug_in(workload, workers, persistent):
    collate = slabloader.Collator(None if workload.pad else workload.collate, pad=workload.pad)
    return _in_torch(workload, collate, workers, persistent)


def drop_in(workload, workers, persistent):
    collate = slabloader.Collator(pad=workload.pad) if workload.pad else workload.collate
    dataset = workload.drop_in_dataset or workload.dataset
    return _loader(slabloader.DataLoader, dataset, workload, workers, persistent, collate)


def seeded_by_sample(workload, workers, persistent):
    loader = drop_in(workload, workers, persistent)
    loader.seeding = "sample"
    return loader


def setting(function, workers, persistent):
    label = f"{workers} workers{', persistent' if workers and persistent else ''}"
    opener = functools.partial(function, workers=workers, persistent=persistent)
    return Setting(label, opener, workers > 0, seeding="sample" if function is seeded_by_sample else "torch")


def _with_and_without(function, persistent):
    return lambda workers: [setting(function, count, persistent) for count in (0, workers)]


def _nodes(workers):
    return [
        Setting(label, functools.partial(peers.nodes, workers=count, method=method), count > 0)
        for label, count, method in (
            ("0 workers", 0, "thread"),
            (f"{workers} threads", workers, "thread"),
            (f"{workers} processes", workers, "process"),
        )
    ]


def _spdl(function):
    return lambda workers: [
        Setting(f"{count} thread{'s' * (count > 1)}", functools.partial(function, threads=count), True, True)
        for count in sorted({1, workers})
    ]


def _grain(workers):
    return [
        Setting(f"{count} workers", functools.partial(peers.grain, workers=count), count > 0, count > 0)
        for count in (0, workers)
    ]


TITLES = {"torch": "torch", "plug-in": "Collator", "drop-in": "DataLoader"}  # as the manual calls them
CONTENDERS = {
    "torch": Contender("stock torch", "torch", _with_and_without(stock_torch, True)),
    "torch-numpy": Contender(
        "torch, NumPy collate", "torch", _with_and_without(torch_with_numpy, True), needs_stack=True
    ),
    "nodes": Contender("torchdata nodes", "peer", _nodes, "torchdata.nodes", True),
    "spdl": Contender("SPDL, threads", "peer", _spdl(peers.spdl_threads), "spdl.pipeline", True),
    "spdl-pool": Contender("SPDL, shared-memory pool", "peer", _spdl(peers.spdl_pool), "spdl.pipeline", True),
    "grain": Contender("Grain", "peer", _grain, "grain", True),
    "plug-in": Contender("plug-in", "ours", _with_and_without(plug_in, True)),
    "drop-in": Contender("drop-in, default arguments", "ours", _with_and_without(drop_in, False)),
    "persistent": Contender("drop-in, persistent", "ours", lambda workers: [setting(drop_in, workers, True)]),
    "limit": Contender("the limit", "limit", lambda _: [Setting("all cores", limits.limit, True)]),
}
