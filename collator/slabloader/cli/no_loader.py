"""Says so if a run has met no loader, as when a launcher replaces PYTHONPATH.

`run` becomes the command, and no code of ours may ever run in that. So a small process watches from outside,
as an orphan that the command cannot see. It leaves as soon as a loader is iterated or the command has ended.
"""

import contextlib
import os
import select
import socket
import sys

_POLL_S = 0.05
_NOTICE = (
    b"slabloader: The command has ended, and no torch DataLoader was seen in it, so nothing changed. If a "
    b"script replaces PYTHONPATH or the environment, or uses ssh, put `slabloader run` inside that script.\n"
)


def watch() -> str | None:
    """Returns the address for cancel(). A container's first process gets no watcher, as it would adopt it."""
    if sys.platform != "linux" or (command := os.getpid()) == 1:
        return None
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        # The abstract name goes with the socket. It is random, so a late cancel() reaches no stranger.
        inbox.bind(address := f"\0slabloader-{os.urandom(12).hex()}")
        if (parent := os.fork()) == 0:
            try:
                if os.fork() == 0:
                    _await_end(command, inbox.fileno())
            finally:
                os._exit(0)
        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
            os.waitpid(parent, 0)
        return address
    return None


def cancel(address: str) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(b"1", socket.MSG_DONTWAIT, address)


def _await_end(command: int, inbox: int) -> None:
    from slabwatch import linux

    # Whoever waits for the end of one of the command's pipes must not wait for us.
    for fd in linux.open_files(os.getpid()).keys() - {inbox, 2}:
        os.close(fd)
    started, is_running = linux.start_time(command), True
    while is_running:
        is_running = started is not None and linux.start_time(command) == started
        if select.select([inbox], [], [], _POLL_S * is_running)[0]:
            return
    os.write(2, _NOTICE)
