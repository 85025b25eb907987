"""Each worker reads its own copy of a stream, so one that takes no share of itself comes once per worker."""

import collections
import pickle
import types
import zlib
from typing import Any

import torch

from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe
from slabloader.loader.config import Config
from slabloader.loader.sampling.checksum import checksum

# Shards may begin alike by chance, and a stream of one value is the same in any. These rule both out.
_ENOUGH_BATCHES, _ENOUGH_SAMPLES = 4, 16
_MOST_BATCHES = 9


class _Digest(pickle.Pickler):
    """Of every byte of a batch, wherever it lies."""

    def __init__(self, batch: Any) -> None:
        self.value = 0
        super().__init__(types.SimpleNamespace(write=self._add), pickle.HIGHEST_PROTOCOL)
        self.fast = True  # no memo, which would tell equal objects from identical ones
        self.dump(batch)

    def _add(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        self._add(value.detach().to("cpu", copy=True).contiguous().view(-1).view(torch.uint8).numpy())
        return tuple, (tuple(value.shape),)


class _Position(Probe):
    def look(self, loaded: Loaded) -> tuple[int, int] | None:
        is_wanted = self._config.is_stream and self._config.workers > 1 and not self._is_taken_over
        return loaded[:2] if is_wanted and loaded.samples and loaded.batches <= _MOST_BATCHES else None


class UnshardedStream(Check):
    """A quick checksum of the first batches clears nearly every stream. Only the others are read whole."""

    probe = _Position
    _is_cleared = False

    def begin(self, config: Config, beginning: Beginning) -> None:
        self._config, self._samples, self._distinct = config, 0, set[int]()
        self._seen: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)

    def weigh(self, worker: int, evidence: tuple[int, int], batch: Any) -> str | None:
        if self._is_cleared:
            return None
        (position, samples), workers = evidence, self._config.workers
        seen = self._seen[position]
        seen.append((checksum(batch), 0 if position == 1 else _Digest(batch).value))
        self._is_cleared = seen[-1] != seen[0]
        if self._is_cleared or len(seen) < workers:
            return None
        self._samples += samples
        self._distinct.add(seen[0][0])
        if len(self._distinct) < (2 if self._samples >= _ENOUGH_SAMPLES else _ENOUGH_BATCHES):
            self._is_cleared = position == _MOST_BATCHES
            return None
        kind = type(self._config.dataset)
        code = getattr(kind.__iter__, "__code__", None)
        place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
        return (
            f"{kind.__name__}.__iter__{place} gives every worker the same items, so each comes {workers} "
            "times in an epoch. Have it take one share, by the id and num_workers of "
            "torch.utils.data.get_worker_info(), or use num_workers=1."
        )
