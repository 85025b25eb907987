"""Lets a worker use /dev/tty, as a debugger does, while Ctrl-C still misses it and all that it starts.

That takes the trainer's session, and so workers are a background job of its terminal. They may write to it
and set its modes. To read, a worker joins the trainer's process group, which it does when it opens it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import Any

_JOB_CONTROL = (signal.SIGTTIN, signal.SIGTTOU)
_TERMINAL = ("/dev/tty", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def leave_the_trainers_group() -> None:
    """The supervisor calls this. A session of its own is one more way to find what a dead one has left."""
    if _has_terminal():
        os.setpgid(0, 0)
    else:
        os.setsid()


def share_with(trainer: int) -> None:
    """A worker calls this, once it has a process group of its own."""
    if not _has_terminal():
        return
    for signum in _JOB_CONTROL:
        signal.signal(signum, signal.SIG_IGN)  # Its programs inherit this, or ffmpeg would stop for good.

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _reads_terminal(arguments[0], arguments[2]):
            # The trainer may be gone, or this may be a thread.
            with contextlib.suppress(OSError, ValueError):
                os.setpgid(0, os.getpgid(trainer))
                for signum in _JOB_CONTROL:
                    signal.signal(signum, signal.SIG_DFL)

    sys.addaudithook(on_event)


def _reads_terminal(file: Any, flags: int) -> bool:
    if flags & os.O_WRONLY:
        return False
    if isinstance(file, int):
        return file <= 2 and os.isatty(file)
    path = os.fsdecode(file)
    return path in _TERMINAL or path.startswith("/dev/pts/")
