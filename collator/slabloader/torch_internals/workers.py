"""Sets up our workers and generators as torch sets up its own."""

import ctypes
import os
import random
import sys
import types
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    IterDataPipe,
    MapDataPipe,
    graph_settings,
)

from slabloader.torch_internals.lookup import (
    OWN_WAY,
    UTILS,
    WORKER_NAMES,
    expect,
    is_torchs_own,
    private,
    private_function,
)


def _seed_torch(seed: int) -> None:
    """manual_seed would format the stack for each kind of device, which costs a new worker milliseconds."""
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        torch.manual_seed(seed)
    finally:
        if limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = limit


def _numpy_seed(base_seed: int, worker_id: int) -> Any:
    """Torch's is a copy of NumPy's SeedSequence."""
    return np.random.SeedSequence([worker_id, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]).generate_state(4)


_generate_state = private_function(f"{UTILS}.worker._generate_state", OWN_WAY, 0, 0) or _numpy_seed
_WorkerInfo = (
    private_function(f"{UTILS}.worker.WorkerInfo", OWN_WAY, id=0, num_workers=1, seed=0, dataset=None)
    or types.SimpleNamespace
)
_INFO = "_worker_info"
expect(f"{UTILS}.worker.{_INFO}", _INFO in WORKER_NAMES, OWN_WAY)
_get_worker_info: Any = WORKER_NAMES.get("get_worker_info", torch.utils.data.get_worker_info)
_torchs_code = _get_worker_info.__code__ if is_torchs_own(_get_worker_info) else None


def _set_worker_info(info: Any) -> None:
    """Without it, each worker would load all of a stream. Programs hold the function, so its code changes."""
    WORKER_NAMES[_INFO] = info
    if _torchs_code is not None and _get_worker_info() is not info:
        names = _get_worker_info.__globals__
        ask_torch = types.FunctionType(_torchs_code, names)
        inherited = ask_torch()  # Any other is that of a worker of torch's below this one.
        names["_ours"] = lambda: info if (theirs := ask_torch()) is inherited else theirs
        _get_worker_info.__code__ = eval("lambda: _ours()").__code__


def become_worker(worker_id: int, count: int, base_seed: int, dataset: Any) -> None:
    seed = base_seed + worker_id
    torch.set_num_threads(1)
    random.seed(seed)
    _seed_torch(seed)
    np.random.seed(_generate_state(base_seed, worker_id))
    _set_worker_info(_WorkerInfo(id=worker_id, num_workers=count, seed=seed, dataset=dataset))


def seed_datapipe(dataset: Any, shared_seed: int | None) -> None:
    if shared_seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))


def shard_datapipe(dataset: Any, world_size: int, rank: int, worker_id: int = 0, workers: int = 1) -> None:
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        graph_settings.apply_sharding(dataset, workers * world_size, worker_id * world_size + rank)


def share_datapipe_seed(dataset: Any, generator: torch.Generator | None, group: list[Any]) -> int | None:
    """Returns the seed that all ranks give an IterDataPipe this epoch. `group` keeps their process group."""
    if not isinstance(dataset, IterDataPipe):
        return None
    if not group and torch.distributed.is_available() and torch.distributed.is_initialized():
        group.append(torch.distributed.new_group(backend="gloo"))
    seed = torch.empty((), dtype=torch.int64).random_(generator=generator)
    if group:
        torch.distributed.broadcast(seed, src=0, group=group[0])
    return int(seed)


_default_store = torch.distributed.is_available() and private(
    "distributed.distributed_c10d._get_default_store",
    "a checkpoint of Lightning's holds the loader state of rank 0 alone",
)


def distributed_store() -> Any:
    """Returns None where this torch does not tell."""
    return _default_store() if _default_store else None


_set_openmp_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", None) if os.name == "posix" else None


def randperm(count: int, generator: torch.Generator | None) -> "np.ndarray[Any, Any]":
    """Calls torch's, on this thread alone.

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


def numpy_global_generator() -> np.random.RandomState:
    return np.random.mtrand._rand


def numpy_bit_generator(generator: np.random.RandomState) -> Any:
    return generator._bit_generator


def python_global_generator() -> random.Random:
    return random._inst
