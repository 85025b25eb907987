"""The one search through what an object holds. It runs none of the object's code.

It goes breadth first through attributes, slots, containers and closures, and through the globals, modules and
classes that the code of an object's entry points names. It never lists a long container of data, and it ends
after _MOST_OBJECTS, so its cost does not grow with a dataset. What lies beyond that is not found.

Stored states name generators by the paths that this search gives, so the order of its steps must not change.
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
from slabloader.introspect.stored import CONTAINERS, closure_of, container_of, dict_of, items_of
from slabloader.torch_internals import numpy_global_generator, python_global_generator

_MOST_OBJECTS = 5000  # The search runs as each worker starts, so it must end within milliseconds.
# The other limits keep one object from using that up. A longer container counts as data, unless its first
# item leads to what is wanted. So many such first items are looked at.
_MOST_ITEMS = 64
_MOST_ATTRIBUTES, _MOST_SCOPES = 256, 16
# An installed package's code names far more than a program's does, and seldom a generator.
_MOST_IN_PACKAGES, _MOST_FOR_EACH_NAME = 100, 12

_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_ARRAYS = (np.ndarray, torch.Tensor)
_LEAVES = (str, bytes, int, float, type(None), set, range, np.generic, type, types.ModuleType, *_ARRAYS)
# The code of these draws from the global generators or from one that it is given, so it is not followed.
_NOT_FOLLOWED = sys.stdlib_module_names | {"torch", "numpy", "slabloader", "slabwatch"}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL_GENERATORS = (python_global_generator(), numpy_global_generator(), torch.default_generator)

Test = Callable[[Any], bool]
Parts = Iterable[tuple[Any, Any]]  # Each part comes with its name.


def is_own_generator(value: Any) -> bool:
    """Whether it is a generator with a state to keep, and not one of the global three."""
    return type(value) in _GENERATORS and value not in _GLOBAL_GENERATORS


def held_generators(roots: dict[str, Any]) -> dict[str, Any]:
    """Names each generator by the shortest path to it, which is the same in every process."""
    found = held_by_path(roots, is_own_generator) if held(roots, is_own_generator) else {}
    return {
        f"{path} ({type(value).__module__.partition('.')[0]} {type(value).__name__})": value
        for path, value in found.items()
    }


def held(roots: dict[str, Any], is_wanted: Test) -> list[Any]:
    """The wanted objects that the roots lead to. Text, numbers, sets, classes and modules are passed over."""
    return [value for _, value in _Search(_unnamed_attributes, is_wanted, is_wanted).run(roots)]


def held_by_path(roots: dict[str, Any], is_wanted: Test) -> dict[str, Any]:
    """Call this only when there is something to name.

    To read an object's __dict__ slows all later access to its attributes, by a tenth of a quick sample.
    """
    found, uses = {}, collections.Counter[str]()
    for path, value in _Search(_attributes, is_wanted, is_wanted).run(roots):
        # Paths repeat where an attribute hides one of its class, and under keys that have no brief name.
        uses[path] += 1
        found[path if uses[path] == 1 else f"{path}#{uses[path]}"] = value
    return found


def contained(value: Any, is_wanted: Test) -> list[Any]:
    """Searches the value's own data, and nothing that its code names."""
    search = _Search(_unnamed_attributes, is_wanted, is_wanted, follows_code=False)
    return [each for _, each in search.run({"": value})]


class AttributeWatch:
    """Tells within microseconds that an attribute has been added or has got another type.

    So a generator that is made on first use is found after that very batch. Containers are not watched.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        search = _Search(_unnamed_attributes, _has_attributes, is_own_generator)
        holders = [each for _, each in search.run(roots)]
        tables = {id(each): each for each in gc.get_referents(*holders) if _is_small_dict(each)}
        self._watched = [*holders, *tables.values()]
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


def _is_small_dict(value: Any) -> bool:
    return type(value) is dict and len(value) <= _MOST_ATTRIBUTES


@functools.lru_cache(256)
def _is_plain(kind: type) -> bool:
    """Whether its instances hold nothing but attributes, unlike a subclass of list or a cache in C."""
    makers = (vars(base).get("__new__") for base in kind.__mro__)
    return next(each for each in makers if type(each) is types.BuiltinFunctionType) is object.__new__


def _attributes(value: Any) -> Parts:
    return list(itertools.islice(dict.items(dict_of(value)), _MOST_ATTRIBUTES))


def _unnamed_attributes(value: Any) -> Parts:
    """The collector sees either the attributes or, once that has been made, the __dict__."""
    kind: type = type(value)
    if not _is_plain(kind):
        return _attributes(value)
    parts = gc.get_referents(value)
    return enumerate([*parts, *(each for part in parts if _is_small_dict(part) for each in part.values())])


class _Search:
    """It enters a long container only if the first item leads to something that `opens` accepts."""

    def __init__(
        self,
        attributes: Callable[[Any], Parts],
        is_wanted: Test,
        opens: Test | None,
        follows_code: bool = True,
    ) -> None:
        self._attributes, self._is_wanted, self._opens = attributes, is_wanted, opens
        self._follows_code, self._glances_left = follows_code, _MOST_ITEMS
        self._seen: dict[int, Any] = {}  # It keeps each object alive, so that no other gets its id.
        # A glance at a first item skips what the main search has seen, since a record may point back.
        self._outer: dict[int, Any] = {}
        # Wanted arrays take no step, or they could crowd out all else.
        self._arrays: dict[int, tuple[str, Any]] = {}

    def run(self, roots: dict[str, Any]) -> list[tuple[str, Any]]:
        """What only a package names comes last, so that it cannot crowd out the program's own objects."""
        of_packages: list[tuple[str, Any]] = []
        found = list(self._walk(roots.items(), _MOST_OBJECTS, of_packages))
        enough = len(self._seen) + _MOST_IN_PACKAGES
        named = ((f"{path}.{name}", part) for path, each in of_packages for name, part in _globals_of(each))
        for root in itertools.takewhile(lambda _: len(self._seen) < enough, named):
            found += self._walk([root], _MOST_FOR_EACH_NAME, None)
        return [*found, *self._arrays.values()]

    def _walk(self, roots: Parts, most: int, put_off: list[Any] | None) -> Iterator[tuple[str, Any]]:
        """Yields what is wanted among `most` objects. The functions of packages go into `put_off`."""
        seen, outer, queue = self._seen, self._outer, list[tuple[str, Any]]()

        def add(prefix: str, parts: Parts) -> None:
            for name, part in parts if len(queue) < most else ():
                if (kind := type(part)) is str or kind is int or part is None:  # These are most parts.
                    continue
                if id(part) in seen or (id(part) in outer and not is_own_generator(part)):
                    continue
                if _may_hold_more(part):
                    seen[id(part)] = part
                    queue.append((f"{prefix}{_brief(name)}", part))
                    if len(queue) == most:
                        return
                elif self._is_wanted_array(part):
                    self._arrays.setdefault(id(part), (f"{prefix}{_brief(name)}", part))

        add("", roots)
        for path, value in queue:
            try:
                if self._is_wanted(value):
                    yield path, value
                if is_own_generator(value):
                    continue
                if base := container_of(value):
                    add(f"{path}.", self._items(value, base.__len__(value)))
                add(f"{path}.", self._parts(value))
                if type(value) is types.FunctionType and self._follows_code:
                    if put_off is not None and is_library_code(value.__code__):
                        put_off.append((path, value))
                    else:
                        add(f"{path}.", _globals_of(value))
            except Exception as error:  # The object is too odd to look into.
                if is_from_a_handler(error):
                    raise

    def _items(self, value: Any, length: int) -> Parts:
        most = _MOST_OBJECTS
        if length > _MOST_ITEMS and not self._leads_on(first := next(iter(items_of(value)))[1]):
            most = _MOST_ATTRIBUTES if self._is_wanted_array(first) else 0
        return list(itertools.islice(items_of(value), most))

    def _is_wanted_array(self, value: Any) -> bool:
        return issubclass(type(value), _ARRAYS) and self._is_wanted(value)

    def _leads_on(self, item: Any) -> bool:
        if self._opens is None or not self._glances_left or not _may_hold_more(item):
            return False
        glance = _Search(self._attributes, self._opens, None, self._follows_code)
        glance._outer, self._glances_left = self._seen, self._glances_left - 1
        return any(glance._walk([("", item)], _MOST_ITEMS, []))

    def _parts(self, value: Any) -> Parts:
        kind: Any = type(value)
        if self._follows_code:
            yield from _parts_of_callable(value)
        if kind.__module__ != "builtins" and kind not in CONTAINERS:
            yield from self._attributes(value) if kind.__dictoffset__ else ()
            for name, part in _parts_of_class(kind):
                if type(part) is types.MemberDescriptorType:
                    yield name, _in_slot(part, value)
                elif self._follows_code:
                    yield name, part


def _may_hold_more(value: Any) -> bool:
    return bool(value) if type(value) in CONTAINERS else not issubclass(type(value), _LEAVES)


def _brief(key: Any) -> Any:
    return key if isinstance(key, str | int) else type(key).__name__  # A repr may hold an address.


def _in_slot(slot: types.MemberDescriptorType, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:  # It is empty.
        return None


def _parts_of_callable(value: Any) -> Parts:
    if (kind := type(value)) is types.FunctionType:
        return [*closure_of(value), *enumerate(value.__defaults__ or ())]
    if kind in (types.MethodType, types.BuiltinMethodType):
        return ("__self__", value.__self__), ("__func__", getattr(value, "__func__", None))
    if kind is functools.partial:
        return ("func", value.func), *enumerate(value.args), *value.keywords.items()
    return ()


def _globals_of(function: Any) -> Parts:
    """Yields those that it names. In a module or a class among them, it may mean any of its names too."""
    names = _names_in(function)
    scopes, opened = [("", function.__globals__)], set[int]()
    for prefix, scope in scopes:
        for name in filter(scope.__contains__, names):
            if not issubclass(kind := type(value := scope.get(name)), types.ModuleType | type):
                yield prefix + name, value.__func__ if kind in (staticmethod, classmethod) else value
            elif id(value) not in opened and len(scopes) < _MOST_SCOPES:
                opened.add(id(value))
                inner = object.__getattribute__(value, "__dict__")
                module = inner.get("__module__" if issubclass(kind, type) else "__name__", "builtins")
                if _is_followed(module):
                    scopes.append((f"{prefix}{name}.", inner))


def _is_followed(module: Any) -> bool:
    return type(module) is not str or module.partition(".")[0] not in _NOT_FOLLOWED


def _names_in(function: Any) -> list[str]:
    code = function.__code__
    is_followed = not is_library_code(code) or _is_followed(function.__globals__.get("__name__"))
    return names_in(code) if is_followed else []


@functools.lru_cache(256)
def _parts_of_class(kind: type) -> Parts:
    """Its own generators and slots, and all of its members that its entry points name."""
    members = {name: part for base in reversed(kind.__mro__[:-1]) for name, part in vars(base).items()}
    names = [*_ENTRY_POINTS]
    names += [name for name, part in members.items() if type(part) is types.MemberDescriptorType]
    names += [name for name, part in members.items() if is_own_generator(part)]
    room = _MOST_FOR_EACH_NAME
    for name in names:
        function = members.get(name)
        function = function.fget if type(function) is property else function
        if type(function) is types.FunctionType and (room or not is_library_code(function.__code__)):
            new = [each for each in _names_in(function) if each in members and each not in names]
            if is_library_code(function.__code__):
                room -= len(new := new[:room])
            names += new
    return [(name, members[name]) for name in names if name in members]
