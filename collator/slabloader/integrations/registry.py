"""A record of each loader that this process has iterated. It outlives the loader, and holds none of it."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from slabloader import messages
from slabloader.integrations.eligibility import own_iterator
from slabloader.integrations.source_lines import calling_lines, short_source
from slabloader.loader import hooks
from slabloader.torch_internals import StockLoader


@dataclasses.dataclass
class Record:
    loader: str
    source: str
    dataset: str
    number: int = 1  # Loaders that one line makes for different uses have different numbers.
    reason: str | None = None
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # Each option comes with the reason.
    rank: int | None = None
    stats: hooks.Stats = dataclasses.field(default_factory=hooks.Stats)
    gauge: Callable[[], dict[str, Any] | None] | None = None  # It is set once the loader has run on slabs.
    pid: int = 0  # This process has iterated it.

    @property
    def name(self) -> str:
        is_one_of_several = len(_uses.get(self.source, ())) > 1
        return short_source(self.source) + f"#{self.number}" * is_one_of_several

    def is_named(self, name: str) -> bool:
        return is_named(f"{self.source}#{self.number}", name)

    def statistics(self) -> dict[str, Any]:
        return (self.gauge and self.gauge()) or self.stats.as_dict(0, False, 0)

    def as_dict(self) -> dict[str, Any]:
        own = {"loader": self.loader, "source": self.source, "accelerated": self.reason is None}
        return {
            **own,
            "reason": self.reason,
            "name": self.name,
            "left_out": self.left_out,
            **self.statistics(),
        }


def is_named(full: str, name: str) -> bool:
    """`name` may leave out the start of the path, the whole path, or the number."""
    (path, _, line), (file, _, wanted) = full.rpartition(":"), name.rpartition(":")
    is_file = f"{os.sep}{path}".endswith(f"{os.sep}{file}") or os.path.abspath(file) == os.path.abspath(path)
    return wanted in (line, line.partition("#")[0]) and (not file or is_file)


_MOST_USES = 64
_iterated: list[Record] = []
# A loader may be unhashable, so its id is the key.
_by_loader: dict[int, tuple["weakref.ref[Any]", Record]] = {}
_uses: dict[str, list[Any]] = {}  # For each line, these tell apart the loaders that it has made.
# Each takes a loader's record, and gives one of its Stats.observers.
OBSERVERS: dict[str, Callable[[Record], Any]] = {}
ON_RECORD: list[Callable[[], None]] = []  # These are called when one joins the report.
ON_ITER: list[Callable[[Any, Record], None]] = []  # These are called when one is about to give batches.


def report() -> list[dict[str, Any]]:
    """One dict for each loader that this process has iterated, oldest first.

    - `loader`: the name of its class. A subclass with its own `__iter__` is listed from its construction.
    - `source`: the file and line that made it, or that first iterated it if it is older than `install()`.
    - `name`: the source in short, as `--loader` takes it. Loaders that one line makes for different uses end
      in `#1`, `#2` and so on.
    - `left_out`: the options of `install()` that cannot work for it, each with the reason.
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
        lines, is_rebuilt = calling_lines(loader)
        dataset = vars(loader).get("dataset")
        if not is_rebuilt or (origin := _record_with(dataset)) is None:
            source, number = lines[0], _number_of(loader, lines)
        else:
            source, number = origin.source, origin.number
        record = Record(type(loader).__name__, source, type(dataset).__name__, number)
        # The callback is all C: a Ctrl-C that lands in a Python one is swallowed.
        reference = weakref.ref(loader, functools.partial(_by_loader.pop, id(loader)))
    elif record.pid not in (0, os.getpid()):
        record = Record(record.loader, record.source, record.dataset, record.number)
    _by_loader[id(loader)] = reference, record
    return record


def _number_of(loader: Any, lines: list[str]) -> int:
    """A loader that takes the place of one like it, as in each epoch, gets its number.

    One that has yet to be iterated is not being replaced, so another beside it has another use.
    """
    settings = vars(loader)
    use = lines, type(settings.get("dataset")), type(settings.get("sampler")), settings.get("drop_last")
    uses = _uses.setdefault(lines[0], [])
    taken = {
        record.number
        for reference, record in (_by_loader.copy().values() if uses else ())
        if record.source == lines[0] and not record.pid and reference() is not None
    }
    if (
        found := next((at for at, each in enumerate(uses, 1) if each == use and at not in taken), None)
    ) is None:
        uses += [use] * (len(uses) < _MOST_USES)
    return found or len(uses)


def _record_with(dataset: Any) -> Record | None:
    """Finds the loader that a framework is rebuilding, since that is the one that the user can change."""
    for reference, record in reversed(_by_loader.copy().values()):
        if (other := reference()) is not None and vars(other).get("dataset") is dataset:
            return record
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
    for key in OBSERVERS.keys() - record.stats.observers.keys():
        if (observer := OBSERVERS[key](record)) is not None:
            record.stats.observers[key] = observer
    if not record.pid:
        if not _iterated or _iterated[-1].pid != os.getpid():
            hooks.Machine.start_watching()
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
