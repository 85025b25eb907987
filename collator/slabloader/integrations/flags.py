"""Fits the options of `install()` to one loader. One that cannot work there is left out, with its reason."""

import dataclasses
from typing import Any

from torch.utils.data import IterableDataset

from slabloader.datasets.protocols import class_keeps_state, is_told_the_epoch, reads_batches
from slabloader.integrations.evaluation import why_it_evaluates
from slabloader.integrations.registry import Record
from slabloader.introspect.digest import digest
from slabloader.introspect.walk import held
from slabloader.loader import hooks
from slabloader.loader.dataloader import new_iterator
from slabloader.loader.hooks import Options

_DEFAULTS = Options()
_SEEDED = "seeding", "prefetch_next_epoch", "concurrency"


def _roots(loader: Any) -> dict[str, object]:
    return {"dataset": loader.dataset, "collate": loader.collate_fn, "init": loader.worker_init_fn}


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
    return options


class _Kept:
    """What the workers that a flag keeps were started from."""

    options: Options | None = None
    digest = b""


def iterator_for(loader: Any, options: Options) -> Any:
    """A script without persistent workers may change its dataset between epochs, or keep two iterators.

    So the last epoch's workers go on only if it was whole, and the dataset is as they have it.
    """
    if loader.persistent_workers or not (options.persistent_workers or options.prefetch_next_epoch):
        return new_iterator(loader, options)
    kept, now = hooks.notes(loader, _Kept), digest(_roots(loader))
    last, position = vars(loader).get("_iterator"), hooks.position(loader)
    is_whole = position is not None and (
        position.is_finished or (hasattr(loader.sampler, "__len__") and position.batches >= len(loader))
    )
    if last is not None and is_whole and (kept.options, kept.digest) == (options, now):
        last._reset(loader)
        return last
    vars(loader)["_iterator"] = last = None
    vars(loader)["_iterator"] = iterator = new_iterator(loader, options)
    kept.options, kept.digest = options, now
    return iterator
