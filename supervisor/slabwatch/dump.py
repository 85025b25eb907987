"""Lets this Python process be asked for its stacks, with no help from the interpreter's loop.

csrc/stack_dump.c answers a signal by writing into a memfd, where stacks.py reads it. This file also
runs in the Pythons of a job that have no slabwatch installed, so it imports nothing of ours.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import faulthandler
import os

MEMFD_NAME = "slabwatch-stacks"

# These are real-time signals, which neither schedulers nor frameworks use.
DUMP_SIGNAL = 61
DUMP_AND_STOP_SIGNAL = 62

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _load_library() -> ctypes.CDLL:
    """Its name has the suffix of the Python that built it, and other machines' builds may lie beside it."""
    folder = os.path.dirname(__file__)
    for name in os.listdir(folder):
        if name.startswith("_stack_dump."):
            try:
                return ctypes.CDLL(os.path.join(folder, name))
            except OSError:
                continue
    raise ImportError(f"{folder} has no _stack_dump library for this machine. Install slabloader again.")


_arm = _load_library().stack_dump_arm


def new_memfd(name: str) -> int:
    """Conda's Pythons are built against a C library too old for os.memfd_create."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def set_unseen(signum: int, action: int) -> None:
    """Sets SIG_IGN or SIG_DFL. Unlike signal.signal, it works in any thread, and getsignal misses it."""
    _libc.signal(signum, ctypes.c_void_p(action))


def ignore_requests() -> None:
    """A request that is on its way must not meet the default action, which is death."""
    for signum in (DUMP_SIGNAL, DUMP_AND_STOP_SIGNAL):
        set_unseen(signum, _signal.SIG_IGN)


def disarm() -> None:
    """It also undoes the arm() of a parent."""
    faulthandler.unregister(DUMP_SIGNAL)
    ignore_requests()
    for name in os.listdir("/proc/self/fd"):
        try:
            if os.readlink("/proc/self/fd/" + name).split(" ")[0] == "/memfd:" + MEMFD_NAME:
                os.close(int(name))
        except OSError:
            continue


def arm() -> int:
    """Returns the descriptor that the stacks go to. Forks share it, and are asked one at a time."""
    import fcntl

    disarm()  # The reader must find just one memfd, and not a parent's.
    first = new_memfd(MEMFD_NAME)
    # As Python exits, faulthandler puts back what it has found here, which is SIG_IGN.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, (DUMP_SIGNAL,))
    try:
        fd = fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 3)  # Descriptor 0 is free if stdin is closed.
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)  # Each request empties it.
        faulthandler.register(DUMP_SIGNAL, fd, all_threads=True)
        _arm(fd, DUMP_SIGNAL, DUMP_AND_STOP_SIGNAL)
    finally:
        os.close(first)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    return fd


def arm_for_job(warning: int) -> None:
    """Has a Python that is starting answer for its stacks, and outlive the scheduler's `warning`.

    Some schedulers warn every process. Python still reports the default action, which Lightning needs.
    """

    def shield(action: int) -> None:
        if warning and _signal.getsignal(warning) == _signal.SIG_DFL:
            set_unseen(warning, action)

    def guarded(execute):  # type: ignore[no-untyped-def]
        """An exec drops handlers, so a request for stacks during it would kill the new program."""

        def execute_safely(*arguments: object, **options: object) -> None:
            ignore_requests()
            shield(_signal.SIG_DFL)  # A shell cannot trap what it finds ignored.
            try:
                execute(*arguments, **options)
            finally:
                shield(_signal.SIG_IGN)
                arm()

        return execute_safely

    if warning and _signal.getsignal(warning) == _signal.SIG_IGN:  # That is a parent's shield.
        _signal.signal(warning, _signal.SIG_DFL)
    # Lightning's teardown sets every signal to what Python has reported for it, which must not be death.
    for signum in (DUMP_SIGNAL, DUMP_AND_STOP_SIGNAL):
        _signal.signal(signum, _signal.SIG_IGN)
    shield(_signal.SIG_IGN)
    arm()
    os.execv, os.execve = guarded(os.execv), guarded(os.execve)
