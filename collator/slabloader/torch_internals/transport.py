"""Follows a batch out of one of torch's own workers, whose loop is known by what it holds and not by name."""

import contextlib
import copyreg
import inspect
import multiprocessing.context
import multiprocessing.reduction
import os
import sys
import threading
import types
from typing import Any

import torch

from slabloader.torch_internals.lookup import (
    TORCH_FOLDER,
    UTILS,
    WORKER_NAMES,
    expect,
    is_torchs_own,
    private,
)

ForkingPickler = multiprocessing.reduction.ForkingPickler
_QUEUE = "data_queue"
expect(
    f"{UTILS}.worker._worker_loop.{_QUEUE}",
    any(_QUEUE in each.__code__.co_varnames for each in WORKER_NAMES.values() if inspect.isfunction(each)),
    "batches of a Collator leave torch's workers in torch's way, which is slower and needs /dev/shm",
)


def result_queue() -> Any:
    """Returns the queue through which this torch worker's batches leave, or None in any other process."""
    frame: Any = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_code.co_filename.startswith(TORCH_FOLDER) and _QUEUE in frame.f_code.co_varnames:
            return frame.f_locals.get(_QUEUE)
        frame = frame.f_back
    return None


def is_feeding(queue: Any) -> bool:
    """Tells whether this is the thread that pickles what is put on `queue`."""
    return threading.current_thread() is queue._thread


def in_pin_thread() -> bool:
    target: Any = getattr(threading.current_thread(), "_target", None)
    return is_torchs_own(target) and "pin_memory" in target.__qualname__ + target.__module__


def forking_reducers() -> dict[type, Any]:
    """With these, multiprocessing pickles what pickle cannot, such as a CUDA tensor or a Connection."""
    return {**copyreg.dispatch_table, **ForkingPickler._extra_reducers}  # type: ignore[attr-defined]


_get_shared_fd, _share_filename, _rebuild_storage, reduce_named_storage = _sharing = [
    private(path, "a tensor in shared memory leaves a worker as a copy, so writing to it changes no other")
    for path in (
        "UntypedStorage._get_shared_fd",
        "UntypedStorage._share_filename_cpu_",
        "multiprocessing.reductions.rebuild_storage_fd",
        "multiprocessing.reductions.reduce_storage",
    )
]


def shared_storage_fd(storage: torch.UntypedStorage) -> int:
    """Returns -1 for a mapped file, which torch also calls shared."""
    with contextlib.suppress(RuntimeError):
        if all(_sharing):
            return int(_get_shared_fd(storage))
    return -1


def shared_storage_name(storage: torch.UntypedStorage) -> str | None:
    """Only a storage that was shared under the strategy "file_system" has a name, and no descriptor."""
    is_named = torch.multiprocessing.get_sharing_strategy() == "file_system" and storage.filename is None
    if not (is_named and all(_sharing)) or shared_storage_fd(storage) >= 0:
        return None
    return os.fsdecode(_share_filename(storage)[1])


def map_shared_storage(fd: int, nbytes: int) -> torch.UntypedStorage:
    """Closes `fd`. Memory that is mapped already is not mapped again."""
    handed_over = types.SimpleNamespace(detach=lambda: fd)
    storage: torch.UntypedStorage = _rebuild_storage(torch.UntypedStorage, handed_over, nbytes)
    return storage


def is_spawning() -> bool:
    """Tells whether the pickle in progress starts a process, and so may carry descriptors."""
    return multiprocessing.context.get_spawning_popen() is not None
