"""The seam between a map fetcher and what `known` can load in the dataset's place."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from slabloader.datasets.images.rendering import BadImageInBatch
from slabloader.errors import is_from_a_handler
from slabloader.known.gather import Gather, plan_gather
from slabloader.loader.config import Config
from slabloader.slabs.backend import Pool, allocate
from slabloader.torch_internals import handlers_are_stock


def gives_whole_batches(config: Config) -> bool:
    """Whether a batch is so quick that several workers would gain nothing by sharing it."""
    return bool(config.fast_samples) and plan_gather(config.dataset) is not None


class FastPath:
    def __init__(self, config: Config, pool: "Pool | None", reader: Any, bare: bool) -> None:
        self._config, self._pool, self._reader, self._bare = config, pool, reader, bare
        self._allocate: Any = allocate and functools.partial(allocate, pool)
        self._gather: Gather | None = None
        self.has_batches = self.is_known = False
        self.news: list[tuple[str, str | None]] | None = None

    def plan(self) -> None:
        config = self._config
        is_ours = config.batched and config.recipe.fn is None and config.recipe.pad is None
        gathers = config.fast_samples and is_ours and handlers_are_stock()
        self._gather = plan_gather(config.dataset) if gathers else None
        if self._gather is not None and self._gather.reads_files and config.concurrency > 1:
            self._gather = None  # it would wait for one file at a time
        self.has_batches = self.is_known = self._gather is not None

    def samples(self) -> Any:
        return self._config.dataset

    def batch(self, indices: Any, seed_of: Callable[[int], int] | None) -> Any:
        assert self._gather is not None
        if (chosen := _as_int64(indices)) is None:
            return None
        self._reader.work_on_batch(len(chosen))
        try:
            fields = self._gather(chosen, self._allocate, torch.get_num_threads(), seed_of)
        except (IndexError, TypeError, BadImageInBatch) as error:
            if is_from_a_handler(error):
                raise
            return None
        values = list(fields.values()) if isinstance(fields, dict) else fields
        if self._pool is not None:
            self._pool.note_batch(sum([field.nbytes for field in values]))
        if self._bare:
            return fields
        tensors = [field.tensor() for field in values]
        return dict(zip(fields, tensors, strict=True)) if isinstance(fields, dict) else tensors


def _as_int64(indices: Any) -> Any:
    """None unless they are plain integers."""
    if type(indices) is memoryview and indices.format == "q" and indices.contiguous and len(indices):
        return np.frombuffer(indices, np.int64)
    if type(indices) is list and indices and (type(indices[0]) is int or isinstance(indices[0], np.integer)):
        indices = np.array(indices)
    elif type(indices) is memoryview:
        indices = np.asarray(indices)
    if type(indices) is np.ndarray and indices.ndim == 1 and indices.dtype.kind == "i" and len(indices):
        return np.ascontiguousarray(indices, np.int64)
    return None
