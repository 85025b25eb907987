"""Sees whether a worker really reads an attribute, which no look at its code can tell.

A descriptor stands in the class, and steps aside for each access, so that Python gives what it always would.
It leaves for good once it knows. A trace function would slow every line, and displace a debugger's.
"""

import contextlib
import sys
import threading
from typing import Any

from slabloader.loader.checks.base import is_ours

_MOST_ACCESSES = 64  # each takes some microseconds, and an instance that is never used would keep it for ever
_ABSENT = object()


class Watch:
    """`read` has the ids of the instances whose attribute was read before it was written."""

    def __init__(self, name: str, instances: list[Any], ignored: tuple[str, ...] = ()) -> None:
        """Reads by the loader, or under a function whose name is `ignored`, do not count.

        The instances are of one class. One that is built in cannot be watched, and seems never to be read.
        """
        self.read, self._ignored = set[int](), ignored
        self._kind, self._name, self._waiting = type(instances[0]), name, set(map(id, instances))
        self._hidden, self._accesses = vars(self._kind).get(name, _ABSENT), 0
        self._thread = threading.get_ident()
        with contextlib.suppress(TypeError):
            type.__setattr__(self._kind, name, self)

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        if instance is None:
            return self._aside(getattr, kind or self._kind)
        if id(instance) in self._waiting and _counts(sys._getframe(1), self._ignored):
            self._waiting.discard(id(instance))
            self.read.add(id(instance))
        return self._aside(object.__getattribute__, instance)

    def __set__(self, instance: Any, value: Any) -> None:
        self._waiting.discard(id(instance))
        self._aside(object.__setattr__, instance, value)

    def __delete__(self, instance: Any) -> None:
        self._waiting.discard(id(instance))
        self._aside(object.__delattr__, instance)

    @property
    def has_given_up(self) -> bool:
        return bool(self._waiting) and vars(self._kind).get(self._name) is not self

    def _aside(self, access: Any, target: Any, *value: Any) -> Any:
        # Where threads take turns at stepping aside, one could put it back under another.
        self._accesses += 1 if threading.get_ident() == self._thread else _MOST_ACCESSES
        if self._hidden is not _ABSENT:
            type.__setattr__(self._kind, self._name, self._hidden)
        else:
            with contextlib.suppress(AttributeError):
                type.__delattr__(self._kind, self._name)
        try:
            return access(target, self._name, *value)
        finally:
            if self._waiting and self._accesses < _MOST_ACCESSES:
                type.__setattr__(self._kind, self._name, self)


def _counts(frame: Any, ignored: tuple[str, ...]) -> bool:
    if is_ours(frame):
        return False
    while frame is not None and not is_ours(frame):
        if frame.f_code.co_name in ignored:
            return False
        frame = frame.f_back
    return True
