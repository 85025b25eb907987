"""Starts our own background threads, and limits those of libraries."""

import os
import signal
import sys
from collections.abc import Callable

import threadpoolctl  # type: ignore[import-untyped]

# These come from a thread's own code, and if they were blocked faulthandler could not report them.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")


def with_signals_blocked(start: Callable[[], None]) -> None:
    """A thread inherits its signal mask, so no signal can reach one that `start` starts."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        faults = {signal.Signals[name] for name in _FAULTS}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def cap_threads(most: int) -> None:
    """Of BLAS, OpenMP and OpenCV in this process. One that is loaded later reads the environment."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
        given = os.environ.get(name, "")
        os.environ[name] = str(min(int(given), most) if given.isdecimal() else most)
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        if library.num_threads > most:
            library.set_num_threads(most)
    if (opencv := sys.modules.get("cv2")) is not None and opencv.getNumThreads() > most:
        opencv.setNumThreads(most)
