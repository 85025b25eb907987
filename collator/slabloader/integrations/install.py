"""Puts our iterator under every torch DataLoader, by replacing the one method that makes theirs.

The other replacements only observe, so that the report has the loaders that never reach that method.
"""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from slabloader import messages
from slabloader.integrations import flags, own_fetchers, own_iterators, patches, registry
from slabloader.integrations.accelerate_skips import refuse_repeats
from slabloader.integrations.eligibility import reason_for_no_slabs, reason_to_stay
from slabloader.integrations.trace import Trace
from slabloader.loader.hooks import OBSERVING, Options
from slabloader.system.native import NATIVE
from slabloader.torch_internals import (
    CAN_INSTALL,
    GET_ITERATOR,
    BaseIterator,
    SingleProcessIterator,
    StockLoader,
    is_torchs_own,
    not_compiled,
    warn_of_missing_names,
)
from slabloader.trace_file import start_trace

_FOR_ANY_ITERATOR = ("fast_samples", "cache", "loader", "trace")
DEFAULTS: dict[str, Any] = {}  # `slabloader run` gives these, and a script's own install() keeps them.
_options: Options | None = None  # It is None unless we are installed.
_trace: Trace | None = None
_warned: set[str] = set()  # These lines have been told that their loader goes without an option.


def install(
    *,
    on_error: str | None = None,
    sample_timeout: float | str | None = None,
    on_worker_death: str | None = None,
    pin: str | None = None,
    prefetch_factor: int | None = None,
    fast_samples: bool | str | None = None,
    cache: int | str | None = None,
    workers: int | str | None = None,
    persistent_workers: bool | None = None,
    prefetch_memory: int | str | None = None,
    seeding: str | None = None,
    prefetch_next_epoch: bool | None = None,
    concurrency: int | None = None,
    worker_memory_limit: int | str | None = None,
    worker_threads: int | None = None,
    loader: str | None = None,
    profile: bool | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> None:
    """Has every `torch.utils.data.DataLoader` iterate on slabs, under the supervisor, from its next `iter()`.

    It applies to this process and its forks, and calling it twice is harmless. The options are the flags of
    `slabloader run`. One that is left out is as `slabloader run` was given it, or else has its
    default. It prints no closing report. Torch's class gains no `state_dict` and no `close()`.
    """
    global _options
    given = {name: value for name, value in locals().items() if value is not None}
    if trace is not None:
        given["trace"] = os.path.abspath(os.path.expanduser(trace))
    if loader is not None:
        given["loader"] = str(loader).strip()
    options, last = Options(**DEFAULTS | given), _options or Options()
    if options.cache is not None and options.cache == last.cache:
        options = dataclasses.replace(options, cache=last.cache)  # It keeps its pixels.
    if options.trace != last.trace:
        _trace_to(options.trace, is_new=options.trace != DEFAULTS.get("trace"))
    _options, OBSERVING[:] = options, [options] * (options.loader is None)
    warn_of_missing_names()
    if CAN_INSTALL:
        patches.replace(DataLoader, GET_ITERATOR, _choosing)
    patches.replace(DataLoader, "__iter__", _noting_own_iterators)
    patches.replace(BaseIterator, "__init__", _noting_torchs_iterators)
    patches.replace(DataLoader, "check_worker_number_rationality", registry.ConstructionNotice)
    own_fetchers.speed_up(options if options.loader is None else Options())
    own_iterators.watch_subclasses(_is_ours_to_run)


def uninstall() -> None:
    """Undoes `install()`. Iterators that exist go on, and so do persistent workers."""
    global _options
    _options, OBSERVING[:] = None, []
    _trace_to(None, is_new=False)
    own_fetchers.expect(None)
    patches.undo()


def _trace_to(path: str | None, is_new: bool) -> None:
    """Under `slabloader run` the file is not new, since all processes add to it."""
    global _trace
    if path is not None and is_new:
        start_trace(path)
    if _trace is not None:
        _trace.close()
    _trace = trace = None if path is None else Trace(path)
    registry.OBSERVERS = {
        key: make for key, make in registry.OBSERVERS.items() if not key.startswith("trace")
    }
    if trace is not None:
        registry.OBSERVERS[f"trace {path}"] = lambda record: (
            _options_of(record).trace and trace.observer(record)
        )


def write_trace() -> None:
    if (trace := _trace) is not None:
        trace.write()


def _options_of(record: registry.Record) -> Options:
    is_meant = _options is not None and (_options.loader is None or record.is_named(_options.loader))
    return _options if _options is not None and is_meant else Options()


def _is_ours_to_run(loader: Any) -> bool:
    """A loader inside a worker is the dataset's business."""
    is_loader = isinstance(loader, DataLoader) and not isinstance(loader, StockLoader)
    return _options is not None and is_loader and get_worker_info() is None


def _choosing(theirs: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(theirs)
    def get_iterator(loader: Any) -> Any:
        if not _is_ours_to_run(loader):
            return theirs(loader)
        options = _options_of(record := registry.record_of(loader))
        if (reason := reason_to_stay(loader, Options() if NATIVE else options)) is None:
            options = flags.fitted(loader, options, record)
        if not is_torchs_own(theirs):
            reason = f"the program has replaced torch's DataLoader.{GET_ITERATOR}"
        if reason is None and record.gauge is None:
            reason = reason_for_no_slabs()
        if reason is not None:
            _note_fallback(loader, reason)
            return theirs(loader)
        registry.note_iteration(loader)
        refuse_repeats(loader, options.on_error)
        return flags.iterator_for(loader, options, record)

    return get_iterator


def _note_fallback(loader: Any, reason: str) -> registry.Record:
    record = registry.note_iteration(loader, reason)
    given = [
        name for name, default in vars(Options()).items() if getattr(_options_of(record), name) != default
    ]
    given = [name for name in given if name not in _FOR_ANY_ITERATOR]
    if given and record.source not in _warned:
        _warned.add(record.source)
        messages.warn(
            f"The {record.loader} of {record.source} stays on torch, without {' and '.join(given)}, "
            f"because {reason}."
        )
    return record


def _why_passed_by(loader: Any) -> str:
    if not CAN_INSTALL:
        return "this torch lacks the private names through which install() works"
    return f"{type(loader).__name__} has its own iterator"


def _noting_own_iterators(theirs: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @not_compiled
    @functools.wraps(theirs)
    def __iter__(loader: Any) -> Any:
        iterator = theirs(loader)
        if _options is not None and _options.workers == 0 and isinstance(iterator, SingleProcessIterator):
            vars(loader)["_iterator"] = None  # Torch keeps it for persistent workers, which it now lacks.
        if _is_ours_to_run(loader) and not registry.record_of(loader).pid:
            is_stock = getattr(type(loader), GET_ITERATOR, None) is getattr(DataLoader, GET_ITERATOR, None)
            is_older = CAN_INSTALL and is_stock and loader.persistent_workers
            older = "its persistent workers were started before install()"
            _note_fallback(loader, older if is_older else _why_passed_by(loader))
        return own_iterators.beating(loader, iterator) if _is_ours_to_run(loader) else iterator

    return __iter__


def _noting_torchs_iterators(theirs: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(theirs)
    def __init__(iterator: Any, loader: Any, *arguments: Any, **keywords: Any) -> None:
        theirs(iterator, loader, *arguments, **keywords)
        own_fetchers.expect(_options_of(registry.record_of(loader)) if _is_ours_to_run(loader) else None)
        if _is_ours_to_run(loader):
            reason = registry.record_of(loader).reason or _why_passed_by(loader)
            stats = _note_fallback(loader, reason).stats
            if is_torchs_own(iterator.__getstate__):  # So nothing copies its attributes.
                own_iterators.Meter(iterator, stats)

    return __init__
