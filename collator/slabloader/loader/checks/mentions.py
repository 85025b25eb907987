"""The names that the user's code mentions. That says what it may do, and never that it does."""

import dis
import functools
import inspect
import types
from collections.abc import Container
from typing import Any

from slabloader.loader.sampling.held_generators import held, is_library_code, with_inner


@functools.lru_cache(4096)
def codes_of(kind: type, name: str) -> list[types.CodeType]:
    """Of a method or property, of those that it overrides and calls, and of the functions inside them."""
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


@functools.lru_cache(256)
def assigned_in(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}


def mentioned_from(kind: type, methods: list[str]) -> set[str]:
    """In those methods of one class, and in the others that they name."""
    names = list(methods)
    for name in names:
        names += {each for code in codes_of(kind, name) for each in code.co_names}.difference(names)
    return set(names)


def mentioned_by_workers(roots: dict[str, Any], unused: Container[types.CodeType] = ()) -> set[str]:
    """In the functions that the roots lead to, and in held objects' methods that the user's code names."""
    objects = held(roots, lambda _: True)
    functions = [each for each in objects if type(each) is types.FunctionType and each.__code__ not in unused]
    codes = [code for function in functions for code in with_inner(function.__code__)]
    kinds, followed = set(map(type, objects)), set[str]()
    for code in codes:
        new = set() if is_library_code(code) else set(code.co_names) - followed
        followed |= new
        codes += [each for name in new for kind in kinds for each in codes_of(kind, name)]
    return {name for code in codes for name in code.co_names}
