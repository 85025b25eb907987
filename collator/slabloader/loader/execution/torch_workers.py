"""Outside Linux: the same batches, from torch's own workers."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import get_worker_info

from slabloader.collate.recipe import stack_into
from slabloader.loader.config import Settings
from slabloader.loader.execution.inline import LocalIterator
from slabloader.loader.iterator import EpochIterator
from slabloader.loader.progress import Epoch, Heritage
from slabloader.loader.runtime import Runtime
from slabloader.torch_internals import become_worker
from slabwatch.beats import batch_delivered

if TYPE_CHECKING:
    from slabloader.loader.dataloader import DataLoader


def portable_iterator(loader: "DataLoader[Any]", settings: Settings, runtime: Runtime) -> EpochIterator:
    """Torch's workers cannot skip or replace a sample, so that is done without workers."""
    if settings.workers and settings.on_error == "raise":
        return TorchWorkersIterator(loader, settings, runtime)
    return _InProcessIterator(loader, dataclasses.replace(settings, workers=0), runtime)


class _InProcessIterator(LocalIterator):
    def _hand_over(self) -> Heritage:
        return Heritage(self._runtime.next_epoch_number())


def _set_up_worker(base_seed: int, workers: int, own_set_up: Any, worker_id: int) -> None:
    become_worker(worker_id, workers, base_seed, get_worker_info().dataset)  # type: ignore[union-attr]
    stack_into(None)
    if own_set_up is not None:
        own_set_up(worker_id)


def _collate(settings: Settings, samples: Any) -> list[Any]:
    batch, _ = settings.recipe.collate(samples, None)
    count = len(samples) if settings.batched and isinstance(samples, list) else 1
    return [batch if settings.batch_transform is None else settings.batch_transform(batch), count]


class _Draws:
    """The current epoch's feed, as a sampler."""

    epoch: Epoch

    def __iter__(self) -> Iterator[Any]:
        feed = self.epoch.feed
        for number in itertools.count(self.epoch.progress.position):
            feed.reach(number + 1)
            if number >= feed.drawn:
                return
            indices = feed.get(number)
            yield indices.tolist() if type(indices) is memoryview else indices


class TorchWorkersIterator(EpochIterator):
    _inner: torch.utils.data.DataLoader[Any] | None = None

    def _start(self) -> None:
        settings, epoch = self._settings, self._epoch
        self._runtime.pins = self._pins
        if self._inner is None:
            self._draws = _Draws()
            self._inner = self._torch_loader(epoch.opening.base_seed)
        self._draws.epoch = epoch
        self._batches: Iterator[Any] = iter(self._inner)
        if settings.is_stream:
            self._batches = itertools.islice(self._batches, epoch.progress.position, None)

    def _torch_loader(self, base_seed: int) -> torch.utils.data.DataLoader[Any]:
        settings = self._settings
        indices: dict[str, Any] = {"batch_size": settings.batch_size, "drop_last": settings.drop_last}
        if not settings.is_stream:
            indices = (
                {"batch_sampler": self._draws}
                if settings.batched
                else {"batch_size": None, "sampler": self._draws}
            )
        return torch.utils.data.DataLoader(
            settings.dataset,
            **indices,
            num_workers=settings.workers,
            collate_fn=functools.partial(_collate, dataclasses.replace(settings, dataset=None)),
            pin_memory=self._pins,
            timeout=settings.timeout,
            worker_init_fn=functools.partial(
                _set_up_worker, base_seed, settings.workers, settings.worker_init_fn
            ),
            multiprocessing_context=settings.start_method,
            generator=torch.Generator().manual_seed(base_seed),  # the real one has been drawn from already
            prefetch_factor=settings.prefetch_factor,
            persistent_workers=settings.persistent,
        )

    def _next(self) -> Any:
        if not self._is_running:
            self._resume_or_stop()
        epoch, stats, began = self._epoch, self._stats, time.perf_counter()
        progress = epoch.progress
        epoch.forget_old_batches()
        try:
            batch, samples = next(self._batches)
        except StopIteration:
            self._finish()
            raise
        except Exception:
            epoch.progress = epoch.note_failure(progress._replace(position=progress.position + 1), {})
            raise
        epoch.earlier, epoch.previous = epoch.previous, progress
        epoch.progress = progress._replace(position=progress.position + 1, samples=progress.samples + samples)
        seconds = time.perf_counter() - began
        stats.batches, stats.samples, stats.wait_s = (
            stats.batches + 1,
            stats.samples + samples,
            stats.wait_s + seconds,
        )
        batch_delivered(samples, seconds)
        return batch

    def _release(self) -> None:
        self._inner, self._batches = None, iter(())

    def _hand_over(self) -> Heritage:
        if self._is_waiting_to_resume:
            return self._heritage
        return Heritage(self._runtime.next_epoch_number(), self._epoch.opening.base_seed)
