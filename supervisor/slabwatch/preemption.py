"""What a job calls to leave in time when a scheduler takes its machines.

A signal reaches the ranks at different steps, so they vote. A vote is a collective on the CPU, in a group of
its own, so it never waits for a GPU. Quick steps share one vote, and each vote fixes when the next is due.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import weakref
from types import FrameType
from typing import Any, NoReturn

from slabwatch import beats

SAVED = 75  # This is EX_TEMPFAIL.
WARNING_VARIABLE = "SLABWATCH_WARNING_SIGNAL"

_STEPS_TO_VOTE = 500  # The steps between two votes should take so many times as long as a vote.
LONGEST_PERIOD_S = 5.0  # This is well within the 30 s that schedulers leave after SIGTERM.
_MOST_CALLS = 64  # No more pass between two votes, since the steps may suddenly become slow.

_listening = _signalled = _agreed = False
_earlier: dict[int, Any] = {}  # Ours have replaced these handlers.
_ballot: _Ballot | None = None


def should_stop() -> bool:
    """True on every rank at the same step, once any rank has been warned or told to stop. It stays true.

    Call it after each step, equally often on every rank, and the first time from the main thread. From then
    on SIGTERM, SIGHUP and the scheduler's warning no longer end the process. A handler that the program had
    set still runs. The warning is SIGUSR1, or under `slabwatch run` its `--warning-signal`.

    With `torch.distributed` the ranks vote over Gloo, at most 64 calls and about five seconds apart, and at
    each call if the steps are slow. A vote waits for 30 minutes, or for the default group's `timeout` if that
    is longer.

    It works with or without slabwatch around the job. Without, also call it once before torch's own loader
    forks its workers, or they die of a warning that is sent to every process.
    """
    global _ballot, _agreed
    if not _listening:
        _listen()
    if _ballot is not None and _ballot.calls_left > 1:
        _ballot.calls_left -= 1
    elif not _agreed:
        distributed = beats.initialized_distributed()
        if distributed is None or distributed.get_world_size() == 1:
            _ballot, _agreed = None, _signalled
        else:
            if _ballot is None or _ballot.world() is not distributed.group.WORLD:
                _ballot = _Ballot(distributed)
            _agreed = _ballot.vote(distributed, _signalled)
    return _agreed


def exit_for_restart() -> NoReturn:
    """Ends the job with 75, the code that means "saved, and not finished".

    After `should_stop()` has been true it first waits for the other ranks, since a launcher would end one
    that is still saving. It raises `SystemExit`. torchrun turns the code into 1, and slabwatch turns it back.
    """
    distributed = beats.initialized_distributed()
    if _agreed and distributed and _ballot is not None and _ballot.world() is distributed.group.WORLD:
        with beats.no_heartbeat(), contextlib.suppress(RuntimeError):  # Another rank may simply have exited.
            distributed.barrier(_ballot.group())
        distributed.destroy_process_group()
    beats.note_saved()
    sys.exit(SAVED)


class _Ballot:
    """It holds the groups weakly, so that destroy_process_group() ends their threads."""

    def __init__(self, distributed: Any) -> None:
        self.world = weakref.ref(distributed.group.WORLD)
        self.group = weakref.ref(distributed.new_group(backend="gloo", timeout=_timeout(distributed)))
        self.calls_left = self._calls = 1
        self._cost_s, self._voted_at = 0.0, time.perf_counter()

    def vote(self, distributed: Any, wish: bool) -> bool:
        torch, began = sys.modules["torch"], time.perf_counter()
        # The shortest time in a vote is its real cost, since the others were waiting for that rank.
        own = [wish, (began - self._voted_at) / self._calls, -self._cost_s]
        votes = torch.tensor(own, dtype=torch.float64, device="cpu")
        distributed.all_reduce(votes, distributed.ReduceOp.MAX, self.group())
        wished, step_s, minus_cost_s = votes.tolist()
        period_s = min(-minus_cost_s * _STEPS_TO_VOTE, LONGEST_PERIOD_S)
        self._calls = max(min(int(period_s / max(step_s, 1e-9)), 2 * self._calls, _MOST_CALLS), 1)
        self.calls_left, self._voted_at = self._calls, time.perf_counter()
        self._cost_s = self._voted_at - began
        return bool(wished)


def _timeout(distributed: Any) -> Any:
    """A job may have raised its own for a long evaluation on one rank, and the others wait in the vote.

    Torch has no public way to read a group's timeout. Its store's is another one if the job brings the store.
    Without these private names, the vote has torch's default.
    """
    world, timeouts = distributed.group.WORLD, [distributed.default_pg_timeout]
    for device in getattr(world, "_device_types", ()):
        with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend tells.
            timeouts.append(world._get_backend(device).options._timeout)
    return max(timeouts)


def _listen() -> None:
    global _listening
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            "The first slabwatch.should_stop() sets signal handlers, which only the main thread can do. "
            "Call it there once, before the thread starts."
        )
    for signum in (*_stop_signals(), _warning_signal()):
        found = signal.getsignal(signum) if signum else _on_signal
        is_nohup = found == signal.SIG_IGN and signum == getattr(signal, "SIGHUP", None)
        if found is not _on_signal and not is_nohup:
            _earlier[signum] = found
            signal.signal(signum, _on_signal)
    _listening = True


def _stop_signals() -> list[int]:
    return [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def _warning_signal() -> int:
    """It is 0 on Windows, which has none."""
    text = os.environ.get(WARNING_VARIABLE, "")
    return int(text) if text.isdecimal() else getattr(signal, "SIGUSR1", 0)


def _on_signal(signum: int, frame: FrameType | None) -> None:
    global _signalled
    _signalled = True
    if callable(earlier := _earlier.get(signum)):
        earlier(signum, frame)


def _forget_in_fork() -> None:
    """A pool ends its workers with SIGTERM. They go on outliving a warning that is sent to every process."""
    global _listening, _signalled, _agreed, _ballot
    for signum in _stop_signals() if _listening else ():
        if signal.getsignal(signum) is _on_signal:
            signal.signal(signum, _earlier[signum] or signal.SIG_DFL)
    _listening, _signalled, _agreed, _ballot = False, False, False, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_fork)
