"""All private names of multiprocessing and threading are used here. A worker is a multiprocessing.Process."""

from __future__ import annotations

import atexit
import contextlib
import mmap
import multiprocessing
import os
import pickle
import posix
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import context, popen_fork, process, reduction, util
from typing import Any

_context: Any = context
_process: Any = process
_util: Any = util

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_inherited: list[int] = []  # A worker that unpickles finds its descriptors here.


class _InheritedFd:
    """Names a descriptor by its position, since a fork server hands descriptors on under other numbers."""

    def __init__(self, position: int) -> None:
        self._position = position

    def detach(self) -> int:
        os.set_inheritable(fd := _inherited[self._position], False)
        return fd


class _Popen:
    """Stands in for the Popen through which objects pass descriptors while a process is spawned."""

    DupFd = _InheritedFd

    def __init__(self, keep_copy: Callable[[int], int]) -> None:
        self._keep_copy = keep_copy
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        # It is copied, because a replacement may be started long after the original was closed.
        self.fds.append(self._keep_copy(fd))
        return len(self.fds) - 1


@contextlib.contextmanager
def _default_left_open() -> Iterator[None]:
    """get_preparation_data fixes the default start method, and set_start_method would then fail."""
    is_open = multiprocessing.get_start_method(allow_none=True) is None
    try:
        yield
    finally:
        if is_open:
            multiprocessing.set_start_method(None, force=True)


def pickle_for_workers(target: object, fd: int, keep_copy: Callable[[int], int]) -> list[int]:
    """Writes all that a fresh interpreter needs. Returns the descriptors that it must inherit."""
    from multiprocessing import resource_tracker, spawn

    popen = _Popen(keep_copy)
    tracker = popen.duplicate_for_child(resource_tracker.getfd() or 0)
    with _default_left_open():
        preparation = spawn.get_preparation_data(process.current_process().name)
    if preparation["start_method"] not in ("fork", "spawn", "forkserver"):
        del preparation["start_method"]  # A new interpreter does not know others, such as joblib's "loky".
    outer = _context.get_spawning_popen()
    try:
        _context.set_spawning_popen(popen)
        with open(fd, "wb", closefd=False) as file:
            reduction.dump((preparation, tracker), file)
            reduction.dump(target, file)
    finally:
        _context.set_spawning_popen(outer)
    return popen.fds


def unpickle_in_worker(fd: int, inherited: Iterable[int]) -> Any:
    from multiprocessing import resource_tracker, spawn

    _inherited[:] = inherited
    current = _process.current_process()
    current._inheriting = True
    try:
        # It is mapped, because every worker shares this descriptor's offset.
        with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as payload:
            os.close(fd)
            preparation, tracker = pickle.load(payload)
            resource_tracker._resource_tracker._fd = _inherited[tracker]  # type: ignore[attr-defined]
            spawn.prepare(preparation)
            return pickle.load(payload)
    finally:
        del current._inheriting


def platform_default() -> str:
    """Returns the start method of a program that sets none."""
    return str(_context._default_context._default_context.get_start_method())


def fork_from_server(main: Callable[..., object], fds: list[int]) -> int:
    """Runs `main(parent_sentinel)` in a child of multiprocessing's own fork server. Returns its pid.

    Unlike a Process, it does not import the trainer's script. It finds the descriptors by fds_from_server().
    """
    from multiprocessing import forkserver

    with _default_left_open():
        status, request = forkserver.connect_to_new_process(fds)
    try:
        with open(request, "wb") as file:
            pickle.dump({"sys_path": [*sys.path, _ROOT]}, file)
            pickle.dump(types.SimpleNamespace(_bootstrap=main), file)
        return int(forkserver.read_signed(status))
    finally:
        os.close(status)


def fds_from_server() -> list[int]:
    from multiprocessing import forkserver

    return forkserver.get_inherited_fds() or []


def python_command() -> list[str]:
    from multiprocessing import spawn

    return [os.fsdecode(spawn.get_executable()), *_util._args_from_interpreter_flags()]


def _program(module: str, argument: object) -> str:
    # "-c" puts the working folder first on the path, where a user's file could shadow the library.
    return (
        "import sys; sys.path[:] = [p for p in sys.path if p]; "
        f"sys.path.insert(0, {_ROOT!a}); import slabwatch; del sys.path[0]; "
        f"import {module}; {module}.main({argument!a})"
    )


def spawn_python(python: list[str], module: str, argument: object, fds: Iterable[int]) -> int:
    """Starts `module.main(argument)` in a new interpreter. No Python code runs in between."""
    command = [*python, "-c", _program(module, argument)]
    return int(_util.spawnv_passfds(os.fsencode(python[0]), command, list(fds)))


def become_python(module: str, argument: object) -> None:
    """Does the same in this process. It returns in a frozen application, which has no interpreter."""
    if sys.executable and not getattr(sys, "frozen", False):
        command = [*python_command(), "-c", _program(module, argument)]
        posix.execv(command[0], command)  # A debugger replaces the one of `os`.


def flush_std_streams() -> None:
    _util._flush_std_streams()


def forget_exit_functions() -> None:
    """The exit functions that a fork inherits are the trainer's."""
    atexit._clear()


def run_as_process(
    work: Callable[[], None], method: str, index: int, parent: int, sentinel: int, is_like_torchs: bool
) -> int:
    """Runs `work` as the body of a multiprocessing.Process, finalizers included. Returns its exit code.

    One that `is_like_torchs` looks daemonic, so libraries such as joblib keep their work in it, with its
    random generators. It may have children all the same. It runs exit functions only where torch's would.
    """

    def body() -> None:
        try:
            work()
        finally:
            _shut_down_executors()

    worker = multiprocessing.get_context(method).Process(target=body, daemon=False)  # type: ignore[attr-defined]
    if is_like_torchs:
        worker.__class__ = type(type(worker).__name__, (type(worker),), {"daemon": True})
    worker._identity = (*worker._identity[:-1], index + 1)
    worker.name = "Process-" + ":".join(map(str, worker._identity))
    worker._parent_pid = parent
    code = int(worker._bootstrap(parent_sentinel=sentinel))
    # Older Pythons end a forked process without them.
    if not is_like_torchs or method == "spawn" or hasattr(popen_fork, "atexit"):
        atexit._run_exitfuncs()  # This worker has registered all of them.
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
