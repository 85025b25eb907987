"""Persistent workers keep their copy of the dataset, which set_epoch in the trainer never reaches.

The rule: an object that has a set_epoch keeps a number with "epoch" in its name, the number has changed in
the trainer, and a worker still has the first epoch's. A worker that counts epochs itself no longer has that.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, Sampler

from slabloader.introspect.code import is_library
from slabloader.introspect.stored import attributes_of, member
from slabloader.introspect.walk import held, held_by_path
from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe
from slabloader.loader.config import Config

_MOST_ATTRIBUTES = 256
_CTYPES = ctypes.Array.__mro__[1]  # The base of all its values has no public name.


def _holders(config: Config) -> dict[str, Any]:
    """Returns the objects whose set_epoch is meant for the workers, by their paths."""

    def is_holder(value: Any) -> bool:
        kind = type(value)
        if member(kind, "set_epoch") is None:
            return False
        if issubclass(kind, Sampler):  # Only a stream runs a sampler in its workers.
            return config.is_stream and (kind is DistributedSampler or not is_library(kind.__module__))
        return not is_library(kind.__module__)  # Libraries have their own ways to tell workers.

    roots = config.roots()
    return held_by_path(roots, is_holder) if config.persistent and held(roots, is_holder) else {}


def _epochs(holders: dict[str, Any]) -> dict[str, float]:
    return {
        f"{path}.{name}": float(value)
        for path, holder in holders.items()
        for name, value in (vars(type(holder)) | attributes_of(holder, _MOST_ATTRIBUTES)).items()
        if "epoch" in name.lower() and type(value) in (int, float, np.int64)
    }


def _is_shared(value: Any) -> bool:
    kind = type(value)
    if kind is torch.Tensor:
        return bool(value.is_shared())
    return issubclass(kind, _CTYPES) or str(kind.__module__).startswith("multiprocessing")


def _may_carry_the_epoch(sampler: Any) -> bool:
    """A sampler of the program's own may read the epoch in the trainer, or send it along with each index."""
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    return not is_library(type(inner).__module__)


class _Epochs(Probe):
    _holders: dict[str, Any] | None = None

    def wanted(self, config: Config) -> int:
        return int(config.persistent)

    def look(self, loaded: Loaded) -> dict[str, float] | None:
        if loaded.epoch and self._holders is None:
            self._holders = _holders(self._config)
        return _epochs(self._holders or {}) or None


class StaleEpoch(Check):
    probe = _Epochs
    _holders: dict[str, Any] | None = None

    def begin(self, config: Config, beginning: Beginning) -> None:
        if self._holders is None:
            self._holders = {} if _may_carry_the_epoch(beginning.sampler) else _holders(config)
            self._first = _epochs(self._holders)
        self._latest = _epochs(self._holders)

    def weigh(self, worker: int, evidence: dict[str, float], batch: object) -> str | None:
        stale = [
            path for path, at in evidence.items() if at == self._first.get(path) != self._latest.get(path)
        ]
        if not stale:
            return None
        if held(self._holders or {}, _is_shared):  # The epoch may travel that way too.
            self._first = {}
            return None
        return (
            f"set_epoch does not reach the workers: {stale[0]} has changed in the trainer, but persistent "
            "workers keep their copy from the first epoch. Keep it in shared memory, such as a "
            "multiprocessing.Value, or set persistent_workers=False."
        )
