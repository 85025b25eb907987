"""A job's datagram socket. It takes systemd's notify protocol, and `slabwatch stop` in the same form.

It lies in the job's private folder. Where that fails (a full disk, a path too long for a socket) it
gets an abstract name. Either way the kernel names each sender, and other users are not heard.
"""

from __future__ import annotations

import contextlib
import os
import socket

from slabwatch import linux

STOP = "X_SLABWATCH_STOP"  # Its value is the grace in seconds.
# torchrun.py sends the others.
SIGNAL = "X_SLABWATCH_SIGNAL"  # Its value is the number of a signal that the command has caught.
WARN = "X_SLABWATCH_WARN"  # Its value is the pids of the ranks, for which a warning is meant.
TURNED_AWAY = "X_SLABWATCH_RENDEZVOUS_CLOSED"
_MOST_AT_ONCE = 256  # A flood must not keep the supervisor from its other work.


class NotifySocket:
    def __init__(self, folder: str | None) -> None:
        self._socket = linux.datagram_socket_with_senders()
        self.address = f"@slabwatch-{os.urandom(12).hex()}"
        if folder is not None:
            # It has a name of its own, since another job can get the same path if the folder is deleted.
            path = os.path.join(folder, f"socket-{os.getpid()}")
            with contextlib.suppress(OSError):
                for stale in os.listdir(folder):  # The folder is locked, so these were dead jobs'.
                    if stale.partition("-")[0] == "socket":
                        os.unlink(os.path.join(folder, stale))
                self._socket.bind(path)
                self.address = path
                os.chmod(path, 0o600)
        if self.address.startswith("@"):
            self._socket.bind(_native(self.address))

    def fileno(self) -> int:
        return self._socket.fileno()

    def take(self) -> list[tuple[int, dict[str, str]]]:
        """The waiting messages: the sender's pid, and its assignments."""
        messages = []
        for _ in range(_MOST_AT_ONCE):
            if (received := linux.receive_with_sender(self._socket)) is None:
                break
            data, pid, uid = received
            if uid in (os.getuid(), os.geteuid(), 0):
                lines = (line.strip().partition("=") for line in data.decode(errors="replace").splitlines())
                messages.append((pid, {key: value for key, _, value in lines}))
        return messages

    def close(self) -> None:
        self._socket.close()
        if not self.address.startswith("@"):
            with contextlib.suppress(OSError):
                os.unlink(self.address)


def ask_to_stop(address: str, grace: float) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(5)
        sender.connect(_native(address))  # gVisor never calls an unconnected socket ready to send.
        sender.send(f"{STOP}={grace!r}".encode())


def _native(address: str) -> str:
    return "\0" + address[1:] if address.startswith("@") else address
