"""Every private name of torch and multiprocessing that the collator and the loader rely on."""

import copyreg
import ctypes
import multiprocessing.context
import multiprocessing.reduction
import os
import random
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch.multiprocessing import reductions as _reductions
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data import dataloader as _dataloader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import fetch as _fetch
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import worker as _worker

_Function = TypeVar("_Function", bound=Callable[..., Any])
ForkingPickler = multiprocessing.reduction.ForkingPickler
BaseIterator = _dataloader._BaseDataLoaderIter
SingleProcessIterator = _dataloader._SingleProcessDataLoaderIter
MultiProcessIterator = _dataloader._MultiProcessingDataLoaderIter

# Collation

HANDLERS: dict[Any, Callable[..., Any]] = _collate.default_collate_fn_map
TEXT_HANDLER = _collate.collate_str_fn
_STOCK_HANDLERS: dict[Any, Callable[..., Any]] = {
    torch.Tensor: _collate.collate_tensor_fn,
    np.ndarray: _collate.collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): _collate.collate_numpy_scalar_fn,
    float: _collate.collate_float_fn,
    int: _collate.collate_int_fn,
    str: TEXT_HANDLER,
    bytes: TEXT_HANDLER,
}


def handlers_are_stock() -> bool:
    return HANDLERS == _STOCK_HANDLERS


def is_stock_handler(key: Any) -> bool:
    return key in HANDLERS and HANDLERS[key] is _STOCK_HANDLERS.get(key)


def replace_tensor_handler(handler: Callable[..., Any]) -> None:
    """For workers alone. A handler that the user has registered stays."""
    if is_stock_handler(torch.Tensor):
        HANDLERS[torch.Tensor] = _STOCK_HANDLERS[torch.Tensor] = handler


def stack_in_torch(batch: Any) -> Any:
    """Torch's tensor handler as it behaves in the main process, wherever it is called."""
    first = batch[0]
    if first.is_nested or "sparse" in str(first.layout):
        return _collate.collate_tensor_fn(batch)  # raises torch's own refusal
    return torch.stack(batch, 0)


def tensor_impl_address(tensor: torch.Tensor) -> int:
    return int(tensor._cdata)


def dispatch_keys(tensor: torch.Tensor) -> int:
    """0 where this torch does not tell."""
    return int(getattr(torch._C._dispatch_keys(tensor), "raw_repr", int)())


def pin_in_torch(batch: Any) -> Any:
    """Copies what is not pinned yet into torch's pinned allocator."""
    return _pin_memory.pin_memory(batch)


# Torch's own workers


def result_queue() -> Any:
    """The queue through which this torch worker's batches leave, or None in any other process."""
    frame: Any = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_code is not _worker._worker_loop.__code__:
        frame = frame.f_back
    return frame and frame.f_locals.get("data_queue")


def is_feeding(queue: Any) -> bool:
    """Whether this is the thread that pickles what is put on `queue`."""
    return threading.current_thread() is queue._thread


def in_pin_thread() -> bool:
    return getattr(threading.current_thread(), "_target", None) is _pin_memory._pin_memory_loop


def forking_reducers() -> dict[type, Any]:
    """How multiprocessing pickles what pickle cannot, such as a CUDA tensor or a Connection."""
    return {**copyreg.dispatch_table, **ForkingPickler._extra_reducers}  # type: ignore[attr-defined]


def shared_storage_fd(storage: torch.UntypedStorage) -> int:
    """Negative for a mapped file, which torch also calls shared."""
    try:
        return int(storage._get_shared_fd())  # type: ignore[attr-defined]
    except RuntimeError:
        return -1


def shared_storage_name(storage: torch.UntypedStorage) -> str | None:
    """For one that was shared under the strategy "file_system", which has no descriptor."""
    is_named = torch.multiprocessing.get_sharing_strategy() == "file_system" and storage.filename is None
    if not is_named or shared_storage_fd(storage) >= 0:
        return None
    return os.fsdecode(storage._share_filename_cpu_()[1])


def map_shared_storage(fd: int, nbytes: int) -> torch.UntypedStorage:
    """Closes `fd`. Memory that is mapped already is not mapped again."""
    handed_over = types.SimpleNamespace(detach=lambda: fd)
    storage: torch.UntypedStorage = _reductions.rebuild_storage_fd(torch.UntypedStorage, handed_over, nbytes)
    return storage


reduce_named_storage: Callable[[torch.UntypedStorage], Any] = _reductions.reduce_storage


def has_manager_proxies() -> bool:
    managers = sys.modules.get("multiprocessing.managers")
    return managers is not None and bool(managers.BaseProxy._address_to_local)


def is_spawning() -> bool:
    """Whether the pickle in progress starts a process, and so may carry descriptors."""
    return multiprocessing.context.get_spawning_popen() is not None


# Our workers, set up as torch sets up its own


def _seed_torch(seed: int) -> None:
    """For each kind of device, manual_seed would format the stack: milliseconds of a worker's start."""
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        torch.manual_seed(seed)
    finally:
        if limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = limit


def become_worker(worker_id: int, count: int, base_seed: int, dataset: Any) -> None:
    seed = base_seed + worker_id
    torch.set_num_threads(1)
    random.seed(seed)
    _seed_torch(seed)
    np.random.seed(_worker._generate_state(base_seed, worker_id))
    _worker._worker_info = _worker.WorkerInfo(id=worker_id, num_workers=count, seed=seed, dataset=dataset)


def seed_datapipe(dataset: Any, shared_seed: int | None) -> None:
    if shared_seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))


def shard_datapipe(dataset: Any, world_size: int, rank: int, worker_id: int = 0, workers: int = 1) -> None:
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        graph_settings.apply_sharding(dataset, workers * world_size, worker_id * world_size + rank)


def share_datapipe_seed(dataset: Any, generator: torch.Generator | None, group: list[Any]) -> int | None:
    """The seed that all ranks give an IterDataPipe for one epoch. `group` keeps their process group."""
    if not isinstance(dataset, IterDataPipe):
        return None
    if not group and torch.distributed.is_available() and torch.distributed.is_initialized():
        group.append(torch.distributed.new_group(backend="gloo"))
    return int(_dataloader._share_dist_seed(generator, group[0] if group else None))


def distributed_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


_set_openmp_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", None) if os.name == "posix" else None


def randperm(count: int, generator: torch.Generator | None) -> "np.ndarray[Any, Any]":
    """Torch's, on this thread alone.

    It would wake OpenMP's threads only to count to n, and they then spin for milliseconds on the cores
    that the workers need. torch.set_num_threads would also reach other threads, and empty caches.
    """
    threads = torch.get_num_threads()
    try:
        if _set_openmp_threads is not None:
            _set_openmp_threads(1)
        return torch.randperm(count, generator=generator).cpu().numpy()
    finally:
        if _set_openmp_threads is not None:
            _set_openmp_threads(threads)


# Standing in for torch's iterators

GET_ITERATOR, NEXT_DATA, NEXT_INDEX = "_get_iterator", "_next_data", "_next_index"
# The workings of torch's iterator that programs read or replace, and of which ours has no likeness.
ITERATOR_STATE = frozenset(
    {"_dataset_fetcher", "_sampler_iter", "_try_put_index", "_index_queues", "_data_queue", "_task_info"}
    | {"_worker_result_queue", "_tasks_outstanding", "_send_idx", "_rcvd_idx", "_workers_status"}
    | {"_workers_done_event", "_worker_queue_idx_cycle"}
)
# Whoever uses one of these steers torch's iterator from inside, which ours cannot follow.
ITERATOR_PARTS = ITERATOR_STATE | {NEXT_DATA, NEXT_INDEX, "_get_data", "_process_data"}
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class StockLoader(DataLoader[Any]):
    """Stays on torch's iterators under install()."""


def replaced_loader_code() -> str | None:
    """The name of a function that torch's iterators call and ours do not, if a program has replaced it."""
    for kind in (SingleProcessIterator, MultiProcessIterator):
        if getattr(_dataloader, kind.__name__) is not kind:
            return kind.__name__
    parts: list[tuple[Any, str]] = [
        (_dataloader._SingleProcessDataLoaderIter, "__init__ __next__ _next_data _next_index"),
        (_dataloader._MultiProcessingDataLoaderIter, "__init__ __next__ _next_data _process_data _reset"),
        (_dataloader._DatasetKind, "create_fetcher"),
        (_fetch._MapDatasetFetcher, "fetch"),
        (_fetch._IterableDatasetFetcher, "__init__ fetch"),
        (_worker, "_worker_loop"),
    ]
    for owner, names in parts:
        for name in names.split():
            if not is_torchs_own(getattr(owner, name)):
                return f"{owner.__name__}.{name}"
    return None


def is_torchs_own(function: Any) -> bool:
    """By its code, since functools.wraps copies the names."""
    return str(getattr(getattr(function, "__code__", None), "co_filename", "")).startswith(_TORCH_FOLDER)


def not_compiled(function: _Function) -> _Function:
    """Has torch.compile leave it, and all that it calls, to Python. torch.compiler.disable takes seconds."""
    frames: Any = torch._C._dynamo.eval_frame
    vars(function)["_torchdynamo_disable"] = True
    if hasattr(frames, "_FrameExecStrategy"):  # private, so another torch may lack it
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_torch_modes() -> bool:
    """Whether a mode is active that sees each tensor being made, as torch.set_default_device's does."""
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


def reads_as(loader: DataLoader[Any]) -> tuple[bool, bool]:
    """Whether torch's iterators would take the dataset for a stream, and whether they would batch it."""
    return loader._dataset_kind == _dataloader._DatasetKind.Iterable, bool(loader._auto_collation)


def is_stream_sampler(sampler: Any) -> bool:
    return type(sampler) is _dataloader._InfiniteConstantSampler


def worker_processes(iterator: Any) -> list[Any]:
    return list(iterator._workers)


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


def promised_length(loader: DataLoader[Any]) -> int | None:
    """What a stream's __len__ said when len(loader) was last called."""
    return loader._IterableDataset_len_called


def numpy_global_generator() -> np.random.RandomState:
    return np.random.mtrand._rand


def numpy_bit_generator(generator: np.random.RandomState) -> Any:
    return generator._bit_generator


def python_global_generator() -> random.Random:
    return random._inst


profiler_is_on: Callable[[], bool] = torch.autograd._profiler_enabled
