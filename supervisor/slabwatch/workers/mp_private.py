"""Every use of a private name of multiprocessing or threading. A worker is a multiprocessing.Process."""

from __future__ import annotations

import atexit
import mmap
import multiprocessing
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterable
from multiprocessing import context, process, reduction, util
from typing import Any

_context: Any = context
_process: Any = process
_util: Any = util


class _InheritedFd:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def detach(self) -> int:
        os.set_inheritable(self._fd, False)
        return self._fd


class _Popen:
    """Stands in for the Popen through which objects pass descriptors while a process is spawned."""

    DupFd = _InheritedFd

    def __init__(self, keep_copy: Callable[[int], int]) -> None:
        self._keep_copy = keep_copy
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        # A copy, because a replacement may be started long after the original was closed.
        self.fds.append(self._keep_copy(fd))
        return self.fds[-1]


def pickle_for_workers(target: object, fd: int, keep_copy: Callable[[int], int]) -> list[int]:
    """Writes all that a fresh interpreter needs. Returns the descriptors that it must inherit."""
    from multiprocessing import resource_tracker, spawn

    popen = _Popen(keep_copy)
    tracker = popen.duplicate_for_child(resource_tracker.getfd() or 0)
    # get_preparation_data would fix the default start method, and set_start_method would then fail.
    unset = multiprocessing.get_start_method(allow_none=True) is None
    preparation = spawn.get_preparation_data(process.current_process().name)
    if unset:
        multiprocessing.set_start_method(None, force=True)
    if preparation["start_method"] not in ("fork", "spawn", "forkserver"):
        del preparation["start_method"]  # such as joblib's "loky", which a new interpreter does not know
    outer = _context.get_spawning_popen()
    try:
        _context.set_spawning_popen(popen)
        with open(fd, "wb", closefd=False) as file:
            reduction.dump((preparation, tracker), file)
            reduction.dump(target, file)
    finally:
        _context.set_spawning_popen(outer)
    return popen.fds


def unpickle_in_worker(fd: int) -> Any:
    from multiprocessing import resource_tracker, spawn

    current = _process.current_process()
    current._inheriting = True
    try:
        # Mapped, because every worker shares this descriptor's offset.
        with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as payload:
            os.close(fd)
            preparation, tracker = pickle.load(payload)
            resource_tracker._resource_tracker._fd = tracker  # type: ignore[attr-defined]
            spawn.prepare(preparation)
            return pickle.load(payload)
    finally:
        del current._inheriting


def forkserver_preload() -> list[str]:
    from multiprocessing import forkserver

    modules = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    return [name for name in modules if name != "__main__"]


def python_command() -> list[str]:
    from multiprocessing import spawn

    return [os.fsdecode(spawn.get_executable()), *_util._args_from_interpreter_flags()]


def spawn_python(python: list[str], module: str, argument: object, fds: Iterable[int]) -> int:
    """Starts `module.main(argument)` in a new interpreter. No Python code runs in between."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # "-c" puts the working folder first on the path, where a user's file could shadow the library.
    program = (
        "import sys; sys.path[:] = [p for p in sys.path if p]; "
        f"sys.path.insert(0, {root!a}); import slabwatch; del sys.path[0]; "
        f"import {module}; {module}.main({argument!a})"
    )
    return int(_util.spawnv_passfds(os.fsencode(python[0]), [*python, "-c", program], list(fds)))


def flush_std_streams() -> None:
    _util._flush_std_streams()


def forget_exit_functions() -> None:
    """They are the trainer's."""
    atexit._clear()


def run_as_process(work: Callable[[], None], method: str, index: int, parent: int, sentinel: int) -> int:
    """Runs `work` as the body of a multiprocessing.Process, finalizers included. Returns its exit code."""

    def body() -> None:
        try:
            work()
        finally:
            _shut_down_executors()

    worker = multiprocessing.get_context(method).Process(target=body, daemon=False)  # type: ignore[attr-defined]
    worker._identity = (*worker._identity[:-1], index + 1)
    worker.name = "Process-" + ":".join(map(str, worker._identity))
    worker._parent_pid = parent
    code = int(worker._bootstrap(parent_sentinel=sentinel))
    atexit._run_exitfuncs()  # only those that this worker registered
    _util._exit_function()
    return code


def _shut_down_executors() -> None:
    """Runs the hooks with which joblib and concurrent.futures end their pools.

    A program runs them before it joins its child processes. A multiprocessing.Process runs them after,
    and so waits for ever for a pool that nobody has told to end.
    """
    hooks = getattr(threading, "_threading_atexits", [])
    while hooks:
        try:
            hooks.pop()()
        except Exception:
            traceback.print_exc()
