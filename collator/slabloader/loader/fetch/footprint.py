"""Whether a batch may be loaded earlier than torch would load it, and loaded again, with the same result.

That holds if the user's objects keep no state but their random generators, and share no memory that the
trainer could change meanwhile. A worker can only watch for either, so it goes on watching.
"""

import gc
import io
import mmap
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from slabloader.loader.checks.base import roots_of
from slabloader.loader.config import Config
from slabloader.loader.sampling.held_generators import held
from slabloader.loader.sampling.randomness import is_own_generator
from slabloader.loader.sampling.stateful import is_stateful

_LEAST_BUSY_S = 0.002  # of loading before the first looks, since quicker batches leave nothing to gain
_PAUSE = 200  # times the length of a look, between later ones
_MOST_OBJECTS, _MOST_ITEMS, _SMALL_ARRAY = 2000, 256, 1024


def may_deepen(config: Config) -> bool:
    """Whether the arguments allow it under torch's seeding."""
    is_plain = not config.is_stream and not is_stateful(config.dataset)
    return config.deepens and config.in_order and config.seeding == "torch" and is_plain


class Footprint:
    """`is_stateless` is None until two looks have been compared, and once false it stays so."""

    def __init__(self, config: Config) -> None:
        self._roots, self._busy_s, self._due_s = roots_of(config), 0.0, _LEAST_BUSY_S
        self._last: list[Any] | None = None
        self.is_stateless: bool | None = None

    def note_batch(self, busy_s: float) -> None:
        """The first look comes after a batch, since many datasets open their files then."""
        self._busy_s += busy_s
        if self._busy_s < self._due_s or self.is_stateless is False:
            return
        began = time.process_time()
        try:
            marks = self._marks()
        except Exception:  # an object too odd to look into
            marks = None
        if marks is None or self._last is not None:
            self.is_stateless = marks is not None and marks == self._last
            self._due_s = _PAUSE * (time.process_time() - began)
        self._last, self._busy_s = marks, 0.0

    def _marks(self) -> list[Any] | None:
        holders = held(self._roots, lambda value: True)
        parts = [part for holder in holders if not is_own_generator(holder) for part in _parts(holder)]
        if len(holders) > _MOST_OBJECTS or any(map(_may_change_unseen, parts)):
            return None
        return list(map(_mark, parts))


def _parts(holder: Any) -> Iterator[Any]:
    yield holder
    if not (type(holder) in (list, tuple, dict) and len(holder) > _MOST_ITEMS):
        for part in gc.get_referents(holder):
            yield part
            if type(part) is dict and len(part) <= _MOST_ITEMS:
                yield from part.values()


def _may_change_unseen(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return bool(value.is_cpu and value.layout is torch.strided and value.is_shared())
    if issubclass(kind, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        is_mapped = (
            isinstance(value.base, mmap.mmap | memoryview) or type(value.base).__module__ != "builtins"
        )
        return bool(value.flags.writeable and is_mapped and not isinstance(value.base, torch.Tensor)) or (
            isinstance(value.base, torch.Tensor) and _may_change_unseen(value.base)
        )
    is_iterator = hasattr(kind, "__next__") and not issubclass(kind, io.IOBase)
    is_shared = any(base.__module__.startswith(("multiprocessing.", "_ctypes")) for base in kind.__mro__)
    return is_iterator or is_shared


def _mark(value: Any) -> Any:
    kind = type(value)
    if kind in (int, bool, str):
        return value
    if kind is float or issubclass(kind, np.generic):
        return repr(value)
    if kind is np.ndarray and value.nbytes <= _SMALL_ARRAY:
        return value.tobytes()
    if issubclass(kind, torch.Tensor):
        return id(value), value.is_inference() or value._version
    return id(value), len(value) if issubclass(kind, list | dict | set) else None
