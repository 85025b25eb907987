"""The one reader of bytecode. What code names tells what it may do, and never that it does."""

import dis
import functools
import inspect
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

_LIBRARIES = sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{os.sep}"

Kind = Literal["global", "load", "store"]
_KINDS: dict[str, Kind] = {
    "LOAD_GLOBAL": "global",
    "LOAD_ATTR": "load",
    "LOAD_METHOD": "load",
    "LOAD_SUPER_ATTR": "load",
    "STORE_ATTR": "store",
    "DELETE_ATTR": "store",
}


class Use(NamedTuple):
    """One instruction that reads a global, or loads or stores an attribute."""

    kind: Kind
    name: str
    is_of_self: bool


def is_library_file(file: str) -> bool:
    """There may be several `site-packages` and `dist-packages`, such as the user's and the system's."""
    return file.startswith(_LIBRARIES) or f"-packages{os.sep}" in file


def is_library_code(code: types.CodeType) -> bool:
    return is_library_file(code.co_filename)


def is_library(module: str | None) -> bool:
    """Whether the module of that name is built in, installed or ours, and so not the program's own."""
    if not module or module in ("__main__", "__mp_main__") or module not in sys.modules:
        return False
    file = vars(sys.modules[module]).get("__file__")
    return not file or is_library_file(file)


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields the code, and then that of the functions inside it."""
    yield code
    for each in code.co_consts:
        if type(each) is types.CodeType:
            yield from with_inner(each)


def names_in(code: types.CodeType) -> list[str]:
    """The globals and attributes that it or a function inside it names. This takes microseconds."""
    names = dict.fromkeys(name for each in with_inner(code) for name in each.co_names)
    return list(filter(str.isidentifier, names))  # Tools that rewrite code add the others.


@functools.lru_cache(1024)
def uses_in(code: types.CodeType) -> tuple[Use, ...]:
    """They come in order, without those of inner functions. This is a hundred times slower than names_in."""
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return tuple(
        Use(_KINDS[step.opname], step.argval, before is not None and _last(before.argval) == "self")
        for before, step in itertools.pairwise([None, *steps])
        if step is not None and step.opname in _KINDS
    )


@functools.lru_cache(256)
def discards_result(code: types.CodeType, offset: int, method: str) -> bool:
    """Whether the call at that offset is a statement of its own, in code that names the method."""
    following = next((step for step in dis.get_instructions(code) if step.offset > offset), None)
    return method in code.co_names and following is not None and following.opname == "POP_TOP"


def _last(loaded: object) -> object:
    """Since Python 3.13, one instruction can load two variables."""
    return loaded[-1] if isinstance(loaded, tuple) and loaded else loaded


@functools.lru_cache(4096)
def codes_of(kind: type, name: str) -> list[types.CodeType]:
    """The code of a method or property, of those that it overrides and calls, and of their inner parts."""
    codes: list[types.CodeType] = []
    for member in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
        if type(member) in (staticmethod, classmethod):
            member = member.__func__
        for function in (member.fget, member.fset) if type(member) is property else (member,):
            if type(function) is types.FunctionType:
                codes += with_inner(getattr(inspect.unwrap(function), "__code__", function.__code__))
        if not any(name in code.co_names for code in codes):
            break
    return codes


def mentioned_from(kind: type, methods: list[str]) -> set[str]:
    """The names in those methods of one class, and in the other methods that they name."""
    names = list(methods)
    for name in names:
        names += {each for code in codes_of(kind, name) for each in code.co_names}.difference(names)
    return set(names)
