"""Each worker reads its own copy of a stream, so one that takes no share of itself comes once per worker.

Enough equal batches show that. Where they are few, or augmented, more is asked for: that nothing has told
the stream its worker, and that it has ended at the same place in each.
"""

import collections
import marshal
import types
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterDataPipe, get_worker_info

from slabloader.introspect.checksum import checksum
from slabloader.introspect.checksum import evidence as checksum_if_readable
from slabloader.introspect.walk import held
from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe, is_of_multiprocessing, roots_of
from slabloader.loader.checks.columns import Row, are_distinct, columns_of, is_dense_tensor, parts_of
from slabloader.loader.checks.watch import IdWatch
from slabloader.loader.config import Config
from slabloader.loader.sampling.randomness import Generators

# Shards may begin alike by chance, and a stream of one value is the same in any. These rule both out.
_ENOUGH_BATCHES, _ENOUGH_SAMPLES = 4, 16
_MOST_BATCHES = 9
_ENOUGH_NAMES = 8
_DEEPEST = 8


def _digest(value: Any, crc: int = 0, depth: int = _DEEPEST) -> int | None:
    """Of every byte of a batch's plain values. None if it holds what only its own code could read."""
    kind = type(value)
    if is_dense_tensor(value):
        plain = value.detach().to("cpu", copy=True).contiguous()
        return zlib.crc32(plain.view(-1).view(torch.uint8).numpy(), crc)
    if kind is np.ndarray and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), crc)
    if kind in (str, bytes, int, float, bool, types.NoneType):
        return zlib.crc32(marshal.dumps(value, 2), crc)
    if (parts := parts_of(value)) is None or not depth:
        return checksum_if_readable(value, crc)
    for _, part in parts:
        if (further := _digest(part, crc, depth - 1)) is None:
            return None
        crc = further
    return crc


class _Place(NamedTuple):
    position: int
    samples: int
    is_blind: bool  # to which worker it is in
    has_drawn: bool  # known at the end only


class _Position(Probe):
    def __init__(self, config: Config, generators: Generators) -> None:
        super().__init__(config, generators)
        self._is_wanted = config.is_stream and config.workers > 1
        is_told = config.worker_init_fn is not None or IterDataPipe in type(config.dataset).__mro__
        self._id = IdWatch(get_worker_info()) if self._is_wanted and not is_told else None

    def begin(self, epoch: int, is_taken_over: bool) -> None:
        super().begin(epoch, is_taken_over)
        self._start = self._generators.snapshot() if self._is_blind() else {}

    def _is_blind(self) -> bool:
        return self._id is not None and not self._id.was_read

    def look(self, loaded: Loaded) -> _Place | None:
        if not self._is_wanted or self._is_taken_over:
            return None
        is_blind = self._is_blind()
        has_drawn = is_blind and not loaded.samples and self._generators.snapshot() != self._start
        is_wanted = is_blind or loaded.batches <= _MOST_BATCHES
        return _Place(loaded.batches, loaded.samples, is_blind, has_drawn) if is_wanted else None


class _EqualBatches:
    """A quick checksum of the first batches clears nearly every stream. Only the others are read whole."""

    def __init__(self, workers: int) -> None:
        self.is_cleared = self.differ = False
        self._workers, self._samples, self._size, self._distinct = workers, 0, 0, set[int]()
        self._seen: dict[int, list[tuple[int, int | None]]] = collections.defaultdict(list)

    def prove_it(self, place: _Place, batch: Any) -> bool:
        if self.is_cleared or not place.samples:
            return False
        seen = self._seen[place.position]
        seen.append((checksum(batch), 0 if place.position == 1 else _digest(batch)))
        self.is_cleared = self.differ = seen[-1] != seen[0] or seen[-1][1] is None
        if self.is_cleared or len(seen) < self._workers:
            return False
        self._samples, self._size = self._samples + place.samples, self._size or place.samples
        if place.samples == self._size:  # a short last batch differs even in a stream of one value
            self._distinct.add(seen[0][0])
        self.is_cleared = place.position >= _MOST_BATCHES
        return len(self._distinct) >= (2 if self._samples >= _ENOUGH_SAMPLES else _ENOUGH_BATCHES)


def _names_its_samples(rows: list[Row]) -> bool:
    """Labels repeat, or start over, even if that falls between the rows that were read."""
    is_a_number = len(rows[0]) == 1 and isinstance(rows[0][0], int)
    return len(rows) >= _ENOUGH_NAMES and are_distinct(rows) and (not is_a_number or rows == sorted(rows))


class _EqualFields:
    """The fields in which the first two workers agree, up to their end."""

    def __init__(self, config: Config) -> None:
        self.is_cleared = False
        self._config, self._waiting = config, dict[int, dict[str, list[Row]]]()
        self._shared: dict[str, list[Row]] | None = None
        self._ends: dict[int, _Place] = {}

    def prove_it(self, worker: int, place: _Place, batch: Any, batches_differ: bool) -> bool:
        self.is_cleared |= not place.is_blind
        if self.is_cleared:
            return False
        if place.samples:
            if worker < 2:
                self._note(place.position, columns_of(batch, place.samples if self._config.batched else None))
            return False
        self._ends.setdefault(worker, place)
        if len(self._ends) < self._config.workers:
            return False
        self.is_cleared, fields = True, (self._shared or {}).values()
        if len(set(self._ends.values())) > 1:
            return False
        if place.has_drawn:  # which may be why the other fields differ, or why these are equal
            is_shown = any(map(_names_its_samples, fields))
        else:
            is_shown = not batches_differ and any(len(set(rows)) > 1 for rows in fields)
        # Workers may take their shares from a queue.
        return is_shown and not held(roots_of(self._config), is_of_multiprocessing)

    def _note(self, position: int, columns: dict[str, list[Row]]) -> None:
        if (other := self._waiting.setdefault(position, columns)) is not columns:
            equal = {path: rows for path, rows in columns.items() if rows == other.get(path)}
            known = {path: [] for path in equal} if self._shared is None else self._shared
            self._shared = {path: rows + equal[path] for path, rows in known.items() if path in equal}
            self.is_cleared = not self._shared


class UnshardedStream(Check):
    probe = _Position
    _batches: _EqualBatches | None = None
    _fields: _EqualFields | None = None

    def begin(self, config: Config, beginning: Beginning) -> None:
        self._config = config
        if self._batches is None or not self._batches.is_cleared:
            self._batches = _EqualBatches(config.workers)
        if self._fields is None or not self._fields.is_cleared:
            self._fields = _EqualFields(config)

    def weigh(self, worker: int, evidence: _Place, batch: Any) -> str | None:
        batches, fields, place = self._batches, self._fields, evidence
        assert batches is not None and fields is not None
        if not (batches.prove_it(place, batch) or fields.prove_it(worker, place, batch, batches.differ)):
            return None
        kind = type(self._config.dataset)
        code = getattr(kind.__iter__, "__code__", None)
        where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
        return (
            f"{kind.__name__}.__iter__{where} gives every worker the same items, so each comes "
            f"{self._config.workers} times in an epoch. Have it take one share, by the id and num_workers of "
            "torch.utils.data.get_worker_info(), or use num_workers=1."
        )
