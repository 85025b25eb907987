"""Lets the ranks of a machine print one closing report, with no rank waiting for another.

Each listens on an abstract socket, which goes with its process. One that ends hands what it has to a rank
that still listens. The last one finds none, and prints.
"""

import contextlib
import json
import socket
import sys
import time
from typing import NamedTuple

_MOST_RANKS = 256  # on a machine
_LONGEST_TEXT, _PATIENCE_S = 1 << 14, 2.0


class Summary(NamedTuple):
    rank: int
    wait_s: float
    text: str  # Only that of the slowest rank travels.


def _bound(name: str) -> socket.socket | None:
    inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        inbox.bind(name)
    except OSError:
        inbox.close()
        return None
    inbox.setblocking(False)
    return inbox


class Relay:
    def __init__(self, token: str) -> None:
        self._name = f"\0slabloader-{token}-"
        places = (_bound(f"{self._name}{place}") for place in range(_MOST_RANKS * (sys.platform == "linux")))
        self._inbox = next(filter(None, places), None)

    def hand_on(self, own: Summary) -> list[Summary]:
        """Returns what this rank must print, slowest first, which is nothing if another has taken it over."""
        if (inbox := self._inbox) is None:
            return [own]
        deadline = time.monotonic() + _PATIENCE_S
        # Of two that end at once, one must still listen. Only one process can hold this name.
        while (turn := _bound(f"{self._name}turn")) is None and time.monotonic() < deadline:
            time.sleep(0.005)
        with inbox, turn or contextlib.nullcontext():
            inbox.shutdown(socket.SHUT_RD)  # That also holds for the copies which workers have inherited.
            found = [own]
            with contextlib.suppress(OSError, ValueError, TypeError):
                while message := inbox.recv(16 * _LONGEST_TEXT):
                    found += (Summary(*each) for each in json.loads(message))
            first, *others = sorted(found, key=lambda each: -each.wait_s)
            light = [
                first._replace(text=first.text[:_LONGEST_TEXT]),
                *(each._replace(text="") for each in others),
            ]
            message = json.dumps(light).encode()
            for place in range(_MOST_RANKS):
                with contextlib.suppress(OSError):
                    inbox.sendto(message, f"{self._name}{place}")
                    return []
            return [first, *others]
