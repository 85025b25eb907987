"""A record of each loader that this process has iterated. It outlives the loader, and holds none of it."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch.utils.data

from slabloader import messages
from slabloader.integrations.eligibility import own_iterator
from slabloader.integrations.source_lines import calling_line
from slabloader.loader import hooks
from slabloader.loader.dataloader import DataLoader
from slabloader.torch_internals import StockLoader


@dataclasses.dataclass
class Record:
    loader: str
    source: str
    dataset: str
    takes_options: bool  # The drop-in could stand in its place, which it cannot for a subclass.
    reason: str | None = None
    left_out: str | None = None  # This says which option did not apply to it, and why.
    rank: int | None = None
    stats: hooks.Stats = dataclasses.field(default_factory=hooks.Stats)
    gauge: Callable[[], dict[str, Any] | None] | None = None  # It is set once the loader has run on slabs.
    pid: int = 0  # This process has iterated it.

    def statistics(self) -> dict[str, Any]:
        return (self.gauge and self.gauge()) or self.stats.as_dict(0, False, 0)

    def as_dict(self) -> dict[str, Any]:
        own = {"loader": self.loader, "source": self.source, "accelerated": self.reason is None}
        return {**own, "reason": self.reason, **self.statistics()}


_iterated: list[Record] = []
# A loader may be unhashable, so its id is the key.
_by_loader: dict[int, tuple["weakref.ref[Any]", Record]] = {}
ON_RECORD: list[Callable[[], None]] = []  # These are called when one joins the report.
ON_ITER: list[Callable[[Any, Record], None]] = []  # These are called when one is about to give batches.


def report() -> list[dict[str, Any]]:
    """One dict for each loader that this process has iterated, oldest first.

    - `loader`: the name of its class. A subclass with its own `__iter__` is listed from its construction.
    - `source`: the file and line that made it, or that first iterated it if it is older than `install()`.
    - `accelerated`, `reason`: whether its latest epoch ran on slabs, and why not, or None.
    - The keys of `DataLoader.stats`. On torch's iterator, only batches, epochs and waiting are counted.
    """
    return [record.as_dict() for record in records()]


def records() -> list[Record]:
    pid = os.getpid()
    return [record for record in list(_iterated) if record.pid == pid]


def record_of(loader: Any) -> Record:
    """Its source is where the loader was first seen: at its construction, or else at iter()."""
    reference, record = _by_loader.get(id(loader), (None, None))
    if reference is None or record is None:
        source, is_rebuilt = calling_line(loader)
        dataset = vars(loader).get("dataset")
        source = (is_rebuilt and _source_with(dataset)) or source
        takes_options = type(loader) is torch.utils.data.DataLoader or isinstance(loader, DataLoader)
        record = Record(type(loader).__name__, source, type(dataset).__name__, takes_options)
        # The callback is all C: a Ctrl-C that lands in a Python one is swallowed.
        reference = weakref.ref(loader, functools.partial(_by_loader.pop, id(loader)))
    elif record.pid not in (0, os.getpid()):
        record = Record(record.loader, record.source, record.dataset, record.takes_options)
    _by_loader[id(loader)] = reference, record
    return record


def _source_with(dataset: Any) -> str | None:
    """Finds the loader that a framework is rebuilding, since that is the one that the user can change."""
    for reference, record in reversed(_by_loader.copy().values()):
        if (other := reference()) is not None and vars(other).get("dataset") is dataset:
            return record.source
    return None


def living_loaders() -> list[Any]:
    return [loader for reference, _ in _by_loader.copy().values() if (loader := reference()) is not None]


def note_iteration(loader: Any, reason: str | None = None) -> Record:
    """A reason says why the loader stays on torch. With none, it is on slabs."""
    record = _enter(loader, reason)
    for callback in ON_ITER:
        callback(loader, record)
    return record


def _enter(loader: Any, reason: str | None) -> Record:
    record = record_of(loader)
    record.reason, record.rank = reason, messages.rank()
    if reason is None:
        record.gauge, record.stats = hooks.gauge(loader), hooks.stats_of(loader)
    if not record.pid:
        record.pid = os.getpid()
        _iterated.append(record)
        for callback in ON_RECORD:
            callback()
    return record


class DropInHooks(hooks.Hooks):
    def before_iter(self, loader: Any) -> None:
        note_iteration(loader)


class ConstructionNotice:
    """Stands for the method that torch's __init__ calls last.

    Wrapping __init__ would move its warnings, and Lightning replaces and restores that by itself.
    """

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is not None and id(loader) not in _by_loader and not isinstance(loader, StockLoader):
            record_of(loader)
            if reason := own_iterator(type(loader)):  # Nothing will tell when that is called.
                _enter(loader, reason)
        return self._method.__get__(loader, owner)
