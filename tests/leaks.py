"""What a test may not leave behind: processes, descriptors, threads and slabs."""

import contextlib
import ctypes
import os
import sys
import threading
import time
from pathlib import Path

import psutil

# multiprocessing starts these once for torch's own loader, and keeps them until the interpreter ends.
LASTING_PROCESSES = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")
# Stretches the deadlines that a healthy worker has to meet, where a fork takes most of a second.
SLOWNESS = float(os.environ.get("SLABLOADER_SLOWNESS", 1))


def wait_until(condition, timeout=20.0):
    """Polls for something that has no handshake, such as the end of another process's child."""
    deadline = time.monotonic() + timeout
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return result


def has_subreapers():
    return not ctypes.CDLL(None).prctl(37, ctypes.byref(ctypes.c_int()), 0, 0, 0)  # PR_GET_CHILD_SUBREAPER


def _processes():
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            command = "zombie" if child.status() == psutil.STATUS_ZOMBIE else " ".join(child.cmdline())
            if child.ppid() != os.getpid() or not any(name in command for name in LASTING_PROCESSES):
                yield f"process {child.pid}"


def _descriptors():
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            yield f"descriptor {fd} -> {os.readlink(f'/proc/self/fd/{fd}')}"


def _slabs():
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "memfd:slab" in line:
            yield f"mapping {line}"


def _threads():
    """Every thread that runs Python, also those that `threading` does not list, such as our idle thread."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident in sys._current_frames():
        yield f"thread {names.get(ident, ident)}"


def resources():
    return {*_processes(), *_descriptors(), *_slabs(), *_threads()}
