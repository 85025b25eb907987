"""With torch's seeding and no `prefetch_factor`, the prefetch deepens by itself when the trainer waits.

It goes up to 16 batches for each worker, within `prefetch_memory`, and the batches stay torch's. It needs a
map-style dataset, `in_order=True`, and torch's sequential, shuffling, weighted or distributed sampler. The
workers keep watch, and stay at torch's depth in two cases:

- The trainer could steer them: they touch shared memory that is not slabloader's, the dataset holds some, or
  the program uses a `multiprocessing.Manager`. Files that the trainer rewrites in mid-epoch are not seen, nor
  is a server that it tells.
- The dataset or the collate function changes as it loads, since after a `break` it would have moved further
  than under torch. State in a C library, in another module or in large data is not seen. So a worker that has
  run too far loads one batch twice more, and warns if the two differ.

To keep torch's depth, give `slabloader.DataLoader` `prefetch_factor=2`. Under `slabloader run`, where 2
cannot be told from the default, give any other value.
"""

import gc
import io
import mmap
import random
import time
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from slabloader.loader.checks.base import roots_of
from slabloader.loader.config import Config
from slabloader.loader.sampling.held_generators import held, is_library_code
from slabloader.loader.sampling.randomness import is_own_generator
from slabloader.loader.sampling.stateful import is_stateful
from slabloader.system.mappings import has_used_shared_memory
from slabloader.torch_internals import has_manager_proxies, tensor_version

_LEAST_BUSY_S = 0.002  # of loading before the first looks, since quicker batches leave nothing to gain
_PAUSE = 200  # times the length of a look, between later ones
_MOST_OBJECTS = 2000
_SHARING = (
    "_ctypes",
    *(f"multiprocessing.{name}" for name in ("shared", "synchronize", "queues", "connection")),
)
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
# The items of a container and the bytes of an array that are compared. State outlasts a `break` only in
# persistent workers, which also start only once, so they look closer.
_GLANCE, _CLOSE_LOOK = (256, 1 << 10), (4096, 1 << 20)


def may_deepen(config: Config) -> bool:
    """Whether the arguments allow it under torch's seeding."""
    is_plain = not config.is_stream and not is_stateful(config.dataset)
    return config.deepens and config.in_order and config.seeding == "torch" and is_plain


class Footprint:
    """`is_stateless` is None until two looks have been compared, and once false it stays so."""

    def __init__(self, config: Config) -> None:
        self._roots, self._busy_s, self._due_s = roots_of(config), 0.0, _LEAST_BUSY_S
        self._most_items, self._most_bytes = _CLOSE_LOOK if config.persistent else _GLANCE
        self._last: list[Any] | None = None
        self.is_stateless: bool | None = None
        self.has_changed = False  # it was seen to, and is not merely hard to watch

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
            self.has_changed = marks is not None and not self.is_stateless
            self._due_s = _PAUSE * (time.process_time() - began)
        self._last, self._busy_s = marks, 0.0

    def _marks(self) -> list[Any] | None:
        if has_manager_proxies() or has_used_shared_memory():
            return None
        holders = held(self._roots, lambda value: True)
        parts = [part for each in holders if not is_own_generator(each) for part in self._parts(each)]
        kinds = {base for each in holders for base in type(each).__mro__ if _is_the_programs(base)}
        parts += [value for kind in sorted(kinds, key=id) for value in vars(kind).values()]
        if len(holders) > _MOST_OBJECTS or any(map(_may_change_unseen, parts)):
            return None
        return [_mark(part, self._most_bytes) for part in parts]

    def _parts(self, holder: Any) -> Iterator[Any]:
        yield holder
        if not (type(holder) in (list, tuple, dict) and len(holder) > self._most_items):
            for part in gc.get_referents(holder):
                yield part
                if type(part) is dict and len(part) <= self._most_items:
                    yield from part.values()


def _is_the_programs(kind: type) -> bool:
    functions = (each for each in vars(kind).values() if type(each) is types.FunctionType)
    return (function := next(functions, None)) is not None and not is_library_code(function.__code__)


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
    is_shared = any(base.__module__.startswith(_SHARING) for base in kind.__mro__)
    is_odd_generator = kind not in _GENERATORS and issubclass(kind, _GENERATORS)  # which is not rewound
    return is_iterator or is_shared or is_odd_generator


def _mark(value: Any, most_bytes: int) -> Any:
    kind = type(value)
    if kind in (int, bool, str):
        return value
    if kind is float or issubclass(kind, np.generic):
        return repr(value)
    if kind is np.ndarray and value.nbytes <= most_bytes:
        return zlib.crc32(value.tobytes())
    if issubclass(kind, torch.Tensor):
        return id(value), value.is_inference() or tensor_version(value)
    return id(value), len(value) if issubclass(kind, list | dict | set) else None
