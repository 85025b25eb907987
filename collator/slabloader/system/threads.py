"""Starts our background threads so that the program's signals never go to them."""

import signal
from collections.abc import Callable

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
