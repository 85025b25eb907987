"""Adapts torchrun as Python imports it, so that the ranks get their time to save.

Torchrun's own settings cannot do this: a signal that it is told to handle ends the ranks, even if they would
save and go on. Nor can signals from outside, since some schedulers signal torchrun too. This file runs in
Pythons that may have no slabwatch, so it imports nothing else of it.
"""

from __future__ import annotations

import atexit
import math
import os
import signal
import socket
import sys
import threading
import time
from typing import Any

# These are as in job/notify.py.
_SIGNAL, _WARN, _TURNED_AWAY = "X_SLABWATCH_SIGNAL", "X_SLABWATCH_WARN", "X_SLABWATCH_RENDEZVOUS_CLOSED"
_UNLIMITED_S = 10**6  # poll() takes no more than 24 days.
_POLL_S = 0.05


class _Agent:
    def __init__(self, api: Any) -> None:
        self._api = api
        self._start, self._close = api.PContext.start, api.PContext.close
        self._raise = api._terminate_process_handler
        self._grace = float(os.environ["SLABWATCH_GRACE"])
        self._supervisor = int(os.environ["SLABWATCH_PULSES"].partition(":")[0])
        self._warning = int(os.environ.get("SLABWATCH_WARNING_SIGNAL", signal.SIGUSR1))
        self._pid = os.getpid()
        self._context: Any = None
        self._held: list[int] | None = None  # These signals came while the ranks were being started.
        self._warned_until = -math.inf
        self._allowed: float | None = None  # The ranks get so long, once a signal has told us to end.
        self._closing = False

    def start(self, context: Any) -> None:
        if time.monotonic() < self._warned_until:
            message = "no ranks are started just after the scheduler's warning"
            raise self._api.SignalException(message, sigval=signal.Signals(self._warning))
        self._pid, self._context, self._allowed, self._held = os.getpid(), context, None, []
        if threading.current_thread() is threading.main_thread():
            for signum in (signal.SIGUSR1, signal.SIGUSR2, self._warning):
                if signal.getsignal(signum) == signal.SIG_DFL:
                    signal.signal(signum, self._pass_on)
        try:
            self._start(context)
        finally:
            held, self._held = self._held, None
        for number in held:
            self._pass_on(number, None)

    def close(self, context: Any, death_sig: int | None = None, timeout: float = 30) -> None:
        # One rank's exit is no reason to break into the save of another.
        while self._allowed is None and time.monotonic() < self._warned_until and _running_ranks(context):
            time.sleep(_POLL_S)
        self._closing = True
        try:
            self._close(context, death_sig, max(timeout, self._allowed or 0))
        finally:
            self._closing = False

    def terminate(self, signum: int, frame: object) -> None:
        if self._closing and self._allowed is not None:
            return  # The scheduler and slabwatch both send it. To raise again would abandon the ranks.
        # The supervisor then keeps the deadline, which `slabwatch stop --grace` can change.
        supervised = self._report(signum) and signum in (signal.SIGTERM, signal.SIGHUP)
        self._allowed = _UNLIMITED_S if supervised else min(self._grace, _UNLIMITED_S)
        self._raise(signum, frame)

    def _pass_on(self, signum: int, frame: object) -> None:
        if os.getpid() != self._pid:  # A forked rank has inherited the handler.
            signum = signal.SIGTERM if signum == self._warning else signum
            if signal.getsignal(signum) == self._pass_on:
                signal.signal(signum, signal.SIG_DFL)
            os.kill(os.getpid(), signum)
        elif self._held is not None:
            self._held.append(signum)
        elif signum == self._warning:
            # The supervisor knows what to do with a rank that has no handler, or none yet.
            self._warned_until = time.monotonic() + self._grace
            _notify(f"{_WARN}={' '.join(map(str, _running_ranks(self._context)))}")
        else:
            for pid in _running_ranks(self._context):
                os.kill(pid, signum)  # Its group is spared, since a loader's workers may have no handler.

    def _report(self, signum: int) -> bool:
        """Whether the supervisor has been told. A torchrun that a script runs is that script's business."""
        return os.getppid() == self._supervisor and _notify(f"{_SIGNAL}={int(signum)}")


def _notify(message: str) -> bool:
    address = os.environ.get("NOTIFY_SOCKET", "")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(5)
            # gVisor never calls an unconnected socket ready to send.
            sender.connect("\0" + address[1:] if address.startswith("@") else address)
            sender.send(message.encode())
    except OSError:
        return False
    return True


def _report_closed_rendezvous() -> None:
    if type(getattr(sys, "last_value", None)).__name__ == "RendezvousClosedError":
        _notify(f"{_TURNED_AWAY}=1")


def _running_ranks(context: Any) -> list[int]:
    """These are children that have not been reaped, so no pid can have gone to a stranger."""
    running = []
    for pid in context.pids().values():
        try:
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                running.append(pid)
        except ChildProcessError:
            continue
    return running


def adapt(api: Any) -> None:
    """`api` is torch.distributed.elastic.multiprocessing.api, just imported."""
    agent = _Agent(api)
    api.PContext.start = lambda context: agent.start(context)
    api.PContext.close = lambda context, *args, **options: agent.close(context, *args, **options)
    api._terminate_process_handler = agent.terminate
    atexit.register(_report_closed_rendezvous)
