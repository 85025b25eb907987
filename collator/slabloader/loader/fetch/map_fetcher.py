"""Batches of a map-style dataset: gathered whole, from __getitems__, or one sample at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from slabloader.collate.backend import Builder
from slabloader.datasets.images.renderer import BadImageInBatch
from slabloader.datasets.protocols import is_async, reads_batches
from slabloader.errors import is_from_a_handler
from slabloader.known.gather import plan_gather
from slabloader.loader.fetch.concurrent import ConcurrentSource
from slabloader.loader.fetch.fetcher import FatalSamples, Fetcher, RetryPlan
from slabloader.loader.progress import EpochConfig, Outcome, WorkerState
from slabloader.loader.report import failures
from slabloader.loader.sampling.randomness import GLOBALS
from slabloader.slabs.backend import allocate
from slabloader.torch_internals import handlers_are_stock

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # the usual multiplier for mixing 64 bits
_NO_DEATHS: FatalSamples = {}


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


def _next_fatal(fatal: FatalSamples, start: int, stop: int) -> int:
    return min([stop, *(row for row in fatal if row >= start)]) if fatal else stop


def spares_in_turn(key: int, count: int) -> Iterator[int]:
    """Each of `count` once."""
    if count:
        step, first = divmod(key % count**2, count)
        yield first
        while math.gcd(step, count) != 1:
            step += 1
        for turn in range(1, count):
            yield (first + turn * step) % count


class _OneAtATime:
    """Reads single samples through __getitems__."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.gives_samples = True  # as opposed to a finished batch

    def __getitem__(self, index: Any) -> Any:
        samples = self._dataset.__getitems__([index])
        if type(samples) is list and len(samples) == 1:
            return samples[0]
        self.gives_samples = False
        return samples


class MapFetcher(Fetcher):
    _torch_seed: Callable[[int], int] | None = None  # of a row of the next fetch(), if each has its own

    def begin(self, epoch_config: EpochConfig, spares: Callable[[], list[Any]]) -> None:
        super().begin(epoch_config, spares)
        config = self._config
        self._dataset, self._batched, self._pad = config.dataset, config.batched, config.recipe.pad
        # Torch hands coroutines on, and under its seeding a collate function may await them itself.
        is_ours = config.seeding == "sample" or (self._writes_rows and not config.is_installed)
        awaits = is_ours and is_async(config.dataset)
        if (awaits or config.concurrency > 1) and not reads_batches(config.dataset):
            self.source = self.source or ConcurrentSource(
                config.dataset, config.concurrency, awaits, self._heartbeat
            )
            self._dataset = self.source
        self._reads_batches = config.batched and reads_batches(config.dataset)
        gathers = self._writes_rows and config.recipe.pad is None and handlers_are_stock()
        self._gather = plan_gather(config.dataset) if gathers else None
        if self._gather is not None and self._gather.reads_files and config.concurrency > 1:
            self._gather = None  # it would wait for one file at a time
        self.is_known = self._gather is not None and self._transform is None
        self._allocate: Any = self._gather and functools.partial(allocate, self._pool)

    def catch_up(self, number: int, indices: Any, retry: RetryPlan | None) -> None:
        saved, random, diagnostics = self.pending, self.generators.snapshot(), self.diagnostics
        assert saved is not None
        holds_some = any(name not in GLOBALS for name in saved.random)
        if holds_some and self.labels is None and not isinstance(indices, Iterator):
            # Many make or seed their generator on first use in a process, which would undo a restore.
            try:
                MapFetcher.fetch(self, number, indices, retry)
            except Exception as error:  # It comes again when the batch is loaded for good.
                if is_from_a_handler(error):
                    self.generators.restore(random)
                    raise
        if holds_some:
            self.generators.search()
        self.diagnostics, self._doing = diagnostics, "restoring the dataset"
        self._restore_dataset(saved)
        self.generators.restore(random | saved.random)
        self.diagnostics, self._doing = diagnostics, "restoring the dataset's random generators"
        self._require_generators(saved.random)
        self.pending = self._doing = None

    def _restore_dataset(self, saved: WorkerState) -> None:
        pass

    def fetch(self, number: int, indices: Any, retry: RetryPlan | None = None) -> Any:
        if self._gather is not None and retry is None and (batch := self._gathered(indices)) is not None:
            return batch if self._transform is None else self._transformed(batch)
        if self._batched and type(indices) is memoryview:
            indices = indices.tolist()
        if self._reads_batches:
            return self._fetch_together(number, indices, retry)
        rows = [indices] if not self._batched else indices if type(indices) is list else list(indices)
        count, fatal = len(rows), _NO_DEATHS if retry is None else retry.fatal
        sink: Any = Builder(self._pool, count, self._pad, True) if self._writes_rows else []
        if self.windows is not None:
            sink.write_into(self.windows)
        at = self.reader.read(self._dataset, rows, 0, _next_fatal(fatal, 0, count) if fatal else count, sink)
        if at == count and self._writes_rows:  # nearly every batch, so it makes as few calls as it can
            self.labels = rows
            return self._built(sink.finish(rows, self._bare), sink, count)
        labels = self._read_on(self._dataset, number, rows, sink, fatal, at)
        if labels is not rows and not labels:
            return self._nothing(Outcome.GAVE_UP if labels is None else Outcome.DROPPED)
        return self._finish(sink, labels)

    def _gathered(self, indices: Any) -> Any:
        """None where the loop over samples must decide, and name the index or the image that is bad."""
        assert self._gather is not None
        if (chosen := _as_int64(indices)) is None:
            return None
        self.reader.work_on_batch(len(chosen))
        try:
            fields = self._gather(chosen, self._allocate, torch.get_num_threads(), self._torch_seed)
        except (IndexError, TypeError, BadImageInBatch) as error:
            if is_from_a_handler(error):
                raise
            return None
        self.samples, self.is_plain, self.labels = len(chosen), self._bare, indices
        values = list(fields.values()) if isinstance(fields, dict) else fields
        if self._pool is not None:
            self._pool.note_batch(sum([field.nbytes for field in values]))
        if self._bare:
            return fields
        tensors = [field.tensor() for field in values]
        return dict(zip(fields, tensors, strict=True)) if isinstance(fields, dict) else tensors

    def _read_on(
        self, source: Any, number: int, rows: list[Any], sink: Any, fatal: FatalSamples, at: int
    ) -> list[Any] | None:
        """Goes on from the bad sample at which the reader stopped, if it did.

        Returns the indices of the samples that went into `sink`: `rows` itself if all did. None to give up.
        """
        count = len(rows)
        if at == count:
            return rows
        labels, bad_spares = rows[:at], set[int]()
        while at < count:
            if at in fatal:
                self.found().bad.append((rows[at], *fatal[at]))
            else:
                self._note_bad(rows[at], self.reader.take_error())
            if self._config.on_error == "replace":
                spares = self.spares()
                for spare in self._candidates(number, at, len(spares)):
                    if bad_spares and len(bad_spares) > self._epoch.limit.allowed(0):
                        return None
                    if spare in bad_spares or count + spare in fatal:
                        continue
                    if self._read_spare(source, spares, spare, at, sink, count):
                        labels.append(spares[spare])
                        break
                    if self._is_no_samples_fault(error := self.reader.take_error()):
                        self._note_bad(spares[spare], error)
                    del error  # see _note_bad
                    bad_spares.add(spare)
                else:
                    return None
            start = at + 1
            at = self.reader.read(source, rows, start, _next_fatal(fatal, start, count), sink)
            labels += rows[start:at]
        self.reader.work_on_batch(count)
        return labels

    def _read_spare(
        self, source: Any, spares: list[Any], spare: int, row: int, sink: Any, offset: int
    ) -> bool:
        return self.reader.read(source, spares, spare, spare + 1, sink, offset) > spare

    def _candidates(self, number: int, row: int, count: int) -> Iterator[int]:
        """In an order that depends on the seed and the row alone."""
        mixed = self._epoch.seed[0]
        for part in (self._epoch.seed[1], number, row):
            mixed = (mixed + part + 1) * _GOLDEN_RATIO % 2**64
            mixed ^= mixed >> 32
        return spares_in_turn(mixed, count)

    def _fetch_together(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        if not hasattr(indices, "__len__"):
            indices = list(indices)
        if retry is not None and retry.narrow:
            return self._narrow_down(number, list(indices), retry.fatal)
        try:
            samples = self._get_items(indices)
        except Exception as error:
            if not self._tolerant or self._is_no_samples_fault(error):
                self._doing = f"loading {failures.name_batch(self._config, indices)}"
                raise
            samples = None
        if self._tolerant and self._lacks_a_sample(samples, indices):
            return self._narrow_down(number, list(indices), _NO_DEATHS)
        return self._collate_items(samples, indices)

    @staticmethod
    def _lacks_a_sample(samples: Any, indices: Any) -> bool:
        is_list = type(samples) is list and len(samples) == len(indices)
        return samples is None or (is_list and any(sample is None for sample in samples))

    def _get_items(self, indices: Any) -> Any:
        self.reader.work_on_batch(len(indices))
        return self.reader.timed(self._dataset.__getitems__, indices)

    def _collate_items(self, samples: Any, indices: Any) -> Any:
        self.labels = indices
        self.reader.work_on_batch(len(indices))
        one_each = type(samples) is list and len(samples) == len(indices)
        return self._collate(samples, indices if one_each else None, len(indices))

    def _narrow_down(self, number: int, rows: list[Any], fatal: FatalSamples) -> Any:
        """Finds the bad samples of a batch that __getitems__ reads together."""
        source, samples, generators = _OneAtATime(self._dataset), list[Any](), self.generators
        before = generators.snapshot()
        try:
            at = self.reader.read(source, rows, 0, _next_fatal(fatal, 0, len(rows)), samples)
            labels = self._read_on(source, number, rows, samples, fatal, at)
        except BaseException:
            generators.restore(before)  # torch would not have made these draws
            raise
        if labels is not rows and not labels:
            return self._nothing(Outcome.GAVE_UP if labels is None else Outcome.DROPPED)
        assert labels is not None
        if labels is not rows and source.gives_samples and self._writes_rows:
            return self._collate_items(samples, labels)
        # Only a call for the whole batch is sure to give what its collate function expects.
        generators.restore(before)
        self._doing = f"loading {failures.name_batch(self._config, labels)}"
        samples = self._get_items(labels)
        self._doing = None
        return self._collate_items(samples, labels)
