"""Heartbeats for slabwatch from the loaders that do not run on our iterator.

Outside `slabwatch run` nothing is replaced. Under it, a program still gets the iterator that its loader made,
since torchdata and others keep it and ask it for its state: the beat goes into that iterator's class. Only a
generator, or an iterator written in C, has no place for one and is wrapped.
"""

import functools
import os
import types
import weakref
from collections.abc import Callable, Generator
from typing import Any

from torch.utils.data import DataLoader

from slabloader.torch_internals import NEXT_DATA, BaseIterator, not_compiled
from slabwatch.beats import batch_delivered, begin_pass, end_pass
from slabwatch.heartbeat_table import ENVIRONMENT
from slabwatch.tallies import Tally

_ABSENT = object()
_REPLACED = "_slabloader_replaced"  # On a method of ours, it is what its class itself had under that name.
_changed: "weakref.WeakSet[type]" = weakref.WeakSet()
_tallies: dict[int, tuple["weakref.ref[Any]", Tally | None]] = {}  # The key is the iterator's id.


def watch_subclasses(applies: Callable[[Any], bool]) -> None:
    """Covers the `__iter__` of each subclass of torch's loader, also of those that are defined later."""
    if ENVIRONMENT not in os.environ or "__init_subclass__" in vars(DataLoader):
        return

    def __init_subclass__(kind: Any, /, **keywords: Any) -> None:
        super(DataLoader, kind).__init_subclass__(**keywords)
        _replace_iter(kind, applies)

    _replace(DataLoader, "__init_subclass__", classmethod(__init_subclass__))
    kinds: list[type] = [DataLoader]
    for kind in kinds:
        _replace_iter(kind, applies)
        kinds += type.__subclasses__(kind)


def undo() -> None:
    """Gives every class its own methods back. One that another has wrapped since must stay."""
    for kind in list(_changed):
        for name, method in list(vars(kind).items()):
            if (theirs := _replaced_by(method)) is _ABSENT:
                delattr(kind, name)
            elif theirs is not None:
                setattr(kind, name, theirs)
    _changed.clear()


def _replace(kind: type, name: str, ours: Any) -> None:
    _changed.add(kind)
    setattr(ours, _REPLACED, (ours, vars(kind).get(name, _ABSENT)))
    setattr(kind, name, ours)


def _replaced_by(method: Any) -> Any:
    """Another's wrapper may have copied the attribute, which therefore also says whose it is."""
    is_function = isinstance(method, types.FunctionType | classmethod)
    ours, theirs = getattr(method, _REPLACED, (None, None)) if is_function else (None, None)
    return theirs if ours is method else None


def beating(loader: Any, iterator: Any) -> Any:
    """Takes what a loader's `__iter__` has returned, and has it beat for each batch."""
    kind = type(iterator)
    if ENVIRONMENT not in os.environ or any(map(_is_ours, kind.__mro__)) or not hasattr(kind, "__next__"):
        return iterator
    tally = begin_pass(loader)
    if isinstance(iterator, types.GeneratorType):
        wrapped: Any = _generate(iterator, tally)
        wrapped.__name__, wrapped.__qualname__ = iterator.__name__, iterator.__qualname__
        return wrapped
    if not isinstance(kind.__next__, types.FunctionType):
        return map(functools.partial(_delivered, tally=tally), iterator)
    if kind.__weakrefoffset__:
        # The callback is all C: a Ctrl-C that lands in a Python one is swallowed.
        _tallies[id(iterator)] = weakref.ref(iterator, functools.partial(_tallies.pop, id(iterator))), tally
    if kind.__module__ != BaseIterator.__module__:
        _replace_next(kind)
    elif not isinstance(vars(iterator).get(NEXT_DATA), _NextData):
        # A change to torch's class would be taken for the program's, and keep every loader on torch.
        setattr(iterator, NEXT_DATA, _NextData(iterator))
    return iterator


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "slabloader"


def _replace_iter(kind: type, applies: Callable[[Any], bool]) -> None:
    owner = next(each for each in kind.__mro__ if "__iter__" in vars(each))  # It may be a mixin.
    theirs = vars(owner)["__iter__"]
    if owner is DataLoader or _is_ours(owner):
        return
    if not isinstance(theirs, types.FunctionType) or _replaced_by(theirs):
        return

    @not_compiled
    @functools.wraps(theirs)
    def __iter__(loader: Any, *arguments: Any, **keywords: Any) -> Any:
        iterator = theirs(loader, *arguments, **keywords)
        return beating(loader, iterator) if applies(loader) else iterator

    _replace(owner, "__iter__", __iter__)


def _replace_next(kind: Any) -> None:
    if _replaced_by(theirs := kind.__next__):
        return

    @not_compiled
    @functools.wraps(theirs)
    def __next__(iterator: Any, *arguments: Any, **keywords: Any) -> Any:
        fetch = functools.partial(theirs, iterator, *arguments, **keywords)
        # A subclass that calls this one counts the batch itself.
        return _next(fetch, _tally_of(iterator)) if type(iterator).__next__ is __next__ else fetch()

    _replace(kind, "__next__", __next__)


class _NextData:
    """Stands in one of torch's iterators for its method. The iterator must still die when it is dropped."""

    def __init__(self, iterator: Any) -> None:
        self._iterator, self._theirs = weakref.ref(iterator), vars(iterator).get(NEXT_DATA)

    def __call__(self) -> Any:
        iterator = self._iterator()
        fetch = self._theirs or functools.partial(getattr(type(iterator), NEXT_DATA), iterator)
        return _next(fetch, _tally_of(iterator))


def _tally_of(iterator: Any) -> Tally | None:
    return _tallies.get(id(iterator), (None, None))[1]


def _next(fetch: Callable[[], Any], tally: Tally | None) -> Any:
    try:
        return _delivered(fetch(), tally)
    except StopIteration:
        end_pass(tally)
        raise


def _delivered(batch: Any, tally: Tally | None) -> Any:
    batch_delivered(0, 0.0, tally)  # Its samples are unknown, and ours may have counted them further in.
    return batch


@not_compiled
def _generate(theirs: Generator[Any, Any, Any], tally: Tally | None) -> Generator[Any, Any, Any]:
    """Holds no batch. It only lets go of `theirs` when it is closed, since the loader may keep that one."""
    resume: Callable[[], Any] = theirs.__next__
    while True:
        try:
            box = [_next(resume, tally)]
        except StopIteration as stop:
            return stop.value
        try:
            resume = functools.partial(theirs.send, (yield box.pop()))
        except GeneratorExit:
            del theirs, resume  # A traceback may keep this frame.
            raise
        except BaseException as error:
            resume = functools.partial(theirs.throw, error)
