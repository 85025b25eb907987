"""Sees whether a stream asks which worker it is in, which no look at its code can tell."""

import contextlib
import sys
from typing import Any

from slabloader.loader.checks.base import is_ours


class IdWatch:
    """Stands for `id` in the class of torch's WorkerInfo, in this worker, until someone else uses it."""

    was_read = False

    def __init__(self, info: Any) -> None:
        self._kind, self._hidden = type(info), vars(type(info)).get("id")
        self._kind.id = self

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        if instance is not None and is_ours(sys._getframe(1)):
            return vars(instance)["id"] if self._hidden is None else self._hidden.__get__(instance)
        self._leave()
        return (self._kind if instance is None else instance).id

    def __set__(self, instance: Any, value: Any) -> None:
        self._leave()
        object.__setattr__(instance, "id", value)

    def _leave(self) -> None:
        self.was_read = True
        if self._hidden is not None:
            self._kind.id = self._hidden
        else:
            with contextlib.suppress(AttributeError):  # another thread was first
                del self._kind.id
