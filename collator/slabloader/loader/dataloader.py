"""The drop-in for torch's DataLoader."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch.utils.data
from torch.utils.data import Dataset, Sampler

from slabloader import messages
from slabloader.loader import hooks
from slabloader.loader.config import (
    DefaultPrefetch,
    Loader,
    Options,
    choose_seeding,
    own_options,
    read_config,
    timeout_in_seconds,
    worker_count,
)
from slabloader.loader.fetch.fast import check_before_forking
from slabloader.loader.report.bad_samples import BadSample
from slabloader.loader.runtime import Runtime, runtime_of
from slabloader.loader.torch_names import iterator_class
from slabloader.system.native import NATIVE, warn_portable
from slabloader.torch_internals import BaseIterator, not_compiled

_T_co = TypeVar("_T_co", covariant=True)
_Self = TypeVar("_Self", bound="DataLoader[Any]")


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """Torch's DataLoader, with the same batches, written into reused slabs by supervised workers.

    It takes every argument of torch's. Sizes are bytes or text (`"2GiB"`). Times, torch's `timeout` included,
    are seconds or text (`"90s"`). A size so small that it must lack its unit is refused.

    Args:
        sample_timeout: Replace a worker that spends this long on one sample, or in `worker_init_fn`. A step
            that covers a whole batch, such as a collate function, gets this times the batch size. With None,
            nothing is killed, and a warning after 60 s gives the index and the stack.
        max_retries: How often a batch is tried again after its worker died or stuck.
        on_error: What a bad sample gets: `"raise"`, `"skip"` or `"replace"`.
        on_worker_death: With `"verify"`, a new worker first shows that it loads what the old one did, and
            otherwise the death is a `WorkerError`. With `"replace"` it is taken on trust, for mosaic buffers
            and unseeded noise. `"raise"` stops, as torch does. This also holds for `sample_timeout` and
            `worker_memory_limit`.
        max_bad_fraction: An epoch fails once a larger share of its samples than this is bad.
        worker_memory_limit: Replace a worker, between batches, whose private memory passes this. Slabs,
            mapped files and pages that it shares with the trainer do not count.
        prefetch_memory: A cap on the batches prepared ahead, by default a quarter of this rank's share of the
            free memory. It goes by the latest batches, so a sudden larger one can pass it briefly.
        batch_transform: Called on each collated batch, in the worker, before pinning.
        stream_resume: How a stream is brought back after a resume or a worker's death: `"auto"`, `"state"`,
            `"replay"` or `"restart"`.
        snapshot_every_n_steps: After how many batches a sampler's or dataset's own state is taken. The
            batches since are replayed, so `state_dict()` is exact anyway. None keeps the cost to about 2%.
            0 takes none within an epoch, so a resume replays that from its start.
        seeding: `"torch"` gives torch's order and random numbers. With `"sample"`, a sample's random numbers
            follow from the seed, the epoch, the rank and its position, and any free worker loads it. None is
            `"sample"` if `num_workers="auto"` or one of the next two needs that, and else `"torch"`.
        prefetch_next_epoch: Start on the next epoch before `iter()` asks for it. Needs `persistent_workers`.
        concurrency: How many samples each worker, or the trainer if there is none, has in flight.
        fast_samples: Known datasets and steps run natively, with the same bytes and draws. False leaves them
            to their libraries. `"verify"` loads every sample both ways, and raises at the first difference.
        device: Every tensor of a batch arrives on this device, copied while an earlier step runs.

    `sample_timeout`, `max_retries`, `worker_memory_limit` and `prefetch_memory` need workers.

    Workers fork, unless the program has set another default method before the first of them start. They also
    fork if that method cannot carry the dataset, as with a lambda or a notebook's class.

    An exception from the dataset keeps its type and attributes, and the iterator goes on with the next batch.
    Its message gains the index, the worker, the rank, the worker's traceback, and the result of the dataset's
    `describe(index)` if it has that method. Where the message has no room, these come as a note. An exception
    that cannot be pickled arrives as its nearest base class that can.
    """

    __module__ = "slabloader"
    # A pickle from before these were arguments lacks them, and gets these values.
    stream_resume = "auto"
    snapshot_every_n_steps: int | None = None
    seeding: str | None = None
    prefetch_next_epoch = False
    concurrency = 1
    on_worker_death = "verify"
    fast_samples: bool | str = True
    # It is set only if it was given, since a program or a subclass may have a `device` of its own.
    device: Any
    _has_device = False

    # Lightning rebuilds a loader from the attributes that are named after its arguments, so each is
    # named here, and stored as it was given.
    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float | str = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        sample_timeout: float | str | None = None,
        max_retries: int = 2,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        on_worker_death: Literal["verify", "replace", "raise"] = "verify",
        max_bad_fraction: float = 0.05,
        worker_memory_limit: int | str | None = None,
        prefetch_memory: int | str | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        stream_resume: Literal["auto", "state", "replay", "restart"] = "auto",
        snapshot_every_n_steps: int | None = None,
        seeding: Literal["torch", "sample"] | None = None,
        prefetch_next_epoch: bool = False,
        concurrency: int = 1,
        fast_samples: bool | Literal["verify"] = True,
        device: torch.device | str | int | None = None,
    ) -> None:
        workers = worker_count(num_workers)
        if prefetch_factor is None and workers:
            prefetch_factor = DefaultPrefetch(2)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout_in_seconds(timeout),
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.sample_timeout = sample_timeout
        self.max_retries = max_retries
        self.on_error = on_error
        self.on_worker_death = on_worker_death
        self.max_bad_fraction = max_bad_fraction
        self.worker_memory_limit = worker_memory_limit
        self.prefetch_memory = prefetch_memory
        self.batch_transform = batch_transform
        self.stream_resume = stream_resume
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self.seeding = seeding
        self.prefetch_next_epoch = prefetch_next_epoch
        self.concurrency = concurrency
        self.fast_samples = fast_samples
        if device is not None:
            self.device, self._has_device = device, True
        own_options(self)
        choose_seeding(self, self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, worker_count(value) if name == "num_workers" else value)

    @property
    def _runtime(self) -> Runtime:
        return runtime_of(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the arguments alone."""
        return {**vars(self), "_own_runtime": None, "_iterator": None}

    @not_compiled
    def __iter__(self) -> BaseIterator:
        runtime = self._runtime
        for each in hooks.REGISTERED:
            each.before_iter(self)
        runtime.take_back_a_look()
        if self.persistent_workers and self.num_workers:
            if (iterator := self._iterator) is not None:
                iterator._reset(self)
                return iterator
            # This avoids __setattr__, whose calls Lightning replays on the loader that it rebuilds.
            iterator = vars(self)["_iterator"] = self._get_iterator()
            return iterator
        iterator = self._get_iterator()
        if runtime.read_ahead is not None and not self.num_workers and choose_seeding(self, self) == "torch":
            iterator = runtime.read_ahead.watch(iterator, runtime.saved.own if runtime.saved else None)
        return iterator

    def _get_iterator(self) -> BaseIterator:
        """Torch's private name, which subclasses call and override."""
        return new_iterator(self)

    def close(self) -> None:
        """Ends the workers and frees the slabs, as leaving a `with` block or dropping the loader does.

        Batches stay valid, and `iter()` starts again.
        """
        hooks.close(self)

    def discard_prefetched(self) -> None:
        """Drops what was loaded ahead, after a change to the dataset's files or shared memory.

        Only sample seeding can load a batch again. Under torch's seeding, the rest of an epoch that workers
        have loaded ahead raises, and `iter()` begins the next.
        """
        self._runtime.discard_prefetched()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def bad_samples(self) -> list[BadSample]:
        """The bad samples of the latest epoch, in order, each with `index`, `error` and `description`.

        The first five errors of each worker carry their traceback. In a stream, `index` counts from the start
        of that worker's stream.
        """
        epoch = self._runtime.epoch
        return [] if epoch is None else list(epoch.bad_samples.records)

    def stats(self) -> dict[str, Any]:
        """Counts and times since the loader was made.

        - `batches`, `samples`, `epochs`: delivered or begun so far.
        - `wait_s`: the trainer's time in `next()`, apart from waiting for the GPU.
        - `start_s`: its time in `iter()` and in waiting for each epoch's first batch.
        - `loop_s`: the time from each `iter()` to its latest `next()`, training included.
        - `wait_share`: the share of `loop_s` that was spent in `iter()` and `next()`.
        - `fetch_s`, `collate_s`: the workers' time in the dataset, and in the rest of making batches.
        - `cpu_share`: CPU time over clock time while batches are made. It is low where samples wait.
        - `workers`, `restarts`: the workers now running, and those replaced so far.
        - `pool_bytes`, `pinned`: the memory that the slabs hold now, and whether it is pinned.
        - `bad_samples`: the samples skipped or replaced.
        - `fallbacks`: the fields that torch had to collate, as in `Collator.stats`.
        - `profile`: under `install(profile=True)`, the `name`, `computing_s` and `waiting_s` of each part of
          the work, over all processes.
        - `fast_samples`: for the dataset and each of its steps, its `name`, whether it is `fast`, and the
          `reason` if not.
        - `slowest_samples`: the ten slowest as `(index, seconds)`, of those loaded one at a time. Among
          samples that take microseconds only some are timed exactly, and the rest show from about 10 ms.
        """
        return self._runtime.statistics()

    def state_dict(self) -> dict[str, Any]:
        """The batches delivered so far, in plain values that `torch.load(weights_only=True)` accepts.

        The state is that of the iterator that began or delivered last. A look at one or two batches from
        inside the loop does not count. If it is unclear which of two open iterators is the training loop,
        this raises. The count of bad samples is saved, and their records are not.
        """
        states = (each.checkpoint(self) for each in hooks.REGISTERED)
        return next(filter(None, states), None) or self._runtime.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next `iter()` go on from a saved state. An empty dict means a fresh start.

        The state takes effect at the first `next()`. A look at the data, such as `next(iter(loader))`, does
        not use it up. A resume that cannot be confirmed raises.
        """
        if not any(each.load(self, state_dict) for each in hooks.REGISTERED):
            self._runtime.load_state_dict(self, state_dict)


def new_iterator(loader: Loader, options: Options | None = None) -> BaseIterator:
    """Serves the drop-in, or with `options` any other loader."""
    runtime, config = runtime_of(loader), read_config(loader, options)
    if config.timeout and not config.workers:
        raise AssertionError("timeout needs workers: a loader with num_workers=0 requires timeout == 0")
    if config.workers and config.prefetch_factor <= 0:
        raise AssertionError("prefetch_factor must be greater than 0 for a loader with workers")
    if loader.pin_memory and loader.pin_memory_device:
        warnings.warn(
            "pin_memory_device is deprecated, the current accelerator will be used as the device,"
            f"ignore pin_memory_device='{loader.pin_memory_device}'.",
            stacklevel=3,
        )
    if not config.workers and runtime.epoch is None:
        for name in ("sample_timeout", "worker_memory_limit"):
            if getattr(config, name) is not None:
                messages.warn(f"{name} has no effect with num_workers=0: there is no worker to replace.")
    loader.check_worker_number_rationality()
    if not NATIVE:
        warn_portable()
    check_before_forking(config)
    return iterator_class(config)(loader, config, runtime)
