"""Decides which read-only files stay shared between forked workers. In all others, each has its own offset.

Under torch, workers that only read on in an unbuffered file each take its next record, and that needs one
offset. So such a file stays shared until a worker seeks in it, which shows that the worker needs its own. If
the dataset also holds a lock between processes, the workers take turns, and the file stays shared for good.
"""

import functools
import gc
import io
import os
import weakref
from typing import Any

from slabloader.introspect.walk import held
from slabloader.loader.config import Config
from slabwatch.workers import offsets

# The trainer fills this just before it forks, so that no worker has to search the dataset again.
_SHARED_UNTIL_A_SEEK = weakref.WeakSet[io.FileIO]()


def shared_files(config: Config) -> set[int]:
    """Returns the descriptors whose offsets the workers share when they start."""
    files, has_lock = _unbuffered_and_lock(config)
    if not has_lock:
        if config.workers == 1:
            return set()
        _SHARED_UNTIL_A_SEEK.update(files)
    return {file.fileno() for file in files}


def unbuffered(config: Config) -> set[int]:
    """Returns the descriptors of the dataset's files whose offset alone says where reading goes on."""
    return {file.fileno() for file in _unbuffered_and_lock(config)[0]}


def take_own_offsets_on_seek() -> None:
    """A worker calls this as it starts. It changes only the worker's copy of each file object."""
    for file in _SHARED_UNTIL_A_SEEK:
        vars(file).setdefault("seek", functools.partial(_first_seek, weakref.ref(file)))


def _first_seek(reference: Any, *arguments: Any) -> Any:
    file = reference()
    offsets.take_own([(file.fileno(), os.fstat(file.fileno()).st_ino, file.tell())])
    vars(file).pop("seek", None)
    return file.seek(*arguments)


def _unbuffered_and_lock(config: Config) -> tuple[list[io.FileIO], bool]:
    def is_wanted(value: Any) -> bool:
        return type(value) in (io.FileIO, io.BufferedReader) or _is_of_multiprocessing(value)

    found = held(config.roots(), is_wanted)
    # A buffer's raw file is no unbuffered one, and the lock inside a Value or a Queue guards no file.
    parts = gc.get_referents(*found)
    inner = {*map(id, parts), *(id(each) for part in parts if type(part) is dict for each in part.values())}
    direct = [each for each in found if id(each) not in inner]
    files = [each for each in direct if type(each) is io.FileIO and not each.closed and each.mode == "rb"]
    return files, any(map(_is_lock, direct))


def _is_of_multiprocessing(value: Any) -> bool:
    return any(str(base.__module__).startswith("multiprocessing") for base in type(value).__mro__)


def _is_lock(value: Any) -> bool:
    """The names are those of the base classes of multiprocessing's locks and of a manager's."""
    return any(base.__name__ in ("SemLock", "AcquirerProxy") for base in type(value).__mro__)
