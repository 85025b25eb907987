"""The rest of an epoch under a DistributedSampler, for any number of ranks.

The sampler deals one order out to the ranks in turn. So when each has taken k samples, the first
k x ranks of that order are done, and what is left can be dealt out anew.
"""

import copy
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler


class Shard(NamedTuple):
    ranks: int
    rank: int
    batch_size: int
    offset: int = 0  # This much of the order was done when these ranks took over.


def _distributed(index_sampler: Any) -> Any:
    sampler = (
        getattr(index_sampler, "sampler", None) if isinstance(index_sampler, BatchSampler) else index_sampler
    )
    return sampler if isinstance(sampler, DistributedSampler) else None


def shard_of(index_sampler: Any) -> Shard | None:
    if (sampler := _distributed(index_sampler)) is None:
        return None
    try:
        return Shard(
            sampler.num_replicas, sampler.rank, 1 if sampler is index_sampler else index_sampler.batch_size
        )
    except AttributeError:  # A subclass may never have called the constructor.
        return None


class WholeOrder:
    def __init__(self, index_sampler: Any, epoch: int | None) -> None:
        self._index_sampler, self._sampler = index_sampler, copy.copy(_distributed(index_sampler))
        if epoch is not None:
            self._sampler.epoch = epoch
        alone = copy.copy(self._sampler)
        alone.num_replicas, alone.rank = 1, 0
        alone.num_samples = alone.total_size = len(alone.dataset)
        self._order = list(alone)

    def is_dealt_in_turn(self) -> bool:
        """A subclass may share out its samples in any other way."""
        own, sampler = copy.copy(self._index_sampler), copy.copy(self._sampler)
        if isinstance(own, BatchSampler):
            own.sampler = sampler
        shard = shard_of(self._index_sampler)
        return shard is not None and self.batches(shard) == list(
            own if isinstance(own, BatchSampler) else sampler
        )

    def _indices(self, shard: Shard) -> list[Any]:
        rest = self._order[shard.offset :]
        if self._sampler.drop_last:
            rest = rest[: len(rest) - len(rest) % shard.ranks]
        else:  # The sampler pads its order in this way.
            rest += (self._order[: shard.ranks] * shard.ranks)[: -len(rest) % shard.ranks]
        return rest[shard.rank :: shard.ranks]

    def batches(self, shard: Shard) -> list[Any]:
        if not isinstance(self._index_sampler, BatchSampler):
            return self._indices(shard)
        return list(BatchSampler(self._indices(shard), shard.batch_size, self._index_sampler.drop_last))
