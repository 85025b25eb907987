"""The names that the user's code mentions. That says what it may do, and never that it does."""

import dis
import functools
import types
from collections.abc import Container
from typing import Any

from slabloader.introspect.code import codes_of, is_library_code, with_inner
from slabloader.introspect.walk import held


@functools.lru_cache(256)
def assigned_in(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}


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
