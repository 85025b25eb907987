"""The generators that a dataset, a transform or a collate function holds are saved and restored too.

Those of Python, NumPy and torch are found in attributes, slots, closures, lists and dicts, and in the globals
that your own functions name. The search ends after 5,000 objects, and enters a container of over 64 items
only if its first item holds a generator.

Many generators are made on first use, so a process that has to restore any first loads one batch and drops
it. If one is still missing then, a warning names it.
"""

import collections
import functools
import gc
import itertools
import math
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slabloader.errors import is_from_a_handler
from slabloader.loader.sampling.randomness import is_own_generator

_MOST_OBJECTS = 5000  # the search runs as each worker starts, so it must end within milliseconds
_MOST_ITEMS = 64  # a longer container is data, unless its first item holds a generator
_MOST_ATTRIBUTES = 256
_SIFTED_AT_ONCE = 4096
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_LEAVES = (
    str,
    bytes,
    int,
    float,
    type(None),
    set,
    range,
    np.ndarray,
    np.generic,
    torch.Tensor,
    type,
    types.ModuleType,
)
_CONTAINERS = (dict, collections.OrderedDict, list, tuple, collections.deque)
_PLAIN_ITERS = (list.__iter__, tuple.__iter__, collections.deque.__iter__)
_LIBRARIES = tuple(
    {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")} | {str(Path(__file__).parents[2])}
)


def held_generators(roots: dict[str, Any]) -> dict[str, Any]:
    """Each by the shortest path to it, which is the same in every process."""
    found = held_by_path(roots, is_own_generator) if held(roots, is_own_generator) else {}
    return {
        f"{path} ({type(value).__module__.partition('.')[0]} {type(value).__name__})": value
        for path, value in found.items()
    }


def unreached_generators(roots: dict[str, Any]) -> list[str]:
    """The paths to those that `held_generators` misses. Its time grows with the data that the roots hold."""
    reached = {id(each) for each in held_generators(roots).values()}

    def is_missed(value: Any) -> bool:
        return is_own_generator(value) and id(value) not in reached

    found = _search(list(roots.items()), {}, math.inf, _unnamed_attributes, is_missed)
    named = found and _search(list(roots.items()), {}, math.inf, _attributes, is_missed)
    return [path for path, _ in named] or [f"{path.partition('.')[0]}.*" for path, _ in found]


def held(roots: dict[str, Any], is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The wanted objects that the roots lead to. Text, numbers, arrays and tensors are passed over."""
    found = _search(list(roots.items()), {}, _MOST_OBJECTS, _unnamed_attributes, is_wanted)
    return [value for _, value in found]


def held_by_path(roots: dict[str, Any], is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """For when there is something to name.

    To read an object's __dict__ slows all later access to its attributes, by a tenth of a quick sample.
    """
    found, uses = {}, collections.Counter[str]()
    for path, value in _search(list(roots.items()), {}, _MOST_OBJECTS, _attributes, is_wanted):
        # Paths repeat where an attribute hides one of its class, and under keys that have no brief name.
        uses[path] += 1
        found[path if uses[path] == 1 else f"{path}#{uses[path]}"] = value
    return found


class AttributeWatch:
    """Tells within microseconds that an attribute has been added or has got another type.

    So a generator that is made on first use is found after that very batch. Containers are not watched.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        holders = held(roots, _has_attributes)
        tables = (each for each in gc.get_referents(*holders) if type(each) is dict)
        self._watched = [
            *holders,
            *{id(each): each for each in tables if len(each) <= _MOST_ATTRIBUTES}.values(),
        ]
        self._types = self._read()
        if len(self._types) > _MOST_OBJECTS:
            self._watched, self._types = [], []

    def _read(self) -> list[type]:
        return list(map(type, gc.get_referents(*self._watched)))

    def has_changed(self) -> bool:
        return self._read() != self._types


def _has_attributes(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return not is_library_code(value.__code__)
    return bool(type(value).__dictoffset__) and not _items(value)


def _attributes(value: Any) -> Iterable[tuple[Any, Any]]:
    return list(object.__getattribute__(value, "__dict__").items())


def _unnamed_attributes(value: Any) -> Iterable[tuple[Any, Any]]:
    """The collector sees either the attributes or, once that has been made, the __dict__."""
    parts = gc.get_referents(value)
    inside = [
        each
        for part in parts
        if type(part) is dict and len(part) <= _MOST_ATTRIBUTES
        for each in part.values()
    ]
    return enumerate([*parts, *inside])


def _search(
    roots: list[tuple[str, Any]], seen: dict[int, Any], most: float, attributes: Any, is_wanted: Any
) -> list[tuple[str, Any]]:
    found, queue, is_a_glance = [], collections.deque(roots), most < _MOST_OBJECTS
    while queue and most:
        path, value = queue.popleft()
        if id(value) in seen or not _may_hold_one(value):
            continue
        seen[id(value)], most = value, most - 1
        try:
            if is_wanted(value):
                found.append((path, value))
                if is_own_generator(value):
                    continue
            items = _items(value)
            if len(items) > _MOST_ITEMS and most == math.inf:
                queue += [(f"{path}.*", part) for part in _sifted(items, seen)]
                items = ()
            elif len(items) > _MOST_ITEMS:
                first = [next(iter(_numbered(items)))]
                if is_a_glance or not _search(first, dict(seen), _MOST_ITEMS, attributes, is_wanted):
                    items = ()
            parts = [*_numbered(items), *_parts(value, attributes)]
            queue += [(f"{path}.{_brief(name)}", part) for name, part in parts if _may_hold_one(part)]
        except Exception as error:  # an object too odd to look into
            if is_from_a_handler(error):
                raise
    return found


def _sifted(items: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """What is worth a search, at any depth, in a long container. Of records, that is one of each class."""
    values, records = iter(items.values() if isinstance(items, dict) else items), set[type](_CONTAINERS)
    while level := list(itertools.islice(values, _SIFTED_AT_ONCE)):
        passed = set()
        while kinds := {kind for kind in set(map(type, level)) if not issubclass(kind, _LEAVES)}:
            opened = []
            for value in [each for each in level if type(each) in kinds]:
                if (at := id(value)) in seen or at in passed:
                    continue
                passed.add(at)
                if (kind := type(value)) not in records:
                    yield value
                    if kind.__module__ != "builtins" and not is_own_generator(value):
                        records.add(kind)
                elif kind not in _CONTAINERS or len(value) <= _MOST_ITEMS:
                    opened.append(value)
                elif isinstance(value, dict) or _may_hold_one(value[0]) or _may_hold_one(value[-1]):
                    yield value  # any other is a row of numbers or words
            level = gc.get_referents(*opened)


def _brief(key: Any) -> Any:
    return key if isinstance(key, str | int) else type(key).__name__  # a repr may hold an address


def _numbered(items: Any) -> Any:
    return items.items() if isinstance(items, dict) else enumerate(items)


def _items(value: Any) -> Any:
    kind = type(value)
    return value if issubclass(kind, dict) or getattr(kind, "__iter__", None) in _PLAIN_ITERS else ()


def _may_hold_one(value: Any) -> bool:
    return bool(value) if type(value) in _CONTAINERS else not issubclass(type(value), _LEAVES)


def _parts(value: Any, attributes: Any) -> Iterator[tuple[Any, Any]]:
    kind: Any = type(value)
    if kind is types.FunctionType:
        yield from _parts_of_function(value)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (("__self__", value.__self__), ("__func__", getattr(value, "__func__", None)))
    elif kind is functools.partial:
        yield from (("func", value.func), *enumerate(value.args), *value.keywords.items())
    if kind.__module__ != "builtins" and kind not in _CONTAINERS:
        yield from attributes(value) if kind.__dictoffset__ else ()
        for name, part in _parts_of_class(kind):
            yield name, _filled(part.__get__, value) if type(part) is types.MemberDescriptorType else part


def _filled(get: Any, *arguments: Any) -> Any:
    """The value of a slot or a cell, or None if it is empty."""
    try:
        return get(*arguments)
    except (AttributeError, ValueError):
        return None


def _parts_of_function(function: Any) -> Iterator[tuple[Any, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, _filled(getattr, cell, "cell_contents")
    yield from enumerate(function.__defaults__ or ())
    yield from ((name, function.__globals__.get(name)) for name in _names_in(function.__code__))


def is_library_code(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARIES)


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and the code of the functions inside it."""
    yield code
    for each in code.co_consts:
        if type(each) is types.CodeType:
            yield from with_inner(each)


def _names_in(code: types.CodeType) -> list[str]:
    """The globals and attributes that it mentions. A library's code is not followed: there is too much."""
    return [] if is_library_code(code) else [name for each in with_inner(code) for name in each.co_names]


@functools.lru_cache(256)
def _parts_of_class(kind: type) -> Iterable[tuple[str, Any]]:
    """Its own generators and slots, and all that its entry points mention."""
    members = {name: part for base in reversed(kind.__mro__[:-1]) for name, part in vars(base).items()}
    names = [*_ENTRY_POINTS]
    names += [name for name, part in members.items() if type(part) is types.MemberDescriptorType]
    names += [name for name, part in members.items() if is_own_generator(part)]
    for name in names:
        function = members.get(name)
        function = function.fget if type(function) is property else function
        if type(function) is types.FunctionType:
            names += [each for each in _names_in(function.__code__) if each in members and each not in names]
    return [(name, members[name]) for name in names if name in members]
