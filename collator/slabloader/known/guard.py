"""The facts that a plan relies on: which code would run, and with which values.

Whatever a planner reads of the program's objects, it reads through a Guard. That declines code which is not
its library's own, whenever it was put there, and can later tell quickly whether anything has changed.

A method's own code names what else it runs, so no list of a library's inner functions is kept here.
"""

import enum
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from slabloader.introspect.code import names_in
from slabloader.known.backend import ABSENT, all_hold, member
from slabloader.known.plan import Declined

_FOLLOWED = frozenset({"torchvision", "timm"})  # What their functions name is looked at in turn.
_LOOKED_INTO = _FOLLOWED | {"torch", "PIL", "numpy", "math", "random", "bisect"}
_NAMED = {
    "slabloader",
    "datasets",
    "transformers",
    "torch_geometric",
}  # Their entries list what must be stock.
_TRUSTED = (_LOOKED_INTO | _NAMED | sys.stdlib_module_names) - {"functools", "unittest"}
_CONSTANTS = (type(None), int, float, str, enum.Enum, type, torch.dtype, np.number)
_MOST_NUMBERS = 16  # in a tensor among a step's arguments

Kernels = Callable[[Any], list[Any]]  # the functions that a library's function dispatches to


def _no_kernels(function: Any) -> list[Any]:
    return []


class Guard:
    def __init__(self) -> None:
        self._items: dict[Any, Any] = {}
        self._members: dict[Any, Any] = {}
        self._containers: dict[Any, Any] = {}
        self._objects: dict[Any, Any] = {}
        self._results: list[Any] = []
        self._followed: set[Any] = set()

    def holds(self) -> bool:
        return all_hold(self._items, self._members, self._containers, self._objects, self._results)

    def include(self, other: "Guard") -> None:
        self._items |= other._items
        self._members |= other._members
        self._containers |= other._containers
        self._objects |= other._objects
        self._results += other._results

    def item(self, table: dict[Any, Any], key: Any) -> Any:
        value = table.get(key, ABSENT)
        self._items[id(table), key] = table, key, value
        return value

    def member(self, kind: type, name: str) -> Any:
        value = member(kind, name)
        self._members[id(kind), name] = kind, name, value
        return value

    def contents(self, container: Any) -> None:
        """Which objects a list or a dict holds."""
        if isinstance(container, dict):
            held = tuple(part for pair in dict.items(container) for part in pair)
        else:
            held = tuple(container)
        self._containers[id(container)] = container, held

    def result(self, function: Callable[[], Any]) -> Any:
        self._results.append((function, value := function()))
        return value

    def state(self, thing: Any) -> dict[str, Any]:
        """Its attributes, if its class reads them in the ordinary way."""
        kind = type(thing)
        if self.member(kind, "__getattribute__") is not object.__getattribute__:
            raise Declined(f"{kind.__name__} has its own __getattribute__")
        state: dict[str, Any] = vars(thing)
        self._objects[id(thing)] = thing, kind, state
        return state

    def attribute(self, thing: Any, name: str) -> Any:
        value = self.item(self.state(thing), name)
        if hasattr(type(self.member(type(thing), name)), "__set__") or value is ABSENT:
            raise Declined(f"`{name}` is not a plain attribute of this {type(thing).__name__}")
        return value

    def arguments(self, step: Any, but: str | None = None) -> None:
        """All attributes of a step, which must be plain values. The one named `but` is the caller's."""
        self.contents(state := self.state(step))
        for name, value in state.items():
            if hasattr(type(member(type(step), name)), "__set__"):
                raise Declined(f"its `{name}` is a property")
            if name != but and not self._is_plain(value):
                raise Declined(
                    "it has a hook" if name.endswith("hooks") else f"its `{name}` is not a plain value"
                )

    def _is_plain(self, value: Any) -> bool:
        if isinstance(value, _CONSTANTS) or (type(value) is set and not value):
            return True
        if isinstance(value, list | dict):
            self.contents(value)
        if isinstance(value, list | tuple | dict):
            return all(map(self._is_plain, value.values() if isinstance(value, dict) else value))
        if type(value) is np.ndarray and value.size <= _MOST_NUMBERS:
            return bool(self.result(lambda: (value.dtype, value.shape, value.tobytes())))
        if type(value) is torch.Tensor and value.is_cpu and value.numel() <= _MOST_NUMBERS:
            return not self.result(lambda: (value.requires_grad, value.dtype, value.tolist()))[0]
        return False

    def inherits(self, thing: Any, base: type, name: str) -> None:
        """That neither a subclass nor the object itself overrides this member of `base`."""
        kind, state = type(thing), self.state(thing)
        if self.member(kind, name) is not member(base, name) or self.item(state, name) is not ABSENT:
            raise Declined(f"this {kind.__name__} has its own {name}")

    def reader(self, dataset: Any, base: type) -> None:
        """That indexing it runs `base`'s own code, and that a loader has no other way to read it."""
        for name in ("__getitem__", "__getitems__", "__getattr__"):
            self.inherits(dataset, base, name)
        self.include(code_of(base, "__getitem__"))
        if self.member(base, "__getitems__") is not ABSENT:
            self.include(code_of(base, "__getitems__"))

    def method(self, kind: type, name: str, kernels: Kernels = _no_kernels) -> None:
        """That it is the library's, and so is all that it names."""
        value = self.member(kind, name)
        _require_own(value, f"{kind.__name__}.{name}", name)
        function = getattr(value, "__func__", value)
        if name == "__call__" or _package_of(function) != "torch":  # Module's other methods serve its hooks.
            self.function(function, kernels, kind)

    def name_in(self, module: types.ModuleType, name: str) -> Any:
        value = self.item(vars(module), name)
        _require_own(value, f"{module.__name__}.{name}", name)
        return value

    def function(self, function: Any, kernels: Kernels = _no_kernels, kind: type | None = None) -> None:
        if type(function) is not types.FunctionType or (function, kind) in self._followed:
            return
        self._followed.add((function, kind))
        # While a batch loads, ours may stand in for the library's.
        if function.__code__.co_name == "_trampoline" or _package_of(function) == "slabloader":
            function = vars(function).get("__wrapped__", function)
        names = names_in(function.__code__)
        if kind is not None:
            for name in names:
                if isinstance(member(kind, name), types.FunctionType | staticmethod):
                    self.method(kind, name, kernels)
        if _package_of(function) in _FOLLOWED:
            for value in (*self._named_by(function, names), *kernels(function)):
                self.function(value, kernels)
            self.function(vars(function).get("__wrapped__"), kernels)

    def _named_by(self, function: types.FunctionType, names: list[str]) -> Iterator[Any]:
        """A name may be a global, or an attribute of a module or of a picture. All of these are tried."""
        modules, scope = [], function.__globals__
        if "open" in names and self.item(scope, "open") is ABSENT:
            self.name_in(sys.modules["builtins"], "open")
        for name in names:
            if name in scope:
                _require_own(value := self.item(scope, name), f"{scope['__name__']}.{name}")
                modules += [value] * _is_looked_into(value)
                yield value
            for kind in (torch.Tensor, getattr(sys.modules.get("PIL.Image"), "Image", object)):
                if callable(member(kind, name)):
                    _require_own(self.member(kind, name), f"{kind.__name__}.{name}", name)
        for module in modules:
            for name in filter(vars(module).__contains__, names):
                value = self.name_in(module, name)
                modules += [value] * (_is_looked_into(value) and value not in modules)
                yield value


def code_of(kind: type, name: str, kernels: Kernels = _no_kernels) -> Guard:
    """`Guard.method`, which takes a millisecond, is done again only once something has been replaced."""
    guard = _codes.get((kind, name))
    if guard is None or not guard.holds():
        guard = Guard()
        guard.method(kind, name, kernels)
        _codes[kind, name] = guard
    return guard


_codes: dict[tuple[type, str], Guard] = {}


def _is_looked_into(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in _LOOKED_INTO


def _package_of(value: Any) -> str:
    """A function's globals tell, since functools.wraps copies its names."""
    if type(value) is types.FunctionType:
        module = value.__globals__.get("__name__")
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    return str(module).partition(".")[0]


def _require_own(value: Any, path: str, name: str | None = None) -> None:
    """With `name`, one of the library's functions must not stand in for another."""
    while isinstance(value, staticmethod | classmethod | types.MethodType):
        value = value.__func__
    if type(value) is _CACHED:
        value = value.__wrapped__
    if not callable(value):
        return
    package, is_function = _package_of(value), type(value) is types.FunctionType
    is_alias = name == "__call__" and package == "torch"  # which Module gives to an inner method
    own_name = getattr(value, "__name__", name)
    is_alias |= str(own_name).startswith("__") and str(name).endswith(str(own_name))  # as Python mangles it
    is_misplaced = not is_alias and name not in (None, own_name)
    if package not in _TRUSTED or is_misplaced:
        raise Declined(f"{path} has been replaced")
    if is_function and "__wrapped__" in vars(value):
        _require_own(value.__wrapped__, path)


_CACHED = type(functools.cache(len))
