"""Has what it takes to stand in for torch's iterators."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
)

from slabloader.torch_internals.lookup import LOADER, OWN_WAY, UTILS, expect, is_torchs_own, look_up, private

_Function = TypeVar("_Function", bound=Callable[..., Any])

GET_ITERATOR, NEXT_DATA, NEXT_INDEX = "_get_iterator", "_next_data", "_next_index"
# Programs read or replace these workings of torch's iterator, and ours has nothing like them.
ITERATOR_STATE = frozenset(
    {"_dataset_fetcher", "_sampler_iter", "_try_put_index", "_index_queues", "_data_queue", "_task_info"}
    | {"_worker_result_queue", "_tasks_outstanding", "_send_idx", "_rcvd_idx", "_workers_status"}
    | {"_workers_done_event", "_worker_queue_idx_cycle"}
)
# Whoever uses one of these steers torch's iterator from inside, which ours cannot follow.
ITERATOR_PARTS = ITERATOR_STATE | {NEXT_DATA, NEXT_INDEX, "_get_data", "_process_data"}


class _Iterator:
    """Has what ours take from torch's base class, for a torch that lacks it."""

    def __init__(self) -> None:
        """install() wraps this."""

    def __iter__(self) -> Any:
        return self

    def __getstate__(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled")


_BASE, _SINGLE, _MULTI = (
    "_BaseDataLoaderIter",
    "_SingleProcessDataLoaderIter",
    "_MultiProcessingDataLoaderIter",
)
if TYPE_CHECKING:
    from torch.utils.data import dataloader

    BaseIterator = dataloader._BaseDataLoaderIter
    SingleProcessIterator = dataloader._SingleProcessDataLoaderIter
    MultiProcessIterator = dataloader._MultiProcessingDataLoaderIter
else:
    _UNRELATED = "a framework that tests for the class of torch's iterator does not recognise ours"
    BaseIterator = private(f"{LOADER}.{_BASE}", _UNRELATED) or _Iterator
    SingleProcessIterator = private(f"{LOADER}.{_SINGLE}", _UNRELATED) or BaseIterator
    MultiProcessIterator = private(f"{LOADER}.{_MULTI}", _UNRELATED) or BaseIterator


class StockLoader(DataLoader[Any]):
    """Stays on torch's iterators under install()."""


# Through these, torch's __iter__ makes our iterator and begins its later epochs.
CAN_INSTALL = None not in [
    private(f"{LOADER}.{path}", "install() leaves every loader on torch")
    for path in (f"DataLoader.{GET_ITERATOR}", f"{_BASE}._reset")
]
_REPLACEABLE = [
    path
    for owner, names in [
        (f"{LOADER}.{_SINGLE}", "__init__ __next__ _next_data _next_index"),
        (f"{LOADER}.{_MULTI}", "__init__ __next__ _next_data _process_data _reset"),
        (f"{LOADER}._DatasetKind", "create_fetcher"),
        (f"{UTILS}.fetch._MapDatasetFetcher", "fetch"),
        (f"{UTILS}.fetch._IterableDatasetFetcher", "__init__ fetch"),
        (f"{UTILS}.worker", "_worker_loop"),
    ]
    for path in (f"{owner}.{name}" for name in names.split())
    if private(path, "install() does not notice if the program replaces that part of torch's loader")
]


def replaced_loader_code() -> str | None:
    """Names a function that torch's iterators call and ours do not, if a program has replaced it."""
    for name, kind in ((_SINGLE, SingleProcessIterator), (_MULTI, MultiProcessIterator)):
        if look_up(f"{LOADER}.{name}") not in (kind, None):
            return name
    for path in _REPLACEABLE:
        if not is_torchs_own(getattr(found := look_up(path), "stands_for", found)):
            owner, _, name = path.rpartition(".")
            return f"{look_up(owner).__name__}.{name}"
    return None


_KNOWN_ARGUMENTS = frozenset(
    {"self", "dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn"}
    | {"pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context", "generator"}
    | {"prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"}
)
_KNOWN_ATTRIBUTES = _KNOWN_ARGUMENTS | {
    *("_DataLoader__multiprocessing_context", "_DataLoader__initialized"),
    *("_dataset_kind", "_IterableDataset_len_called", "_iterator"),
}


def unknown_argument(loader: DataLoader[Any]) -> str | None:
    """Names an argument that a later torch has added, if this loader does not leave it at its default."""
    for name, default in _unknown_defaults(inspect.unwrap(DataLoader.__init__)).items():
        value = vars(loader).get(name, default)
        if type(value) is not type(default) or value != default:
            return name
    return None


@functools.lru_cache(maxsize=1)
def _unknown_defaults(constructor: Callable[..., None]) -> dict[str, Any]:
    """Returns them as a loader stores them, which may be under other names or as other values."""
    parameters = inspect.signature(constructor).parameters.values()
    if all(each.name in _KNOWN_ARGUMENTS or each.default is each.empty for each in parameters):
        return {}
    constructor(plain := StockLoader.__new__(StockLoader), ())
    return {name: value for name, value in vars(plain).items() if name not in _KNOWN_ATTRIBUTES}


_HAS_STRATEGIES = torch.__version__ >= "2.7"
_skipping = [
    private(f"_C._dynamo.eval_frame.{name}", "torch.compile may trace into a loader that it finds iterated")
    for name in (
        ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
        if _HAS_STRATEGIES
        else ("set_eval_frame", "skip_code_recursive_flag")
    )
]


def not_compiled(function: _Function) -> _Function:
    """Has torch.compile leave it, and all that it calls, to Python. torch.compiler.disable takes seconds."""
    vars(function)["_torchdynamo_disable"] = True
    if None in _skipping:
        return function
    if _HAS_STRATEGIES:
        set_strategy, strategy, skip = _skipping
        set_strategy(function.__code__, strategy(skip, skip))
    else:
        _skip_by_entering(function.__code__)
    return function


def _skip_by_entering(code: types.CodeType) -> None:
    """Torch 2.6 marks code only as it is entered. With no names and None for arguments, it stops at once."""
    set_callback, skip = _skipping
    cells = tuple(types.CellType() for _ in code.co_freevars)
    hollow = types.FunctionType(code, {"__builtins__": {}}, closure=cells)
    with contextlib.suppress(NameError, AttributeError):
        before = set_callback(lambda frame, *_: skip if frame.f_code is code else None)
        try:
            hollow(*[None] * code.co_argcount)
        finally:
            set_callback(before)


class _Stream(IterableDataset[Any]):
    def __iter__(self) -> Any:
        return iter(())


_of_a_stream = DataLoader(_Stream())
for _name, _consequence in {
    "_dataset_kind": OWN_WAY,
    "_auto_collation": OWN_WAY,
    "_index_sampler": OWN_WAY,
    "_IterableDataset_len_called": "there is no warning when a stream is longer than its len() said",
}.items():
    expect(f"{LOADER}.DataLoader.{_name}", hasattr(_of_a_stream, _name), _consequence)
_STREAM_KIND, _STREAM_SAMPLER = getattr(_of_a_stream, "_dataset_kind", 1), type(_of_a_stream.sampler)


def dataset_kind(loader: DataLoader[Any]) -> Any:
    return getattr(loader, "_dataset_kind", int(isinstance(loader.dataset, IterableDataset)))


def reads_as(loader: DataLoader[Any]) -> tuple[bool, bool]:
    """Tells whether torch's iterators would take the dataset for a stream, and whether they batch it."""
    batches = getattr(loader, "_auto_collation", loader.batch_sampler is not None)
    return dataset_kind(loader) == _STREAM_KIND, bool(batches)


def is_stream_sampler(sampler: Any) -> bool:
    return type(sampler) is _STREAM_SAMPLER


def worker_processes(iterator: Any) -> list[Any]:
    """Our iterator offers these under torch's name, so a torch without that name needs none."""
    return list(getattr(iterator, "_workers", ()))


def index_sampler(loader: DataLoader[Any]) -> Any:
    if hasattr(DataLoader, "_index_sampler"):
        return loader._index_sampler
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def promised_length(loader: DataLoader[Any]) -> int | None:
    """Returns what a stream's __len__ said when len(loader) was last called."""
    return getattr(loader, "_IterableDataset_len_called", None)


profiler_is_on: Callable[[], bool] = (
    private("autograd._profiler_enabled", "torch's profiler does not show the loader's next()") or bool
)
