"""Persistent workers keep their copy of the dataset, which set_epoch in the trainer never reaches.

The code of set_epoch only says which attributes to look at. A warning needs three facts: one has changed in
the trainer, a worker still has the first epoch's value, and that worker has read it.
"""

import collections
import inspect
import itertools
import numbers
import pickle
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe, roots_of
from slabloader.loader.checks.draws import seed_of
from slabloader.loader.checks.mentions import assigned_in, codes_of
from slabloader.loader.checks.watch import Watch
from slabloader.loader.config import Config
from slabloader.loader.sampling.checksum import checksum
from slabloader.loader.sampling.held_generators import held, held_by_path
from slabloader.loader.sampling.randomness import is_own_generator

_MOST_OBJECTS, _MOST_ITEMS, _ITEM_DEPTH = 32, 16, 3  # the trainer looks at these before each epoch
_MAKE_NO_SAMPLE = ("state_dict", "__len__", "__repr__", "__getstate__")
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
    if isinstance(value, np.ndarray):
        return value.base is None or _is_private_array(value.base)
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_shared()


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
        parts = [(f"{path}.{key}", each) for key, each in itertools.islice(items, _MOST_ITEMS)]
    for where, part in parts:
        is_leaf = isinstance(part, torch.Tensor | np.ndarray | np.generic) or inspect.isclass(part)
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
    """A sampler can send it along, as in (index, epoch)."""
    if type(indices) is tuple and indices and type(indices[0]) is bytes:
        if b"torch" in indices[0]:  # a shared tensor can be unpickled only once
            return True
        indices = pickle.loads(indices[0])
    index = indices[0] if type(indices) is list and indices else indices
    return not isinstance(index, numbers.Integral | str | bytes | memoryview | np.ndarray | torch.Tensor)


class _StaleReads(Probe):
    _is_in_the_index: bool | None = None

    def begin(self, epoch: int, is_taken_over: bool) -> None:
        super().begin(epoch, is_taken_over)
        self._told = set[tuple[str, str]]()
        if epoch == 1:
            self._attributes, owners = _attributes(self._config), collections.defaultdict(list)
            for each in self._attributes.values():
                owners[type(each.owner), each.name].append(each.owner)
            self._watches = {key: Watch(key[1], group, _MAKE_NO_SAMPLE) for key, group in owners.items()}

    def look(self, loaded: Loaded) -> dict[tuple[str, str], int] | None:
        if not self._epoch or self._is_in_the_index:
            return None
        values = {
            paths: each.checksum()
            for paths, each in self._attributes.items()
            if paths not in self._told and id(each.owner) in self._watches[type(each.owner), each.name].read
        }
        self._told.update(values)
        if values and self._is_in_the_index is None:
            self._is_in_the_index = not self._config.is_stream and _may_carry_the_epoch(loaded.indices)
        return values if values and not self._is_in_the_index else None


class StaleEpoch(Check):
    """A worker that has the value by shared memory, or counts epochs itself, no longer has the first one."""

    probe = _StaleReads
    _attributes: dict[tuple[str, str], _Attribute] | None = None

    def begin(self, config: Config, beginning: Beginning) -> None:
        is_first = self._attributes is None
        if self._attributes is None:
            self._attributes = _attributes(config)
        self._latest = {paths: each.checksum() for paths, each in self._attributes.items()}
        if is_first:
            self._first = self._latest

    def weigh(self, worker: int, evidence: dict[tuple[str, str], int], batch: Any) -> str | None:
        for paths, value in evidence.items():
            if value == self._first.get(paths) != self._latest.get(paths):
                return (
                    f"{paths[0]}.set_epoch does not reach the workers: {paths[1]} has changed in the "
                    "trainer, but persistent workers keep their copy from the first epoch. Keep it in "
                    "shared memory, such as a multiprocessing.Value, or set persistent_workers=False."
                )
        return None
