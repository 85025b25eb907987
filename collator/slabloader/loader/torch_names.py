"""The private names and classes of torch's iterators that programs rely on, answered by ours.

ultralytics ends `_workers`, memory monitors read their pids, Lightning and PyG test for torch's classes,
and mmengine skips batches with `_next_index`. `_reset`, `_shutdown_workers` and `_num_yielded` are the
iterator's own. Torch's queues, fetcher and sampler iterator have no likeness here, and are refused.
"""

import operator
from typing import Any, NoReturn

from slabloader import messages
from slabloader.loader.config import Config, Loader
from slabloader.loader.iterator import EpochIterator, State
from slabloader.loader.runtime import Runtime
from slabloader.torch_internals import (
    ITERATOR_STATE,
    BaseIterator,
    MultiProcessIterator,
    SingleProcessIterator,
    dataset_kind,
)

_SKIPS_BY_LOADING = (
    "_next_index() was called on an iterator that has workers. It loads the next batch and drops it. Torch's "
    "leaves out a later one, after those that it has prefetched, so the first batches from here on differ "
    "from torch's. Skip with next(iterator) to get the same from both."
)


def _alias(path: str) -> Any:
    return property(operator.attrgetter(path))


def _refusal(name: str) -> property:
    """It refuses an assignment too, which would otherwise be ignored, and change the batches in silence."""

    def refuse(*_: object) -> NoReturn:
        raise AttributeError(
            f"{name} is a private part of torch's iterator, which slabloader's does not have. Use torch's "
            "DataLoader for this loader. Under slabloader run or install(), call iter(loader) in the "
            f"function or class that uses {name}, which keeps that loader on torch."
        )

    return property(refuse, refuse)


class _Common(EpochIterator):
    _dataset = _alias("_config.dataset")
    _auto_collation = _alias("_config.batched")
    _drop_last = _alias("_config.drop_last")
    _num_workers = _alias("_config.workers")
    _persistent_workers = _alias("_config.persistent")
    _timeout = _alias("_config.timeout")
    _index_sampler = _alias("_order.sampler")
    _base_seed = _alias("_epoch.start.base_seed")
    _pin_memory = _alias("_pins")
    _rank = _alias("_config.rank")
    _world_size = _alias("_config.world_size")

    @property
    def next(self) -> Any:
        """It exists only where a program has given torch's class this old name back."""
        if not hasattr(BaseIterator, "next"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'next'")
        return self.__next__

    def __init__(self, loader: Loader, config: Config, runtime: Runtime) -> None:
        self._collate_fn, self._dataset_kind = loader.collate_fn, dataset_kind(loader)
        super().__init__(loader, config, runtime)

    def _next_data(self) -> Any:
        return next(self)

    def _due_indices(self) -> tuple[int, Any]:
        """Returns the number of the batch that comes next, and what the sampler gave for it."""
        if self._state is not State.RUNNING or self._executor.is_broken:
            self._resume_or_raise()
        source, number = self._epoch.source, self._epoch.progress.undelivered(0)
        source.reach(number + 1)
        if number >= source.drawn:
            raise StopIteration
        indices = source.get(number)
        return number, indices.tolist() if type(indices) is memoryview else indices


for _name in ITERATOR_STATE:
    setattr(_Common, _name, _refusal(_name))


class SingleProcessEpochIterator(_Common, SingleProcessIterator):
    def _next_index(self) -> Any:
        """Passes over a batch without loading it. As in torch, a stream does not move."""
        number, indices = self._due_indices()
        if not self._config.is_stream:
            self._executor.ready, self._epoch.progress = None, self._epoch.progress.after(number, 0, 0, None)
        return indices


class MultiProcessEpochIterator(_Common, MultiProcessIterator):
    _prefetch_factor = _alias("_config.prefetch_factor")
    _in_order = _alias("_config.in_order")
    _worker_init_fn = _alias("_config.worker_init_fn")
    _has_skipped = False

    # PyG calls this. The workers end by themselves when the iterator goes, and a finalizer that ran Python
    # code would swallow a Ctrl-C.
    __del__: Any = staticmethod(tuple)

    @property
    def _workers(self) -> list[Any]:  # type: ignore[override]
        """As in torch, this also lists the workers that have ended."""
        return [process for process in self._executor.processes if process.pid is not None]

    @property
    def _shutdown(self) -> bool:  # type: ignore[override]
        return self._state is not State.RESUMING and not self._executor.running_workers()

    def _next_index(self) -> Any:
        _, indices = self._due_indices()
        if not self._config.is_stream:
            if not self._has_skipped:
                self._has_skipped = True
                messages.warn(_SKIPS_BY_LOADING)
            next(self)
        return indices


def iterator_class(config: Config) -> type[EpochIterator]:
    return MultiProcessEpochIterator if config.workers else SingleProcessEpochIterator
