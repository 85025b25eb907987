"""Counts and heartbeats from the loaders that do not run on our iterator.

Outside `slabwatch run` no class of theirs is changed. Under it, a program still gets the iterator that its
loader made, since torchdata and others keep it and ask it for its state: the beat goes into that iterator's
class. Only a generator, or an iterator written in C, has no place for one and is wrapped.
"""

import functools
import os
import time
import types
import weakref
from collections.abc import Callable, Generator
from typing import Any

from torch.utils.data import DataLoader

from slabloader.integrations import patches
from slabloader.loader.hooks import Stats
from slabloader.torch_internals import NEXT_DATA, BaseIterator, not_compiled
from slabwatch.beats import batch_delivered, begin_pass, end_pass
from slabwatch.heartbeat_table import ENVIRONMENT
from slabwatch.tallies import Tally

_tallies: dict[int, tuple["weakref.ref[Any]", Tally | None]] = {}  # The key is the iterator's id.


class Meter:
    """Stands in one of torch's iterators for the method that fetches, to count its batches and the waiting.

    It holds the iterator weakly, since that must still end its workers when it is dropped.
    """

    tally: Tally | None = None

    def __init__(self, iterator: Any, stats: Stats) -> None:
        self._iterator, self._theirs = weakref.ref(iterator), vars(iterator).get(NEXT_DATA)
        self._stats, self._delivered_at = stats, 0.0
        setattr(iterator, NEXT_DATA, self)

    def __call__(self) -> Any:
        self._stats.tell_observers(False)
        iterator, stats, began = self._iterator(), self._stats, time.perf_counter()
        last, self._delivered_at = self._delivered_at or began, 0.0  # It stays 0 if the epoch ends here.
        stats.loop_s += began - last
        # The beat also covers the replay that torchdata's loader does inside iter().
        batch = _next(self._theirs or getattr(type(iterator), NEXT_DATA).__get__(iterator), self.tally)
        self._delivered_at = now = time.perf_counter()
        if last == began:
            stats.epochs += 1
            stats.first_batch_s += now - began
        stats.batches += 1
        stats.last_wait = began, now
        stats.wait_s += now - began
        stats.loop_s += now - began
        return batch


def watch_subclasses(applies: Callable[[Any], bool]) -> None:
    """Covers the `__iter__` of each subclass of torch's loader, also of those that are defined later."""
    if ENVIRONMENT not in os.environ:
        return

    def __init_subclass__(kind: Any, /, **keywords: Any) -> None:
        super(DataLoader, kind).__init_subclass__(**keywords)
        _replace_iter(kind, applies)

    if "__init_subclass__" not in vars(DataLoader):
        patches.replace(DataLoader, "__init_subclass__", lambda _: patches.ClassMethod(__init_subclass__))
    kinds: list[type] = [DataLoader]
    for kind in kinds:
        _replace_iter(kind, applies)
        kinds += type.__subclasses__(kind)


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
    if kind.__module__ == BaseIterator.__module__:
        # A change to torch's class would be taken for the program's, and keep every loader on torch.
        meter = vars(iterator).get(NEXT_DATA)
        (meter if isinstance(meter, Meter) else Meter(iterator, Stats())).tally = tally
        return iterator
    if kind.__weakrefoffset__:
        # The callback is all C: a Ctrl-C that lands in a Python one is swallowed.
        _tallies[id(iterator)] = weakref.ref(iterator, functools.partial(_tallies.pop, id(iterator))), tally
    patches.replace(kind, "__next__", functools.partial(_beating_next, kind))
    return iterator


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "slabloader"


def _replace_iter(kind: type, applies: Callable[[Any], bool]) -> None:
    owner = next(each for each in kind.__mro__ if "__iter__" in vars(each))  # It may be a mixin.
    theirs = vars(owner)["__iter__"]
    if owner is DataLoader or _is_ours(owner) or not isinstance(theirs, types.FunctionType):
        return

    @not_compiled
    @functools.wraps(theirs)
    def __iter__(loader: Any, *arguments: Any, **keywords: Any) -> Any:
        iterator = theirs(loader, *arguments, **keywords)
        return beating(loader, iterator) if applies(loader) else iterator

    patches.replace(owner, "__iter__", lambda _: __iter__)


def _beating_next(kind: type, theirs: Callable[..., Any]) -> Callable[..., Any]:
    @not_compiled
    @functools.wraps(theirs)
    def __next__(iterator: Any, *arguments: Any, **keywords: Any) -> Any:
        fetch = functools.partial(theirs, iterator, *arguments, **keywords)
        if type(iterator) is not kind:  # A subclass counts its batches itself.
            return fetch()
        return _next(fetch, _tallies.get(id(iterator), (None, None))[1])

    return __next__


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
