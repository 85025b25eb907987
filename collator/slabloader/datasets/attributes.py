"""Walks a dataset's attributes, to learn when its samples need comparing again and what they draw from.

Nothing here tells whether two datasets are the same: only their samples do.
"""

import itertools
import logging
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from slabloader.datasets._shared import Watch

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_PROGRAM = (type, types.ModuleType, types.FunctionType, logging.Logger)  # these lead to everything else
_MOST_ITEMS = 100  # a longer list or dict is data, of which only the length is watched
_NEAR_VALUES, _WATCHED_VALUES = 40, 500  # looking at one takes a few nanoseconds
_SEARCHED_VALUES = 5000


class Opaque:
    """The walk stays out of these. A cache's own state changes as it is read."""


def watch(dataset: object) -> tuple[Watch, Watch]:
    """Two that notice that an attribute was set: a quick one for the nearest values, and one for them all."""
    containers = list(_containers(dataset, _WATCHED_VALUES))
    totals = itertools.accumulate(1 + len(_values(container)) for container in containers)
    near = max(1, sum(total <= _NEAR_VALUES for total in totals))
    return Watch(containers[:near], _MOST_ITEMS), Watch(containers, _MOST_ITEMS)


def held_generators(dataset: object) -> list[Any]:
    return [
        value
        for container in _containers(dataset, _SEARCHED_VALUES)
        for value in _values(container)
        if issubclass(type(value), _GENERATORS) and not isinstance(value, random.SystemRandom)
    ]


def _containers(root: object, most: int) -> Iterator[Any]:
    """Attribute dicts, dicts and lists, nearest first. No code of the dataset's runs."""
    queue, seen = [root], {id(root)}
    for value in queue:
        if issubclass(type(value), (*_PROGRAM, Opaque)):
            continue
        found = [value] if issubclass(type(value), dict | list | tuple) else []
        if type(value).__dictoffset__:
            try:
                found.append(object.__getattribute__(value, "__dict__"))
            except AttributeError:
                continue
        for container in found:
            if not issubclass(type(container), dict | list | tuple):
                continue
            yield container
            values = _values(container)
            if (most := most - 1 - len(values)) < 0:
                return
            queue.extend(each for each in values if id(each) not in seen)
            seen.update(map(id, values))


def _values(container: Any) -> list[Any]:
    base: Any = next(base for base in (dict, list, tuple) if issubclass(type(container), base))
    if base.__len__(container) > _MOST_ITEMS:
        return []
    return list(dict.values(container) if base is dict else base.__iter__(container))
