"""A loader's arguments, checked, and as they stood at iter(). Workers get them, so no sampler is here."""

import dataclasses
import datetime
import numbers
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from slabloader import messages
from slabloader.collate.collator import Collator
from slabloader.collate.recipe import Recipe
from slabwatch.units import parse_size, parse_time

_CHOICES = {"on_error": ("raise", "skip", "replace"), "stream_resume": ("auto", "state", "replay", "restart")}
# Bare numbers in these ranges can only be meant as MB or GB.
_UNLIKELY_BYTES = {"worker_memory_limit": range(1, 1 << 20), "prefetch_memory": range(1, 1 << 16)}


@dataclasses.dataclass(frozen=True)
class Config:
    dataset: Any
    is_stream: bool
    batched: bool
    batch_size: int | None
    drop_last: bool
    recipe: Recipe
    pin_memory: bool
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
    max_bad_fraction: float
    worker_memory_limit: int | None
    prefetch_memory: int | None
    batch_transform: Callable[[Any], Any] | None
    stream_resume: str
    snapshot_every_n_steps: int | None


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

    def __post_init__(self) -> None:
        own_options(self)


def own_options(loader: Any) -> dict[str, Any]:
    """The arguments that torch's loader lacks, parsed, from the drop-in or from Options."""
    retries, fraction, transform = loader.max_retries, loader.max_bad_fraction, loader.batch_transform
    for name, (*others, last) in _CHOICES.items():
        if (given := getattr(loader, name)) not in (*others, last):
            listed = ", ".join(f'"{choice}"' for choice in others)
            raise ValueError(f'{name} must be {listed} or "{last}", but got {given!r}.')
    every = loader.snapshot_every_n_steps
    if every is not None and (
        isinstance(every, bool) or not isinstance(every, numbers.Integral) or every < 1
    ):
        raise ValueError(f"snapshot_every_n_steps must be None or an integer, 1 or more, but got {every!r}.")
    if isinstance(retries, bool) or not isinstance(retries, numbers.Integral) or retries < 0:
        raise ValueError(f"max_retries must be an integer, 0 or more, but got {retries!r}.")
    if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) <= 1:
        raise ValueError(f"max_bad_fraction must be from 0 to 1, as in 0.05 for 5%, but got {fraction!r}.")
    if transform is not None and not callable(transform):
        raise TypeError(f"batch_transform must be a function of one batch, but got {transform!r}.")
    options = {
        "max_retries": int(retries),
        "on_error": loader.on_error,
        "max_bad_fraction": float(fraction),
        "batch_transform": transform,
        "stream_resume": loader.stream_resume,
        "snapshot_every_n_steps": every and int(every),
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
    return Config(
        dataset=loader.dataset,
        is_stream=isinstance(loader.dataset, IterableDataset),
        batched=loader.batch_sampler is not None,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        recipe=collate.recipe if plug_in else Recipe(collate),
        pin_memory=bool(loader.pin_memory or (plug_in and collate.pin_memory)),
        workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        persistent=bool(loader.persistent_workers and loader.num_workers),
        prefetch_factor=2 if loader.prefetch_factor is None else loader.prefetch_factor,
        in_order=loader.in_order,
        timeout=timeout_in_seconds(loader.timeout),
        start_method=context and context.get_start_method(),
        world_size=world_size,
        rank=rank,
        log_rank=messages.rank(),
        **own_options(options or loader),
    )
