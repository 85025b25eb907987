"""Who races. A setting opens a context that gives an iterable, each pass of which is an epoch."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable

import torch.utils.data

import slabloader
from tools.benchmark import peers


@dataclasses.dataclass(frozen=True)
class Setting:
    label: str
    open: Callable  # takes the workload
    has_workers: bool
    runs_ahead: bool = False  # prepares the next epoch during this one


@dataclasses.dataclass(frozen=True)
class Contender:
    title: str
    settings: Callable  # from the number of workers
    module: str | None = None  # which a peer needs

    @property
    def is_peer(self):
        return self.module is not None

    def missing(self):
        try:
            importlib.import_module(self.module or "torch")
        except ImportError as error:
            return f"{self.title} is left out: {error}. `make benchmark` installs the peers."
        return None


def _loader(kind, workload, workers, persistent, collate):
    persistent = persistent and workers > 0
    options = {"num_workers": workers, "persistent_workers": persistent, "collate_fn": collate}
    return kind(workload.dataset, workload.batch_size, shuffle=True, **options)


def _in_torch(workload, collate, workers, persistent):
    loader = _loader(torch.utils.data.DataLoader, workload, workers, persistent, collate)
    return contextlib.nullcontext(loader)


def stock_torch(workload, workers, persistent):
    return _in_torch(workload, workload.collate, workers, persistent)


def plug_in(workload, workers, persistent):
    return _in_torch(workload, slabloader.Collator(workload.collate), workers, persistent)


def drop_in(workload, workers, persistent):
    return _loader(slabloader.DataLoader, workload, workers, persistent, workload.collate)


def setting(function, workers, persistent):
    label = f"{workers} workers{', persistent' if workers and persistent else ''}"
    return Setting(label, functools.partial(function, workers=workers, persistent=persistent), workers > 0)


def _with_and_without(function):
    return lambda workers: [setting(function, count, True) for count in (0, workers)]


def _threads(function, fewest):
    return lambda workers: [
        Setting(f"{count} threads", functools.partial(function, threads=count), count > 0, count > 0)
        for count in sorted({fewest, workers})
    ]


LOADERS = {"torch": stock_torch, "plug-in": plug_in, "drop-in": drop_in}
CONTENDERS = {
    "torch": Contender("torch", _with_and_without(stock_torch)),
    "nodes": Contender("torchdata nodes", _threads(peers.nodes, 0), "torchdata.nodes"),
    "spdl": Contender("SPDL", _threads(peers.spdl, 1), "spdl.pipeline"),
    "grain": Contender("Grain", lambda _: [Setting("0 workers", peers.grain, False)], "grain"),
    "plug-in": Contender("Collator", _with_and_without(plug_in)),
    "drop-in": Contender("DataLoader", _with_and_without(drop_in)),
}
