"""Lets this Python process be asked for its stacks, with no help from the interpreter's loop.

faulthandler answers a signal by writing into a memfd, where stacks.py reads it. This file also
runs in the Pythons of a job that have no slabwatch installed, so it imports nothing of ours.
"""

import faulthandler
import os

MEMFD_NAME = "slabwatch-stacks"

# Real-time signals, which neither schedulers nor frameworks use.
DUMP_SIGNAL = 61
DUMP_AND_STOP_SIGNAL = 62


def new_memfd(name: str) -> int:
    """Conda's Pythons are built against a C library too old for os.memfd_create."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes

    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 1)  # MFD_CLOEXEC
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def arm() -> int:
    """Returns the descriptor that the stacks go to. Forks share it, and are asked one at a time."""
    import fcntl

    faulthandler.unregister(DUMP_SIGNAL)
    for name in os.listdir("/proc/self/fd"):  # the reader must find just one, and not a parent's
        try:
            if os.readlink("/proc/self/fd/" + name).split(" ")[0] == "/memfd:" + MEMFD_NAME:
                os.close(int(name))
        except OSError:
            continue
    first = new_memfd(MEMFD_NAME)
    fd = fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 3)  # stdin may be closed
    os.close(first)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)  # the reader empties it
    faulthandler.register(DUMP_SIGNAL, fd, all_threads=True)
    return fd
