"""Persistent workers keep their copy of the dataset, which set_epoch in the trainer never reaches.

The code of set_epoch only says which attributes to look at. A warning needs three facts: one has changed in
the trainer, a worker still has the first epoch's value, and code that workers run names it.
"""

import itertools
import pickletools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from slabloader.introspect.checksum import checksum
from slabloader.introspect.code import codes_of, mentioned_from
from slabloader.introspect.walk import held, held_by_path, is_own_generator
from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe, is_of_multiprocessing, roots_of
from slabloader.loader.checks.columns import is_dense_tensor
from slabloader.loader.checks.draws import seed_of
from slabloader.loader.checks.mentions import assigned_in, mentioned_by_workers
from slabloader.loader.config import Config

_MOST_OBJECTS, _MOST_ITEMS, _ITEM_DEPTH = 32, 16, 3  # the trainer looks at these before each epoch
_MOST_STEPS = 64  # of the pickle of a batch's indices, which show what its first is made of
_COMPOUND = ("TUPLE", "TUPLE2", "TUPLE3", "EMPTY_DICT", "STACK_GLOBAL")
_ABSENT = object()


class _Attribute:
    """One that set_epoch assigns, or else one that it may change in place."""

    def __init__(self, owner: Any, name: str, is_assigned: bool) -> None:
        self.owner, self.name, self._is_assigned = owner, name, is_assigned
        self._items: dict[int, tuple[Any, int]] = {}

    def checksum(self) -> int:
        value = _plain(self.owner, self.name)
        if is_own_generator(value):
            return checksum(seed_of(value))
        if self._is_assigned or _is_private_array(value):
            return checksum(value)
        return self._of_order(value) if type(value) is list else 0

    def _of_order(self, items: list[Any]) -> int:
        """An item counts as it was first seen. What changes inside it may be what no worker reads."""
        some, known = items[:: len(items) // _MOST_ITEMS | 1], self._items
        self._items = {
            id(each): known.get(id(each)) or (each, checksum(each, 0, _ITEM_DEPTH)) for each in some
        }
        return checksum([len(items), *(self._items[id(each)][1] for each in some)])


def _is_private_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.base is None or _is_private_array(value.base)
    return is_dense_tensor(value) and not value.is_shared()


def _is_shared(value: Any) -> bool:
    is_of_ctypes = any(base.__module__ == "_ctypes" for base in type(value).__mro__)
    return is_of_ctypes or is_of_multiprocessing(value) or (is_dense_tensor(value) and value.is_shared())


def _plain(owner: Any, name: str) -> Any:
    """For a name that is no property, so none of the user's code runs."""
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return _ABSENT


def _is_data(kind: type, name: str) -> bool:
    member = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    return type(member) is types.MemberDescriptorType or not hasattr(type(member), "__get__")


def _objects_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    parts = [(path, value)]
    if type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        parts = [
            (f"{path}.{key}", each)
            for key, each in itertools.islice(items, _MOST_ITEMS)
            if type(key) in (str, int)
        ]
    for where, part in parts:
        is_leaf = issubclass(type(part), torch.Tensor | np.ndarray | np.generic | type)
        if type(part).__module__ != "builtins" and not is_leaf and not is_own_generator(part):
            yield where, part


def _within_reach(path: str, holder: Any) -> dict[str, _Attribute]:
    """What its set_epoch names, on it and on the objects and in the methods that those names lead to."""
    objects, names, assigned = {id(holder): (path, holder)}, ["set_epoch"], set[str]()
    places: dict[str, tuple[Any, str]] = {}
    done = set[tuple[int, str]]()
    while pairs := [pair for pair in itertools.product(objects, names) if pair not in done]:
        done.update(pairs)
        for at, name in pairs:
            where, owner = objects[at]
            for code in codes_of(type(owner), name):  # type: ignore[arg-type]
                names += [each for each in code.co_names if each not in names]
                assigned |= assigned_in(code)
            if not name.startswith("__") and _is_data(type(owner), name):
                places[f"{where}.{name}"] = owner, name
                for inner in _objects_in(f"{where}.{name}", _plain(owner, name)):
                    if len(objects) < _MOST_OBJECTS:
                        objects.setdefault(id(inner[1]), inner)
    if any(_is_shared(_plain(*place)) for place in places.values()):
        return {}  # The epoch may well travel that way.
    return {
        where: _Attribute(owner, name, name in assigned)
        for where, (owner, name) in places.items()
        if _plain(owner, name) is not _ABSENT or (owner is holder and name in assigned)
    }


def _attributes(config: Config) -> dict[tuple[str, str], _Attribute]:
    """By the paths of the object that has the set_epoch, and of the attribute."""

    def has_set_epoch(value: Any) -> bool:
        return hasattr(type(value), "set_epoch") and (config.is_stream or Sampler not in type(value).__mro__)

    roots = roots_of(config)
    holders = held_by_path(roots, has_set_epoch) if config.persistent and held(roots, has_set_epoch) else {}
    found = {}
    for path, holder in itertools.islice(holders.items(), _MOST_ITEMS):
        for where, each in _within_reach(path, holder).items():
            found[id(each.owner), each.name] = (path, where), each  # the innermost holder comes last
    return dict(found.values())


def _may_carry_the_epoch(indices: Any) -> bool:
    """A sampler can send it along, as in (index, epoch). To unpickle an index again would run its code."""
    if type(indices) is tuple and indices and type(indices[0]) is bytes:
        steps = itertools.islice(pickletools.genops(indices[0]), _MOST_STEPS)
        return b"numpy" not in indices[0][:_MOST_STEPS] and any(op.name in _COMPOUND for op, _, _ in steps)
    index = indices[0] if type(indices) is list and indices else indices
    return not issubclass(
        type(index), int | np.integer | str | bytes | memoryview | np.ndarray | torch.Tensor
    )


def _is_named_by_workers(config: Config, attribute: _Attribute) -> bool:
    """The __iter__ of a dataset that has indices serves the trainer, as its sampler."""
    kind: Any = type(attribute.owner)
    entries = [
        "__call__",
        "forward",
        *(["__iter__", "__next__"] if config.is_stream else ["__getitem__", "__getitems__"]),
    ]
    unused = [] if config.is_stream else codes_of(kind, "__iter__")
    return attribute.name in mentioned_from(kind, entries) | mentioned_by_workers(roots_of(config), unused)


class _Values(Probe):
    def begin(self, epoch: int, is_taken_over: bool) -> None:
        super().begin(epoch, is_taken_over)
        self._has_told = False
        if epoch == 1:
            self._attributes = _attributes(self._config)

    def look(self, loaded: Loaded) -> dict[tuple[str, str], int] | None:
        if not self._epoch or self._has_told or not self._attributes:
            return None
        self._has_told = True
        if not self._config.is_stream and _may_carry_the_epoch(loaded.indices):
            return None
        return {paths: each.checksum() for paths, each in self._attributes.items()}


class StaleEpoch(Check):
    """A worker that has the value by shared memory, or counts epochs itself, no longer has the first one."""

    probe = _Values
    _attributes: dict[tuple[str, str], _Attribute] | None = None

    def begin(self, config: Config, beginning: Beginning) -> None:
        self._config, is_first = config, self._attributes is None
        if self._attributes is None:
            self._attributes = _attributes(config)
        self._latest = {paths: each.checksum() for paths, each in self._attributes.items()}
        if is_first:
            self._first, self._unread = self._latest, set[tuple[str, str]]()

    def weigh(self, worker: int, evidence: dict[tuple[str, str], int], batch: Any) -> str | None:
        for paths, value in evidence.items():
            if value == self._first.get(paths) != self._latest.get(paths) and paths not in self._unread:
                if not _is_named_by_workers(self._config, (self._attributes or {})[paths]):
                    self._unread.add(paths)
                    continue
                return (
                    f"{paths[0]}.set_epoch does not reach the workers: {paths[1]} has changed in the "
                    "trainer, but persistent workers keep their copy from the first epoch. Keep it in "
                    "shared memory, such as a multiprocessing.Value, or set persistent_workers=False."
                )
        return None
