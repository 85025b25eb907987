"""Each worker reads its own copy of a stream, so one that takes no share of itself comes once per worker.

The rule: all workers give the same first batches. Those must be enough, and must differ from one another,
since shards may begin alike by chance and a stream of one value is the same in any shard.
"""

import collections
from typing import Any

import numpy as np
import torch

from slabloader.introspect.checksum import evidence as checksum_if_readable
from slabloader.introspect.digest import digest
from slabloader.introspect.walk import contained
from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe, with_place
from slabloader.loader.config import Config

_ENOUGH_BATCHES, _ENOUGH_SAMPLES, _MOST_BATCHES = 4, 16, 9


def _is_plain_array(value: Any) -> bool:
    """Each look at a subclass would run its code."""
    return type(value) is torch.Tensor or (type(value) is np.ndarray and not value.dtype.hasobject)


class _Positions(Probe):
    def wanted(self, config: Config) -> int:
        return _MOST_BATCHES if config.is_stream and config.workers > 1 else 0

    def look(self, loaded: Loaded) -> tuple[int, int]:
        return loaded.position, loaded.samples


class UnshardedStream(Check):
    probe = _Positions
    _is_sharded = False

    def begin(self, config: Config, beginning: Beginning) -> None:
        self._config, self._seen = config, collections.defaultdict[int, list[Any]](list)
        self._sizes, self._distinct = list[int](), set[Any]()

    def weigh(self, worker: int, evidence: tuple[int, int], batch: object) -> str | None:
        if self._is_sharded:
            return None
        position, samples = evidence
        # The quick checksum of the first batches clears nearly every stream. Only the others are read whole.
        quick = checksum_if_readable(batch)
        (seen := self._seen[position]).append((quick, position and digest(contained(batch, _is_plain_array))))
        self._is_sharded = quick is None or seen[-1] != seen[0]
        if self._is_sharded or len(seen) < self._config.workers:
            return None
        self._sizes.append(samples)
        if samples == self._sizes[0]:  # A short last batch differs even in a stream of one value.
            self._distinct.add(quick)
        if len(self._distinct) < (2 if sum(self._sizes) >= _ENOUGH_SAMPLES else _ENOUGH_BATCHES):
            return None
        kind = type(self._config.dataset)
        return (
            f"{with_place(f'{kind.__name__}.__iter__', kind.__iter__)} gives every worker the same items, so "
            f"each comes {self._config.workers} times in an epoch. Have it take one share, by the id and "
            "num_workers of torch.utils.data.get_worker_info(), or use num_workers=1."
        )
