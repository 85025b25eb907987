"""The generators that a dataset, a transform or a collate function holds are saved and restored too.

Those of Python, NumPy and torch are found in attributes, slots, closures, lists and dicts, and in the
globals, modules and classes that their code names. The search runs none of that code, and its cost does not
grow with the data. So it ends after 5,000 objects, and 100 more that only an installed package's code names.
It enters a container of over 64 items only if the first item holds a generator.

Many generators are made on first use, so a process that has to restore any first loads one batch and drops
it. If one is still missing then, an error names it.
"""

import collections
import functools
import gc
import itertools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from slabloader.errors import is_from_a_handler
from slabloader.introspect.code import is_library_code, names_in
from slabloader.torch_internals import numpy_global_generator, python_global_generator

_MOST_OBJECTS = 5000  # the search runs as each worker starts, so it must end within milliseconds
# An installed package's code names far more than a program's does, and seldom a generator.
_MOST_IN_PACKAGES, _MOST_FOR_EACH_NAME, _MOST_METHODS = 100, 12, 12
_MOST_ITEMS = 64  # a longer container is data, unless its first item holds a generator
_MOST_GLANCES = 64  # These are looks at the first item of such a container.
_MOST_ATTRIBUTES, _MOST_SCOPES = 256, 16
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
# The code of these draws from the global generators or from one that it is given, so it is not followed.
_NOT_FOLLOWED = sys.stdlib_module_names | {"torch", "numpy", "slabloader", "slabwatch"}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL_GENERATORS = (python_global_generator(), numpy_global_generator(), torch.default_generator)

Attributes = Callable[[Any], Iterable[tuple[Any, Any]]]


def is_own_generator(value: Any) -> bool:
    """Whether it is a generator with a state to keep, and not one of the global three."""
    return type(value) in _GENERATORS and value not in _GLOBAL_GENERATORS


def held_generators(roots: dict[str, Any]) -> dict[str, Any]:
    """Each by the shortest path to it, which is the same in every process."""
    found = held_by_path(roots, is_own_generator) if held(roots, is_own_generator) else {}
    return {
        f"{path} ({type(value).__module__.partition('.')[0]} {type(value).__name__})": value
        for path, value in found.items()
    }


def held(roots: dict[str, Any], is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The wanted objects that the roots lead to. Text, numbers, arrays and tensors are passed over."""
    return [value for _, value in _Search(_unnamed_attributes, is_wanted, is_wanted).run(roots)]


def held_by_path(roots: dict[str, Any], is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """For when there is something to name.

    To read an object's __dict__ slows all later access to its attributes, by a tenth of a quick sample.
    """
    found, uses = {}, collections.Counter[str]()
    for path, value in _Search(_attributes, is_wanted, is_wanted).run(roots):
        # Paths repeat where an attribute hides one of its class, and under keys that have no brief name.
        uses[path] += 1
        found[path if uses[path] == 1 else f"{path}#{uses[path]}"] = value
    return found


class AttributeWatch:
    """Tells within microseconds that an attribute has been added or has got another type.

    So a generator that is made on first use is found after that very batch. Containers are not watched.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        holders = [
            each for _, each in _Search(_unnamed_attributes, _has_attributes, is_own_generator).run(roots)
        ]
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
    kind: type = type(value)
    return bool(kind.__dictoffset__) and _is_plain(kind)


@functools.lru_cache(256)
def _is_plain(kind: type) -> bool:
    """Whether its instances hold nothing but attributes, unlike a subclass of list or a cache in C."""
    return next(vars(base)["__new__"] for base in kind.__mro__ if _makes_instances(base)) is object.__new__


def _makes_instances(kind: type) -> bool:
    return type(vars(kind).get("__new__")) is types.BuiltinFunctionType


def _attributes(value: Any) -> Iterable[tuple[Any, Any]]:
    return list(itertools.islice(object.__getattribute__(value, "__dict__").items(), _MOST_ATTRIBUTES))


def _unnamed_attributes(value: Any) -> Iterable[tuple[Any, Any]]:
    """The collector sees either the attributes or, once that has been made, the __dict__."""
    kind: type = type(value)
    if not _is_plain(kind):
        return _attributes(value)
    parts = gc.get_referents(value)
    inside = [
        each
        for part in parts
        if type(part) is dict and len(part) <= _MOST_ATTRIBUTES
        for each in part.values()
    ]
    return enumerate([*parts, *inside])


class _Search:
    """It goes breadth first, and enters a long container if the first item leads to what `opens` it."""

    def __init__(
        self, attributes: Attributes, is_wanted: Callable[[Any], bool], opens: Callable[[Any], bool] | None
    ) -> None:
        self._attributes, self._is_wanted, self._opens = attributes, is_wanted, opens
        self._seen: dict[int, Any] = {}  # It keeps each alive, so that no other object gets its id.
        self._outer: dict[int, Any] = {}  # In a glance, the search's own, to which a record may point back.
        self._glances_left = _MOST_GLANCES
        self._functions_of_packages: list[tuple[str, Any]] = []

    def run(self, roots: dict[str, Any]) -> list[tuple[str, Any]]:
        """What only a package names comes last, so that it cannot crowd out the program's own objects."""
        found = list(self._walk(roots.items(), _MOST_OBJECTS, self._functions_of_packages))
        enough = len(self._seen) + _MOST_IN_PACKAGES
        for path, function in self._functions_of_packages:
            for name, part in _globals_of(function):
                if len(self._seen) >= enough:
                    return found
                found += self._walk([(f"{path}.{name}", part)], _MOST_FOR_EACH_NAME, None)
        return found

    def _walk(
        self, roots: Iterable[tuple[str, Any]], most: int, put_off: list[tuple[str, Any]] | None
    ) -> Iterator[tuple[str, Any]]:
        seen, outer, queue = self._seen, self._outer, list[tuple[str, Any]]()

        def add(prefix: str, parts: Iterable[tuple[Any, Any]]) -> None:
            for name, part in parts if len(queue) < most else ():
                is_new = id(part) not in seen and (id(part) not in outer or is_own_generator(part))
                if is_new and _may_hold_one(part):
                    seen[id(part)] = part
                    queue.append((f"{prefix}{_brief(name)}", part))
                    if len(queue) == most:
                        return

        add("", roots)
        for path, value in queue:
            try:
                if self._is_wanted(value):
                    yield path, value
                if is_own_generator(value):
                    continue
                add(f"{path}.", self._items(value))
                add(f"{path}.", _parts(value, self._attributes))
                if type(value) is types.FunctionType:
                    if put_off is not None and is_library_code(value.__code__):
                        put_off.append((path, value))
                    else:
                        add(f"{path}.", _globals_of(value))
            except Exception as error:  # an object too odd to look into
                if is_from_a_handler(error):
                    raise

    def _items(self, value: Any) -> Iterable[tuple[Any, Any]]:
        """They are read by the built-in type's own methods, since a subclass's may load a sample."""
        kind = type(value)
        base: Any = next((each for each in _CONTAINERS if issubclass(kind, each)), None)
        if base is None:
            return ()

        def numbered(most: int) -> list[tuple[Any, Any]]:
            items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
            return list(itertools.islice(items, most))

        if base.__len__(value) > _MOST_ITEMS and not self._leads_on(numbered(1)[0][1]):
            return ()
        return numbered(_MOST_OBJECTS)

    def _leads_on(self, item: Any) -> bool:
        if self._opens is None or not self._glances_left or not _may_hold_one(item):
            return False
        glance = _Search(self._attributes, self._opens, None)
        glance._outer, self._glances_left = self._seen, self._glances_left - 1
        return any(glance._walk([("", item)], _MOST_ITEMS, []))


def _brief(key: Any) -> Any:
    return key if isinstance(key, str | int) else type(key).__name__  # a repr may hold an address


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


def _globals_of(function: Any) -> Iterator[tuple[str, Any]]:
    """Those that it names. In a module or a class among them, it may mean any of its names too."""
    names = _names_in(function)
    scopes, opened = [("", function.__globals__)], set[int]()
    for prefix, scope in scopes:
        for name in filter(scope.__contains__, names):
            if not issubclass(kind := type(value := scope.get(name)), types.ModuleType | type):
                yield prefix + name, value.__func__ if kind in (staticmethod, classmethod) else value
            elif id(value) not in opened and len(scopes) < _MOST_SCOPES:
                opened.add(id(value))
                inner = object.__getattribute__(value, "__dict__")
                if _is_followed(
                    inner.get("__module__" if issubclass(kind, type) else "__name__", "builtins")
                ):
                    scopes.append((f"{prefix}{name}.", inner))


def _is_followed(module: Any) -> bool:
    return type(module) is not str or module.partition(".")[0] not in _NOT_FOLLOWED


def _names_in(function: Any) -> list[str]:
    """The globals and attributes that it mentions."""
    code = function.__code__
    if is_library_code(code) and not _is_followed(function.__globals__.get("__name__")):
        return []
    return names_in(code)


@functools.lru_cache(256)
def _parts_of_class(kind: type) -> Iterable[tuple[str, Any]]:
    """Its own generators and slots, and all that its entry points mention."""
    members = {name: part for base in reversed(kind.__mro__[:-1]) for name, part in vars(base).items()}
    names = [*_ENTRY_POINTS]
    names += [name for name, part in members.items() if type(part) is types.MemberDescriptorType]
    names += [name for name, part in members.items() if is_own_generator(part)]
    room = _MOST_METHODS
    for name in names:
        function = members.get(name)
        function = function.fget if type(function) is property else function
        if type(function) is types.FunctionType and (room or not is_library_code(function.__code__)):
            new = [each for each in _names_in(function) if each in members and each not in names]
            if is_library_code(function.__code__):
                room -= len(new := new[:room])
            names += new
    return [(name, members[name]) for name in names if name in members]
