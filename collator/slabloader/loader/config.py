"""A loader's arguments, checked, and as they stood at iter(). Workers get them, so no sampler is here."""

import dataclasses
import datetime
import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from slabloader import messages
from slabloader.collate.collator import Collator
from slabloader.collate.recipe import Recipe
from slabloader.datasets.cache.pixels import PixelCache
from slabloader.datasets.cache.sizes import cache_size
from slabloader.datasets.protocols import class_keeps_state, reads_batches
from slabloader.system.cpus import cpus_of_this_rank
from slabwatch.units import parse_size, parse_time

_CHOICES = {
    "on_error": ("raise", "skip", "replace"),
    "on_worker_death": ("verify", "replace", "raise"),
    "stream_resume": ("auto", "state", "replay", "restart"),
}
# Bare numbers in these ranges can only be meant as MB or GB.
_UNLIKELY_BYTES = {"worker_memory_limit": range(1, 1 << 20), "prefetch_memory": range(1, 1 << 16)}


@dataclasses.dataclass(frozen=True)
class Config:
    dataset: Any
    is_installed: bool  # The loader is torch's own class, under install(), so it has no state to save.
    is_stream: bool
    batched: bool
    batch_size: int | None
    usual_rows: int  # of a batch, as far as its sampler says
    drop_last: bool
    recipe: Recipe
    has_collator: bool  # The program has given a Collator, so it expects that one's errors.
    pin_memory: bool
    pins_in_place: bool  # Slabs may be registered with the driver. Otherwise pinning copies, as in torch.
    device: Any  # as it was given
    workers: int
    worker_init_fn: Callable[[int], None] | None
    persistent: bool
    prefetch_factor: int
    in_order: bool
    timeout: float
    start_method: str | None
    world_size: int
    rank: int
    log_rank: int | None

    sample_timeout: float | None
    max_retries: int
    on_error: str
    on_worker_death: str
    max_bad_fraction: float
    worker_memory_limit: int | None
    prefetch_memory: int | None
    batch_transform: Callable[[Any], Any] | None
    stream_resume: str
    snapshot_every_n_steps: int | None

    seeding: str
    scales_workers: bool  # `workers` is then the most
    has_default_prefetch: bool  # Sample seeding may then load further ahead.
    prefetch_next_epoch: bool
    concurrency: int

    fast_samples: bool | str
    cache: PixelCache | None


class AutoWorkers(int):
    """num_workers="auto". Torch and the frameworks see the most that it may start, and pass it on whole."""

    def __new__(cls) -> "AutoWorkers":
        return super().__new__(cls, cpus_of_this_rank())

    def __reduce__(self) -> tuple[Any, ...]:
        return AutoWorkers, ()


class DefaultPrefetch(int):
    """A prefetch_factor that nobody has asked for."""


def worker_count(given: Any) -> Any:
    """Numbers are left to torch."""
    if not isinstance(given, str):
        return given
    if (text := given.strip().lower()) != "auto" and not text.isdecimal():
        raise ValueError(f'num_workers must be a number or "auto", but got {given!r}.')
    return AutoWorkers() if text == "auto" else int(text)


class _Cache:
    """It outlasts each epoch's workers and loaders, until uninstall(). The first loader makes it."""

    def __init__(self, size: int) -> None:
        self._size = size

    @functools.cached_property
    def pixels(self) -> PixelCache | None:
        return PixelCache.of_machine(self._size) if self._size else None


@dataclasses.dataclass(frozen=True)
class Options:
    """Stands in for the drop-in's own arguments, for a loader whose attributes are not ours."""

    sample_timeout: float | str | None = None
    max_retries: int = 2
    on_error: str = "raise"
    max_bad_fraction: float = 0.05
    worker_memory_limit: int | str | None = None
    prefetch_memory: int | str | None = None
    batch_transform: Callable[[Any], Any] | None = None
    stream_resume: str = "auto"
    snapshot_every_n_steps: int | None = None
    seeding: str | None = "torch"
    prefetch_next_epoch: bool = False
    concurrency: int = 1
    on_worker_death: str = "verify"
    pin: str = "copy"
    prefetch_factor: int | None = None  # in place of the loader's own
    fast_samples: bool | str = True
    cache: Any = None  # a size, which becomes a _Cache

    def __post_init__(self) -> None:
        own_options(self)
        if (factor := self.prefetch_factor) is not None and not _is_count(factor, 1):
            raise ValueError(f"prefetch_factor must be an integer, 1 or more, but got {factor!r}.")
        if self.pin not in ("copy", "in-place"):
            raise ValueError(f'pin must be "copy" or "in-place", but got {self.pin!r}.')
        if self.cache is not None and not isinstance(self.cache, _Cache):
            object.__setattr__(self, "cache", _Cache(cache_size(self.cache, "install", "cache")))


def own_options(loader: Any) -> dict[str, Any]:
    """The arguments that torch's loader lacks, parsed, from the drop-in or from Options."""
    retries, fraction, transform = loader.max_retries, loader.max_bad_fraction, loader.batch_transform
    for name, (*others, last) in _CHOICES.items():
        if (given := getattr(loader, name)) not in (*others, last):
            listed = ", ".join(f'"{choice}"' for choice in others)
            raise ValueError(f'{name} must be {listed} or "{last}", but got {given!r}.')
    every = loader.snapshot_every_n_steps
    if every is not None and not _is_count(every, 0):
        raise ValueError(f"snapshot_every_n_steps must be None or an integer, 0 or more, but got {every!r}.")
    if not _is_count(retries, 0):
        raise ValueError(f"max_retries must be an integer, 0 or more, but got {retries!r}.")
    if not _is_count(loader.concurrency, 1):
        raise ValueError(f"concurrency must be an integer, 1 or more, but got {loader.concurrency!r}.")
    if loader.seeding not in (None, "torch", "sample"):
        raise ValueError(f'seeding must be None, "torch" or "sample", but got {loader.seeding!r}.')
    if loader.prefetch_next_epoch not in (True, False):
        raise ValueError(
            f"prefetch_next_epoch must be True or False, but got {loader.prefetch_next_epoch!r}."
        )
    if loader.fast_samples not in (True, False, "verify"):
        raise ValueError(f'fast_samples must be True, False or "verify", but got {loader.fast_samples!r}.')
    if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) <= 1:
        raise ValueError(f"max_bad_fraction must be from 0 to 1, as in 0.05 for 5%, but got {fraction!r}.")
    if transform is not None and not callable(transform):
        raise TypeError(f"batch_transform must be a function of one batch, but got {transform!r}.")
    options = {
        "max_retries": int(retries),
        "on_error": loader.on_error,
        "on_worker_death": loader.on_worker_death,
        "max_bad_fraction": float(fraction),
        "batch_transform": transform,
        "stream_resume": loader.stream_resume,
        "snapshot_every_n_steps": every and int(every),
        "prefetch_next_epoch": bool(loader.prefetch_next_epoch),
        "concurrency": int(loader.concurrency),
        "fast_samples": loader.fast_samples,
    }
    parsers = {"sample_timeout": parse_time, "worker_memory_limit": parse_size, "prefetch_memory": parse_size}
    for name, parse in parsers.items():
        given = getattr(loader, name)
        options[name] = None if given is None else parse(given, name)
        if options[name] == 0:
            raise ValueError(f"{name} must be more than zero, but got {given!r}. Use None for the default.")
        if given is not None and _lacks_its_unit(name, given, options[name]):
            raise ValueError(f'{name}={given!r} is in bytes. Add the unit, as in "{given}MB" or "{given}GB".')
    return options


def _is_count(value: Any, least: int) -> bool:
    return not isinstance(value, bool) and isinstance(value, numbers.Integral) and int(value) >= least


def choose_seeding(loader: Any, own: Any) -> str:
    """Refuses what cannot work together. `own` has the arguments that torch's loader lacks."""
    dataset, is_auto = loader.dataset, isinstance(loader.num_workers, AutoWorkers) and own is loader
    needs = ["prefetch_next_epoch=True"] * bool(own.prefetch_next_epoch)
    needs += [f"concurrency={own.concurrency}"] * bool(own.concurrency > 1)
    if own.seeding != "sample" and not needs and not is_auto:
        return "torch"
    asked = needs[0] if needs else 'seeding="sample"' if own.seeding == "sample" else None
    if isinstance(dataset, IterableDataset):
        obstacle = "an IterableDataset, where each worker reads its own stream and no sample has a position"
    elif class_keeps_state(dataset):
        obstacle = (
            "a dataset that has a state_dict, since each worker's state depends on which samples it got"
        )
    else:
        obstacle = None
    if obstacle and asked:
        raise ValueError(
            f"{asked} cannot work with {obstacle}. Leave it out, and load further ahead with num_workers and "
            "prefetch_factor. Or use a dataset that has a __getitem__ and keeps no state."
        )
    if obstacle:
        return "torch"  # with a fixed count of workers
    if own.seeding == "torch":
        raise ValueError(
            f'{asked or "num_workers=" + repr("auto")} needs seeding="sample", but got seeding="torch", '
            "whose random numbers depend on which worker loads a batch, and when. Leave out one of the two."
        )
    if own.concurrency > 1 and reads_batches(dataset) and loader.batch_sampler is not None:
        raise ValueError(
            f"concurrency={own.concurrency} cannot work with a dataset that has __getitems__, which reads a "
            "whole batch in one call. Leave it out and use more workers, or set __getitems__ = None on the "
            "dataset."
        )
    if own.concurrency > 1 and not loader.num_workers and loader.batch_sampler is None:
        raise ValueError(
            f"concurrency={own.concurrency} cannot work with batch_size=None and no workers: the trainer "
            "loads nothing ahead, so only one sample is ever wanted. Set num_workers=1."
        )
    if own.prefetch_next_epoch and not (loader.persistent_workers and loader.num_workers):
        raise ValueError(
            "prefetch_next_epoch=True needs workers that outlive the epoch. Set persistent_workers=True, "
            'with num_workers above 0 or "auto".'
        )
    return "sample"


def _lacks_its_unit(name: str, given: Any, size: float) -> bool:
    is_meant = (name, given) == ("prefetch_memory", 1)  # one batch at a time
    return size in _UNLIKELY_BYTES.get(name, ()) and not is_meant and not str(given).strip()[-1].isalpha()


def timeout_in_seconds(timeout: Any) -> Any:
    """Numbers are left to torch, which has its own error for a negative one."""
    return parse_time(timeout, "timeout") if isinstance(timeout, str | datetime.timedelta) else timeout


def read_config(loader: Any, options: Options | None = None) -> Config:
    """With `options`, only torch's own attributes are read from the loader."""
    collate: Any = loader.collate_fn
    plug_in = isinstance(collate, Collator) and type(collate).__call__ is Collator.__call__
    context = loader.multiprocessing_context
    world_size, rank = messages.distributed()
    seeding, workers = choose_seeding(loader, options or loader), loader.num_workers
    if is_auto := isinstance(workers, AutoWorkers):
        workers = min(int(workers), cpus_of_this_rank())  # the other ranks may have been started since
    factor = (options and options.prefetch_factor) or loader.prefetch_factor
    rows = inspect.getattr_static(loader.batch_sampler, "batch_size", 1)
    return Config(
        dataset=loader.dataset,
        is_installed=options is not None,
        is_stream=isinstance(loader.dataset, IterableDataset),
        batched=loader.batch_sampler is not None,
        batch_size=loader.batch_size,
        usual_rows=rows if _is_count(rows, 1) else 1,
        drop_last=loader.drop_last,
        recipe=collate.recipe if plug_in else Recipe(collate),
        has_collator=plug_in,
        pin_memory=bool(loader.pin_memory or (plug_in and collate.pin_memory)),
        pins_in_place=options is None or options.pin == "in-place",
        device=loader.device if options is None and loader._has_device else None,
        workers=workers,
        worker_init_fn=loader.worker_init_fn,
        persistent=bool(loader.persistent_workers and loader.num_workers),
        prefetch_factor=2 if factor is None else factor,
        in_order=loader.in_order,
        timeout=timeout_in_seconds(loader.timeout),
        start_method=context and context.get_start_method(),
        world_size=world_size,
        rank=rank,
        log_rank=messages.rank(),
        seeding=seeding,
        scales_workers=is_auto and seeding == "sample",
        has_default_prefetch=factor is None or type(factor) is DefaultPrefetch,
        cache=options.cache.pixels if options and options.cache else None,
        **own_options(options or loader),
    )
