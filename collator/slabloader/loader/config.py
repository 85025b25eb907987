"""A loader's arguments, checked, and as they stood at iter(). Workers get them, so no sampler is here."""

import dataclasses
import datetime
import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from slabloader import messages
from slabloader.collate.collator import Collator
from slabloader.collate.recipe import Recipe
from slabloader.datasets.cache.pixels import PixelCache
from slabloader.datasets.cache.sizes import cache_size
from slabloader.datasets.protocols import class_keeps_state, reads_batches
from slabloader.system.cpus import cpus_of_this_rank
from slabloader.system.native import NATIVE
from slabwatch.units import parse_size, parse_time

Loader = DataLoader[Any]  # It is torch's class or the drop-in.

_CHOICES = {
    "on_error": ("raise", "skip", "replace"),
    "on_worker_death": ("verify", "replace", "raise"),
    "stream_resume": ("auto", "state", "replay", "restart"),
    "seeding": (None, "torch", "sample"),
    "prefetch_next_epoch": (True, False),
    "fast_samples": (True, False, "verify"),
}
_AMOUNTS = {"sample_timeout": parse_time, "worker_memory_limit": parse_size, "prefetch_memory": parse_size}
# Bare numbers in these ranges can only be meant as MB or GB.
_UNLIKELY_BYTES = {"worker_memory_limit": range(1, 1 << 20), "prefetch_memory": range(1, 1 << 16)}

_AUTO = 'num_workers="auto"'
_A_STREAM = "an IterableDataset, where each worker reads its own stream and no sample has a position"
_A_STATE = "a dataset that has a state_dict, since each worker's state depends on which samples it got"
_NEEDS_SAMPLE_SEEDING = (
    '{} needs seeding="sample", but got seeding="torch", '
    "whose random numbers depend on which worker loads a batch, and when. Leave out one of the two."
)
OBSERVING: list["Options"] = []  # The drop-in takes `profile` and `trace` from those of install().


@dataclasses.dataclass(frozen=True)
class Config:
    dataset: Any
    is_installed: bool  # The loader is torch's own class, under install(), so it has no state to save.
    is_stream: bool
    batched: bool
    batch_size: int | None
    usual_rows: int  # The batch sampler says that a batch has so many. It is 1 if that says nothing.
    drop_last: bool
    recipe: Recipe
    has_collator: bool  # The program has given a Collator, so it expects that one's errors.
    pin_memory: bool
    pins_in_place: bool  # Slabs may be registered with the driver. Otherwise pinning copies, as in torch.
    device: Any  # It is still as the program gave it.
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
    scales_workers: bool  # `workers` is then the most that may run.
    has_default_prefetch: bool  # Sample seeding may then load further ahead.
    prefetch_next_epoch: bool
    concurrency: int

    fast_samples: bool | str
    cache: PixelCache | None
    worker_threads: int | None
    profile: bool
    trace: bool

    def roots(self) -> dict[str, object]:
        """Returns the user's objects that a worker runs. Stored states name generators by these keys."""
        return {"dataset": self.dataset, "collate": self.recipe.fn, "transform": self.batch_transform}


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


@dataclasses.dataclass
class _Cache:
    """It outlasts each epoch's workers and loaders, until uninstall(). The first loader makes it."""

    _size: int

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
    seeding: str | None = None
    prefetch_next_epoch: bool = False
    concurrency: int = 1
    on_worker_death: str = "verify"
    pin: str = "copy"
    prefetch_factor: int | None = None  # It overrides the loader's own.
    fast_samples: bool | str = True
    cache: Any = None  # It is given as a size, and then becomes a _Cache.
    workers: Any = None  # This and the next override the loader's own too.
    persistent_workers: bool = False
    worker_threads: int | None = None
    loader: str | None = None  # Only the loader of this name gets the options.
    profile: bool = False
    trace: str | None = None

    def __post_init__(self) -> None:
        own_options(self)
        if self.workers is not None:
            object.__setattr__(self, "workers", worker_count(self.workers))
            _count(self, "workers", 0)
        for name in ("persistent_workers", "profile"):
            _choice(self, name, (True, False))
        _count(self, "worker_threads", 1, may_be_none=True)
        if self.seeding == "torch" and (asked := _wants_sample_seeding(self, self.workers)):
            raise ValueError(_NEEDS_SAMPLE_SEEDING.format(asked))
        _choice(self, "pin", ("copy", "in-place"))
        if self.prefetch_factor is not None:
            _count(self, "prefetch_factor", 1)
        if self.cache is not None and not isinstance(self.cache, _Cache):
            object.__setattr__(self, "cache", _Cache(cache_size(self.cache, "install", "cache")))


def own_options(own: Any) -> dict[str, Any]:
    """Checks and parses the arguments that torch's loader lacks. `own` is the drop-in or an Options."""
    fraction, transform = own.max_bad_fraction, own.batch_transform
    if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) <= 1:
        raise ValueError(f"max_bad_fraction must be from 0 to 1, as in 0.05 for 5%, but got {fraction!r}.")
    if transform is not None and not callable(transform):
        raise TypeError(f"batch_transform must be a function of one batch, but got {transform!r}.")
    return {
        **{name: _choice(own, name, choices) for name, choices in _CHOICES.items()},
        **{name: _amount(name, getattr(own, name)) for name in _AMOUNTS},
        "max_retries": _count(own, "max_retries", 0),
        "concurrency": _count(own, "concurrency", 1),
        "snapshot_every_n_steps": _count(own, "snapshot_every_n_steps", 0, may_be_none=True),
        "max_bad_fraction": float(fraction),
        "batch_transform": transform,
    }


def _choice(own: object, name: str, choices: tuple[object, ...]) -> object:
    if (given := getattr(own, name)) not in choices:
        *others, last = (f'"{each}"' if isinstance(each, str) else str(each) for each in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, but got {given!r}.")
    return choices[choices.index(given)]


def _count(own: object, name: str, least: int, may_be_none: bool = False) -> int | None:
    if _is_count(given := getattr(own, name), least):
        return int(given)
    if given is None and may_be_none:
        return None
    wanted = f"{'None or ' * may_be_none}an integer, {least} or more"
    raise ValueError(f"{name} must be {wanted}, but got {given!r}.")


def _amount(name: str, given: Any) -> float | None:
    if given is None:
        return None
    if (amount := _AMOUNTS[name](given, name)) == 0:
        raise ValueError(f"{name} must be more than zero, but got {given!r}. Use None for the default.")
    is_meant = (name, given) == ("prefetch_memory", 1)  # That asks for one batch at a time.
    if amount in _UNLIKELY_BYTES.get(name, ()) and not is_meant and not str(given).strip()[-1].isalpha():
        raise ValueError(f'{name}={given!r} is in bytes. Add the unit, as in "{given}MB" or "{given}GB".')
    return amount


def _is_count(value: Any, least: int) -> bool:
    return not isinstance(value, bool) and isinstance(value, numbers.Integral) and int(value) >= least


def _wants_sample_seeding(own: Any, workers: Any) -> str | None:
    """Names the argument that does."""
    if own.prefetch_next_epoch:
        return "prefetch_next_epoch=True"
    if own.concurrency > 1:
        return f"concurrency={own.concurrency}"
    if own.seeding == "sample":
        return 'seeding="sample"'
    return _AUTO if isinstance(workers, AutoWorkers) else None


def _workers_of(loader: Any, own: Any) -> tuple[Any, bool]:
    """Their number, and whether they are persistent."""
    if own is loader:
        return loader.num_workers, bool(loader.persistent_workers and loader.num_workers)
    workers = int(loader.num_workers) if own.workers is None else own.workers
    return workers, bool(
        workers and (loader.persistent_workers or own.persistent_workers or own.prefetch_next_epoch)
    )


def choose_seeding(loader: Any, own: Any) -> str:
    """Refuses what cannot work together. `own` has the arguments that torch's loader lacks."""
    dataset, (workers, is_persistent) = loader.dataset, _workers_of(loader, own)
    if (asked := _wants_sample_seeding(own, workers)) is None:
        return "torch"
    if (is_stream := isinstance(dataset, IterableDataset)) or class_keeps_state(dataset):
        if asked == _AUTO:
            return "torch"  # The count of workers is then fixed.
        raise ValueError(
            f"{asked} cannot work with {_A_STREAM if is_stream else _A_STATE}. Leave it out, and load "
            "further ahead with num_workers and prefetch_factor. Or use a dataset that has a __getitem__ and "
            "keeps no state."
        )
    if own.seeding == "torch":
        raise ValueError(_NEEDS_SAMPLE_SEEDING.format(asked))
    if own.concurrency > 1 and reads_batches(dataset) and loader.batch_sampler is not None:
        raise ValueError(
            f"concurrency={own.concurrency} cannot work with a dataset that has __getitems__, which reads a "
            "whole batch in one call. Leave it out and use more workers, or set __getitems__ = None on the "
            "dataset."
        )
    if own.concurrency > 1 and not workers and loader.batch_sampler is None:
        raise ValueError(
            f"concurrency={own.concurrency} cannot work with batch_size=None and no workers: the trainer "
            "loads nothing ahead, so only one sample is ever wanted. Set num_workers=1."
        )
    if own.prefetch_next_epoch and not is_persistent:
        raise ValueError(
            "prefetch_next_epoch=True needs workers that outlive the epoch. Set persistent_workers=True, "
            'with num_workers above 0 or "auto".'
        )
    return "sample"


def timeout_in_seconds(timeout: Any) -> Any:
    """Numbers are left to torch, which has its own error for a negative one."""
    return parse_time(timeout, "timeout") if isinstance(timeout, str | datetime.timedelta) else timeout


def read_config(loader: Any, options: Options | None = None) -> Config:
    """With `options`, only torch's own attributes are read from the loader."""
    collate: Any = loader.collate_fn
    plug_in = isinstance(collate, Collator) and type(collate).__call__ is Collator.__call__
    context = loader.multiprocessing_context
    world_size, rank = messages.distributed()
    seeding, (workers, is_persistent) = (
        choose_seeding(loader, options or loader),
        _workers_of(loader, options or loader),
    )
    observing = options or next(iter(OBSERVING), None)
    if is_auto := isinstance(workers, AutoWorkers):
        workers = min(int(workers), cpus_of_this_rank())  # The other ranks may have been started since.
    own = own_options(options or loader)
    own["seeding"] = seeding
    factor = (options and options.prefetch_factor) or loader.prefetch_factor
    is_torchs_default = options is not None and options.prefetch_factor is None and factor == 2
    rows = inspect.getattr_static(loader.batch_sampler, "batch_size", 1)
    return Config(
        dataset=loader.dataset,
        is_installed=options is not None,
        is_stream=isinstance(loader.dataset, IterableDataset),
        batched=loader.batch_sampler is not None,
        batch_size=loader.batch_size,
        usual_rows=rows if _is_count(rows, 1) else 1,
        drop_last=loader.drop_last,
        recipe=(collate.recipe if plug_in else Recipe(collate)).with_fast_samples(own["fast_samples"]),
        has_collator=plug_in,
        pin_memory=bool(loader.pin_memory or (plug_in and collate.pin_memory)),
        pins_in_place=options is None or options.pin == "in-place",
        device=loader.device if options is None and loader._has_device else None,
        workers=workers,
        worker_init_fn=loader.worker_init_fn,
        persistent=is_persistent,
        prefetch_factor=2 if factor is None else factor,
        in_order=loader.in_order,
        timeout=timeout_in_seconds(loader.timeout),
        start_method=context and context.get_start_method(),
        world_size=world_size,
        rank=rank,
        log_rank=messages.rank(),
        scales_workers=is_auto and seeding == "sample",
        has_default_prefetch=factor is None or type(factor) is DefaultPrefetch or is_torchs_default,
        cache=options.cache.pixels if options and options.cache else None,
        worker_threads=options.worker_threads if options else None,
        profile=bool(observing and observing.profile and NATIVE),
        trace=bool(observing and observing.trace),
        **own,
    )
