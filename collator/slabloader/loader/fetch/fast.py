"""The seam between a map fetcher and what `known` can load in the dataset's place."""

import functools
from typing import Any

import numpy as np
import torch

from slabloader.errors import Refusal, is_from_a_handler
from slabloader.known.plan import Declined, Needs, Plan, SeedOf, Step
from slabloader.known.planning import left_alone, plan_for
from slabloader.known.verify import Verifier
from slabloader.loader.config import Config
from slabloader.loader.sampling.randomness import Generators
from slabloader.slabs.backend import Pool, allocate
from slabloader.torch_internals import handlers_are_usual

_INTEGERS = {int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])}


def gives_whole_batches(config: Config) -> bool:
    """Whether a batch is so quick that several workers would gain nothing by sharing it."""
    return _plan(config).is_quick


def check_before_forking(config: Config) -> None:
    """Workers then inherit the verdicts of the self-checks, which each would pay for in every epoch."""
    if config.workers and not config.is_stream:
        _plan(config)


def _plan(config: Config, **more: Any) -> Plan:
    if not config.fast_samples:
        return left_alone(config.dataset, "fast samples are switched off")
    reason = _why_it_shows_samples(config)
    padding = None if config.recipe.pad is None else "its batches are padded"
    more["takes_columns"] = config.recipe.pad is None and config.recipe.known.collation() is not None
    more |= {"is_batched": config.batched, "verifies": config.fast_samples == "verify"}
    needs = Needs(reason or padding, reason is not None, config.concurrency > 1, config.cache, **more)
    return plan_for(config.dataset, needs)


def _why_it_shows_samples(config: Config) -> str | None:
    if not config.batched:
        return "the loader makes no batches"
    if config.recipe.fn is not None or not handlers_are_usual():
        return "the program collates its samples itself"
    return None


class FastPath:
    def __init__(self, config: Config, pool: "Pool | None", reader: Any, bare: bool) -> None:
        self._config, self._pool, self._reader, self._bare = config, pool, reader, bare
        self._allocate: Any = None if allocate is None else functools.partial(allocate, pool)
        self._plan = Plan()
        self._verifier: Verifier | None = None
        self.has_batches = self.is_known = self.stands_in = False
        self.steps: list[Step] = []

    def plan(self) -> None:
        """To be called after worker_init_fn, which may change the dataset."""
        config = self._config
        plan = self._plan = _plan(config, read=functools.partial(_read, self._reader))
        self.has_batches, self.stands_in = plan.has_batches, plan.has_batches or plan.has_samples
        self.is_known = plan.is_known and not _why_it_shows_samples(config)
        if config.fast_samples == "verify":
            self._verifier = Verifier(plan, config.dataset, Generators())
        self.steps = list(plan.steps)
        if config.cache is not None:
            self.steps.append(
                ("cache", None if plan.uses_cache else "no JPEG file is read in a way that we know")
            )

    def samples(self) -> Any:
        """What the samples of the next batch are read from."""
        if not self._plan.holds():
            self.plan()
        return (self._verifier or self._plan) if self._plan.has_samples else self._config.dataset

    def items(self, indices: Any) -> Any:
        """What the dataset's __getitems__ gives, or what stands for that. `samples` has checked the plan."""
        if self._plan.has_items and (chosen := _as_int64(indices)) is not None:
            try:
                batch = self._plan.items(chosen)
                self.steps = self.steps if self._plan.has_items else self._plan.steps
                return batch
            except Exception as error:
                if isinstance(error, Refusal) or (type(error) is not Declined and is_from_a_handler(error)):
                    raise
        return self._config.dataset.__getitems__(indices)

    def batch(self, indices: Any, seed_of: SeedOf) -> Any:
        """None, with nothing drawn, where the loop over samples must decide and name the one that is bad."""
        if not self._plan.holds():
            self.plan()
        if not self.has_batches or (chosen := _as_int64(indices)) is None:
            return None
        self._reader.work_on_batch(len(chosen))
        if self._verifier is None:
            fields = self._fields(chosen, seed_of)
        else:
            fields = self._verifier.batch(lambda: self._fields(chosen, seed_of), chosen.tolist(), seed_of)
        if fields is None:
            return None
        values = list(fields.values()) if isinstance(fields, dict) else fields
        if self._pool is not None:
            self._pool.note_batch(sum([field.nbytes for field in values]))
        if self._bare:
            return fields
        tensors = [field.tensor() for field in values]
        return dict(zip(fields, tensors, strict=True)) if isinstance(fields, dict) else tensors

    def _fields(self, indices: Any, seed_of: SeedOf) -> Any:
        try:
            return self._plan(indices, self._allocate, torch.get_num_threads(), seed_of)
        except Exception as error:
            if is_from_a_handler(error):
                raise
            return None


def _read(reader: Any, source: Any, rows: list[int]) -> list[Any]:
    """Each row shows in the heartbeat, so a file that stalls a worker is named. Plans seed themselves."""
    results: list[Any] = []
    seed, reader.before_sample = reader.before_sample, None
    try:
        if reader.read(source, rows, 0, len(rows), results) < len(rows):
            raise reader.take_error()
    finally:
        reader.before_sample = seed
    return results


def _as_int64(indices: Any) -> Any:
    """None unless they are plain integers."""
    if type(indices) is memoryview and indices.format == "q" and indices.contiguous and len(indices):
        return np.frombuffer(indices, np.int64)
    if type(indices) is list and set(map(type, indices)) <= _INTEGERS:
        indices = np.array(indices)
    elif type(indices) is memoryview:
        indices = np.asarray(indices)
    if type(indices) is np.ndarray and indices.ndim == 1 and indices.dtype.kind == "i" and len(indices):
        return np.ascontiguousarray(indices, np.int64)
    return None
