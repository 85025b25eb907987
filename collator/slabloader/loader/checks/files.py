"""Forked workers share the offset of a writable file, so each one's seek moves the others' reads.

In a read-only file each has its own, unless they may mean to read it in turn.

To hold such a file is no bug: it may be mapped, read with pread, reopened, or left to one worker. So a probe
notes the first call that relies on the offset, which a buffered file too makes by name on its raw file.
"""

import functools
import gc
import io
import itertools
import multiprocessing.synchronize
import os
import re
import sys
import traceback
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from slabloader.introspect.code import is_library_code
from slabloader.introspect.walk import held, held_by_path
from slabloader.loader.checks.base import (
    Beginning,
    Check,
    Loaded,
    Probe,
    is_of_multiprocessing,
    is_ours,
    roots_of,
)
from slabloader.loader.checks.mentions import mentioned_by_workers
from slabloader.loader.config import Config
from slabloader.loader.sampling.randomness import Generators

# Not read(): without a buffer or a seek, workers may mean to take a file's records in turn.
_WATCHED = ("seek", "readinto", "readall")
_READS = {"read", "readinto", "readline"}
_PLACES = {"seek", "lseek", "get_worker_info", "open", "extractfile"}  # The last two are those of archives.
_NO_DATA = ("/memfd:", "/dev/shm/torch_", "/dev/null", "/dev/nvidia", "/dev/pts/", "/proc/", "/sys/")
_WITHIN_A_PROCESS = ("_thread", "threading", "logging", "asyncio")  # modules whose locks keep no worker out
_MOST_DESCRIPTORS = 256  # with more, a search of the dataset is quicker than a look at each


class _Use(NamedTuple):
    file: int  # its id, which a fork keeps
    offset: int  # as the worker found it
    line: str


def _has_open_files() -> bool:
    """Most programs have none, and are spared the search."""
    names = os.listdir("/proc/self/fd")
    for name in names if len(names) <= _MOST_DESCRIPTORS else ():
        try:
            target = os.readlink(f"/proc/self/fd/{name}")
        except OSError:  # the listing's own
            continue
        if int(name) > 2 and target.startswith("/") and not target.startswith(_NO_DATA):
            return True
    return len(names) > _MOST_DESCRIPTORS


def read_in_turn(config: Config) -> set[int]:
    """The descriptors of unbuffered files from which the workers may each take the next record.

    That is right only with one offset, so these are left as under torch. The dataset holds a lock between
    processes beside them, or its code reads, and neither seeks nor asks which worker it is in.
    """
    files, has_lock = _unbuffered_and_lock(config)
    if has_lock or not files:
        return files
    names = mentioned_by_workers(roots_of(config))
    return files if names & _READS and not names & _PLACES else set()


def unbuffered(config: Config) -> set[int]:
    """The descriptors of the dataset's files whose offset alone says where reading goes on."""
    return _unbuffered_and_lock(config)[0]


def _unbuffered_and_lock(config: Config) -> tuple[set[int], bool]:
    def is_wanted(value: Any) -> bool:
        return type(value) in (io.FileIO, io.BufferedReader) or is_of_multiprocessing(value)

    found = held(roots_of(config), is_wanted)
    # A buffer's raw file is no unbuffered one, and the lock inside a Value or a Queue guards no file.
    parts = gc.get_referents(*found)
    inner = {*map(id, parts), *(id(each) for part in parts if type(part) is dict for each in part.values())}
    direct = [each for each in found if id(each) not in inner]
    return {each.fileno() for each in direct if _is_file(each)}, any(map(_is_lock, direct))


def _is_file(value: Any) -> bool:
    return type(value) is io.FileIO and not value.closed and value.readable() and value.seekable()


def _is_file_or_lock(value: Any) -> bool:
    return _is_file(value) or _is_lock(value)


def _is_lock(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, multiprocessing.synchronize.SemLock):
        return True
    if kind.__module__ == "_multiprocessing":  # the inside of one of those
        return False
    is_local = any(base.__module__.partition(".")[0] in _WITHIN_A_PROCESS for base in kind.__mro__)
    return hasattr(kind, "acquire") and hasattr(kind, "release") and not is_local


def _may_hold_a_lock(locks: list[Any]) -> bool:
    """One of these, or one on any file. One that lives elsewhere, as a Manager's does, cannot be asked."""
    if any(not isinstance(each, multiprocessing.synchronize.SemLock) for each in locks):
        return True
    if any(lock._semlock._is_mine() for lock in locks):
        return True
    try:
        return re.search(rf"(READ|WRITE) +{os.getpid()} ", Path("/proc/locks").read_text()) is not None
    except OSError:
        return False


def _callers_line() -> str:
    """The nearest in the user's own code, or else the nearest. Beyond the loader lie the trainer's frames."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    inside = list(itertools.takewhile(lambda frame: not is_ours(frame), frames)) or [sys._getframe(2)]
    frame = next((each for each in inside if not is_library_code(each.f_code)), inside[0])
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class _Uses(Probe):
    def __init__(self, config: Config, generators: Generators) -> None:
        super().__init__(config, generators)
        self._uses: list[_Use] = []
        found = held(roots_of(config), _is_file_or_lock) if config.workers > 1 and _has_open_files() else []
        self._locks = [each for each in found if not _is_file(each)]
        in_turn = read_in_turn(config) if found else ()
        for file in (each for each in filter(_is_file, found) if each.writable() or each.fileno() in in_turn):
            for name in _WATCHED if not vars(file).keys() & _WATCHED else ():
                vars(file)[name] = functools.partial(self._on_call, weakref.ref(file), file.tell(), name)

    def _on_call(self, reference: Any, offset: int, name: str, *arguments: Any) -> Any:
        file = reference()
        # A seek to either end is how a size is taken.
        if name != "seek" or (arguments and arguments[0] and arguments[1:] in ((), (os.SEEK_SET,))):
            for each in _WATCHED:
                vars(file).pop(each, None)
            if not _may_hold_a_lock(self._locks):
                self._uses.append(_Use(id(file), offset, _callers_line()))
        return getattr(io.FileIO, name)(file, *arguments)

    def look(self, loaded: Loaded) -> list[_Use] | None:
        uses, self._uses = self._uses, []
        return uses or None


class SharedOffset(Check):
    probe = _Uses

    def begin(self, config: Config, beginning: Beginning) -> None:
        self._config, self._first_uses = config, dict[int, tuple[int, _Use]]()

    def weigh(self, worker: int, evidence: list[_Use], batch: Any) -> str | None:
        for use in evidence:
            other, first = self._first_uses.setdefault(use.file, (worker, use))
            if other != worker and (path := self._path_if_shared(first, use)):
                return (
                    f"The workers share one offset in {path}, which was opened before they were forked. Each "
                    f"one's read at {use.line} moves it under the others, so samples get the wrong bytes, or "
                    "are lost. Open it read-only and buffered, or in each worker, or read it with "
                    "os.pread or mmap."
                )
        return None

    def _path_if_shared(self, first: _Use, second: _Use) -> str | None:
        """Workers that opened their own, as on unpickling or by dup2, have not moved the trainer's."""
        for path, file in held_by_path(roots_of(self._config), _is_file).items():
            if id(file) == first.file and not first.offset == second.offset == file.tell():
                return f"{path.removesuffix('.raw').removesuffix('.buffer')} ({file.name!r})"
        return None
