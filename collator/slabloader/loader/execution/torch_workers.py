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
from slabloader.loader.config import Config
from slabloader.loader.execution.inline import LocalIterator
from slabloader.loader.iterator import EpochIterator
from slabloader.loader.progress import Carryover, Epoch
from slabloader.loader.runtime import Runtime
from slabloader.torch_internals import become_worker
from slabwatch.beats import batch_delivered

if TYPE_CHECKING:
    from slabloader.loader.dataloader import DataLoader


def portable_iterator(loader: "DataLoader[Any]", config: Config, runtime: Runtime) -> EpochIterator:
    """Torch's workers cannot skip or replace a sample, so that is done without workers."""
    if config.workers and config.on_error == "raise":
        return TorchWorkersIterator(loader, config, runtime)
    return _InProcessIterator(loader, dataclasses.replace(config, workers=0), runtime)


class _InProcessIterator(LocalIterator):
    def _hand_over(self) -> Carryover:
        return Carryover(self._runtime.next_epoch_number())


def _set_up_worker(base_seed: int, workers: int, own_set_up: Any, worker_id: int) -> None:
    become_worker(worker_id, workers, base_seed, get_worker_info().dataset)  # type: ignore[union-attr]
    stack_into(None)
    if own_set_up is not None:
        own_set_up(worker_id)


def _collate(config: Config, samples: Any) -> list[Any]:
    batch, _ = config.recipe.collate(samples, None)
    count = len(samples) if config.batched and isinstance(samples, list) else 1
    return [batch if config.batch_transform is None else config.batch_transform(batch), count]


class _Draws:
    """The current epoch's source, as a sampler."""

    epoch: Epoch

    def __iter__(self) -> Iterator[Any]:
        source = self.epoch.source
        for number in itertools.count(self.epoch.progress.position):
            source.reach(number + 1)
            if number >= source.drawn:
                return
            indices = source.get(number)
            yield indices.tolist() if type(indices) is memoryview else indices


class TorchWorkersIterator(EpochIterator):
    _inner: torch.utils.data.DataLoader[Any] | None = None

    def _start(self) -> None:
        config, epoch = self._config, self._epoch
        self._runtime.pins = self._pins
        if self._inner is None:
            self._draws = _Draws()
            self._inner = self._torch_loader(epoch.start.base_seed)
        self._draws.epoch = epoch
        self._batches: Iterator[Any] = iter(self._inner)
        if config.is_stream:
            self._batches = itertools.islice(self._batches, epoch.progress.position, None)

    def _torch_loader(self, base_seed: int) -> torch.utils.data.DataLoader[Any]:
        config = self._config
        indices: dict[str, Any] = {"batch_size": config.batch_size, "drop_last": config.drop_last}
        if not config.is_stream:
            indices = (
                {"batch_sampler": self._draws}
                if config.batched
                else {"batch_size": None, "sampler": self._draws}
            )
        return torch.utils.data.DataLoader(
            config.dataset,
            **indices,
            num_workers=config.workers,
            collate_fn=functools.partial(_collate, dataclasses.replace(config, dataset=None)),
            pin_memory=self._pins,
            timeout=config.timeout,
            worker_init_fn=functools.partial(
                _set_up_worker, base_seed, config.workers, config.worker_init_fn
            ),
            multiprocessing_context=config.start_method,
            generator=torch.Generator().manual_seed(base_seed),  # the real one has been drawn from already
            prefetch_factor=config.prefetch_factor,
            persistent_workers=config.persistent,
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

    def _hand_over(self) -> Carryover:
        if self._is_waiting_to_resume:
            return self._carryover
        return Carryover(self._runtime.next_epoch_number(), self._epoch.start.base_seed)
