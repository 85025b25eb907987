"""Fits the options of `install()` to one loader. One that cannot work there is left out, with its reason."""

import dataclasses
import io
import os
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from slabloader.datasets.protocols import class_keeps_state, is_told_the_epoch, reads_batches
from slabloader.integrations.evaluation import why_it_evaluates
from slabloader.integrations.registry import Record
from slabloader.introspect.digest import survey
from slabloader.introspect.walk import held
from slabloader.loader import hooks
from slabloader.loader.dataloader import new_iterator
from slabloader.loader.hooks import Options

_DEFAULTS = Options()
_LONGEST_CHECK_S = 0.25  # of CPU time
_SEEDED = "seeding", "prefetch_next_epoch", "concurrency"


def _roots(loader: Any) -> dict[str, object]:
    return {"dataset": loader.dataset, "collate": loader.collate_fn, "init": loader.worker_init_fn}


def _has_a_position(value: Any) -> bool:
    """Threads share it, and processes share or repeat it."""
    if issubclass(type(value), io.BufferedReader | io.BufferedRandom | io.FileIO | io.TextIOWrapper):
        return not value.closed and value.readable() and value.seekable()
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase | IterableDataset)


def fitted(loader: Any, options: Options, record: Record) -> Options:
    def leave_out(reason: str, *names: str) -> None:
        nonlocal options
        for name in names:
            if getattr(options, name) != getattr(_DEFAULTS, name):
                record.left_out[name] = reason
                options = dataclasses.replace(options, **{name: getattr(_DEFAULTS, name)})

    dataset = loader.dataset
    if options.loader is None and options.on_error != "raise" and (why := why_it_evaluates(loader)):
        leave_out(f"it is for training, and {why}", "on_error")
    if isinstance(dataset, IterableDataset):
        leave_out("a stream's samples have no positions", *_SEEDED)
        if options.workers != loader.num_workers:
            leave_out("on another number of workers, a stream may repeat or lose samples", "workers")
        if not loader.persistent_workers:
            leave_out("a stream may go on in a worker where it would have started over", "persistent_workers")
    elif class_keeps_state(dataset):
        leave_out("the dataset keeps a state, which depends on the samples that each worker gets", *_SEEDED)
    elif reads_batches(dataset) and loader.batch_sampler is not None:
        leave_out("the dataset's __getitems__ reads a whole batch in one call", "concurrency")
    if options.concurrency > 1 and held(_roots(loader), _has_a_position):
        leave_out(
            "the dataset holds an open file or an iterator, whose position threads would share", "concurrency"
        )
    if (options.workers or 0) > loader.num_workers < 2:
        # Each worker gets its own position in a file that is only read.
        found = held(_roots(loader), _has_a_position)
        if any(not isinstance(each, io.IOBase) or each.writable() for each in found):
            leave_out(
                "the dataset holds a writable file or an iterator, which workers cannot share", "workers"
            )
    if options.workers == 0 and loader.timeout:
        leave_out("the loader's timeout needs workers", "workers")
    if not (loader.num_workers if options.workers is None else options.workers):
        leave_out("this loader has no workers", "persistent_workers", "prefetch_next_epoch", "worker_threads")
        if loader.batch_sampler is None:
            leave_out("with no workers and no batches, only one sample is ever wanted", "concurrency")
        options = dataclasses.replace(options, sample_timeout=None, worker_memory_limit=None)
    elif (options.persistent_workers or options.prefetch_next_epoch) and held(
        _roots(loader), is_told_the_epoch
    ):
        kept = ["persistent_workers"] * (not loader.persistent_workers)
        leave_out(
            "workers that outlive an epoch would miss the dataset's set_epoch", "prefetch_next_epoch", *kept
        )
    if _is_kept_by_a_flag(loader, options) and not hooks.notes(loader, _Kept).can_check(loader):
        reason = "a check that the dataset has not changed between epochs takes longer than new workers do"
        leave_out(reason, "persistent_workers", "prefetch_next_epoch")
    return options


def _is_kept_by_a_flag(loader: Any, options: Options) -> bool:
    return not loader.persistent_workers and (options.persistent_workers or options.prefetch_next_epoch)


class _Kept:
    """What the workers that a flag keeps were started from, and what new ones would be."""

    options: Options | None = None
    then: Any = None
    now: Any = None
    _is_too_slow = False

    def can_check(self, loader: Any) -> bool:
        if not self._is_too_slow:
            began, found = time.thread_time(), survey(_roots(loader))
            # The handles are held, so that no new one can get the id of an old one.
            self.now = found.digest, [id(each) for _, each in found.handles], dict(os.environ), found.handles
            hooks.stats_of(loader).iter_s += (seconds := time.thread_time() - began)
            self._is_too_slow = seconds > _LONGEST_CHECK_S
        return not self._is_too_slow


def iterator_for(loader: Any, options: Options, record: Record) -> Any:
    """A script without persistent workers may change its dataset between epochs, or keep two iterators.

    So the last epoch's workers go on only if it was whole, and the dataset is as they have it.
    """
    if not _is_kept_by_a_flag(loader, options):
        if not loader.persistent_workers:
            vars(loader)["_iterator"] = None
        return new_iterator(loader, options)
    kept, last, position = hooks.notes(loader, _Kept), vars(loader).get("_iterator"), hooks.position(loader)
    if last is not None and position is not None and kept.options == options:
        has_length = hasattr(loader.sampler, "__len__")
        if kept.then[:-1] != kept.now[:-1]:
            reason = "the dataset or the environment has changed between epochs, which needs new workers"
        elif not position.is_finished and not (has_length and position.batches >= len(loader)):
            reason = "an epoch was cut short, and its iterator may still be in use"
        else:
            last._reset(loader)
            return last
        for name in ("persistent_workers", "prefetch_next_epoch"):
            record.left_out |= {name: reason} if getattr(options, name) else {}
    vars(loader)["_iterator"] = last = None
    vars(loader)["_iterator"] = iterator = new_iterator(loader, options)
    kept.options, kept.then = options, kept.now
    return iterator
