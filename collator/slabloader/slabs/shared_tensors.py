"""A tensor in memory that the trainer has too, after share_memory_(), travels as a reference to that memory.

Torch would hand over a descriptor through a thread of the worker, which may be dead by then. Here the trainer
opens its own. Shared memory that only the worker has is nobody's to write to, and is copied like any other.
"""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Iterator
from typing import Any

import torch

from slabloader.torch_internals import (
    map_shared_storage,
    reduce_named_storage,
    shared_storage_fd,
    shared_storage_name,
)

_FileId = tuple[int, int]


def is_shared_with_trainer(storage: torch.UntypedStorage) -> bool:
    return _reducer(storage) is not None


def reduce_shared(storage: torch.UntypedStorage) -> Any:
    """Returns None unless the process that started this one can see what is written to `storage`."""
    return (reducer := _reducer(storage)) and reducer(storage)


def _reducer(storage: torch.UntypedStorage) -> Any:
    if not storage.is_shared() or (parent := multiprocessing.parent_process()) is None:
        return None
    made_here = f"/torch_{os.getpid()}_"
    if (name := shared_storage_name(storage)) is not None:
        return None if made_here in name else reduce_named_storage
    with contextlib.suppress(OSError):
        fd = shared_storage_fd(storage)
        path = f"/proc/{os.getpid()}/fd/{fd}"
        if made_here not in os.readlink(path) and (theirs := _find(parent.pid, fd, _file_id(path))):
            return lambda storage: (_mapped, ((theirs, path), _file_id(path), storage.nbytes()))
    return None


def _file_id(file: str | int) -> _FileId:
    status = os.stat(file)
    return status.st_ino, status.st_dev


@functools.lru_cache(4096)
def _find(pid: int, fd: int, wanted: _FileId) -> str | None:
    for path in _descriptors(pid, fd):
        with contextlib.suppress(OSError):
            if _file_id(path) == wanted:
                return path
    return None


def _descriptors(pid: int, likeliest: int) -> Iterator[str]:
    yield f"/proc/{pid}/fd/{likeliest}"  # A fork has kept the number.
    yield from (entry.path for entry in list(os.scandir(f"/proc/{pid}/fd")))


def _mapped(paths: tuple[str, ...], wanted: _FileId, nbytes: int) -> torch.UntypedStorage:
    for path in paths:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if _file_id(path) == wanted:
                return map_shared_storage(os.open(path, os.O_RDWR | os.O_CLOEXEC), nbytes)
    raise RuntimeError(
        "This batch holds a shared tensor that both the trainer and the worker have dropped since. Keep the "
        "tensor, or return a clone() of it."
    )
