"""Finds code, among the callers of iter(), that reaches into torch's iterator where ours cannot follow.

It reads the functions on the stack and the other methods of their objects, since a wrapper makes its
iterator in one method and uses it in another. Any other code meets the errors of `loader.torch_names`.
"""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType

from slabloader.introspect.code import uses_in
from slabloader.torch_internals import ITERATOR_STATE, NEXT_INDEX

_PASSED_OVER = ("torch", "slabloader")
_METHODS: dict[tuple[str, CodeType], list[CodeType]] = {}  # These are all methods of that one's class.


def private_use(has_workers: bool) -> str | None:
    """The reason to stay on torch, if there is such code."""
    names = ITERATOR_STATE | {NEXT_INDEX} if has_workers else ITERATOR_STATE
    for code in _calling_code():
        if not names.isdisjoint(code.co_names) and (used := names & _attributes_of_others(code)):
            return (
                f"{code.co_name} in {code.co_filename} uses {min(used)}, a private part of torch's iterator"
            )
    return None


def _calling_code() -> Iterator[CodeType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _PASSED_OVER:
            yield code
            if code.co_varnames[:1] == ("self",):
                yield from _methods_beside(code, frame.f_globals)
        frame = frame.f_back


def _methods_beside(code: CodeType, module: dict[str, object]) -> list[CodeType]:
    """It asks the module, since to read a frame's locals would keep them alive, and old batches too."""
    key = code.co_filename, code  # Code that reads the same in two files is equal.
    if (methods := _METHODS.get(key)) is None:
        classes = [value for value in list(module.values()) if issubclass(type(value), type)]
        methods = _METHODS[key] = next((each for each in map(_methods_of, classes) if code in each), [])
    return methods


def _methods_of(kind: object) -> list[CodeType]:
    functions = (each.fget if type(each) is property else each for each in list(vars(kind).values()))
    return [each.__code__ for each in functions if type(each) is FunctionType]


def _attributes_of_others(code: CodeType) -> set[str]:
    """An object may well have a `_data_queue` of its own."""
    return {use.name for use in uses_in(code) if use.kind != "global" and not use.is_of_self}
