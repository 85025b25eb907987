"""One start of a job's command: what became of it, and how that is judged."""

from __future__ import annotations

import math
import os
import signal
from typing import NamedTuple

from slabwatch import core

HUNG, OWN_FAILURE = 124, 125
WARNING = signal.SIGUSR1  # a scheduler's, that the job's time is nearly up

# Someone meant these, also when they went straight to the job. systemd draws the same line.
_DELIBERATE = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)


class Result(NamedTuple):
    state: str
    exit_code: int
    outcome: str


class Attempt:
    def __init__(self) -> None:
        self.pid = 0
        self.running = False
        self.status = 0  # from wait()
        self.kill_at = math.inf
        self.hang: str | None = None
        self.caught: int | None = None  # a signal to end, which the command got from someone else
        self.turned_away = False  # by a rendezvous of torchrun that is closed
        # Known once it is over:
        self.after_warning = self.out_of_memory = self.beaten = False
        self.step: int | None = None

    @property
    def killed_by(self) -> int | None:
        return os.WTERMSIG(self.status) if os.WIFSIGNALED(self.status) else None

    def result(self, stopped_by: str | None) -> Result:
        if self.hang:
            return Result("hung", HUNG, f"hung: {self.hang}")
        code = os.waitstatus_to_exitcode(self.status)
        outcome = f"exited with code {code}" if code >= 0 else f"killed by {core.signal_name(-code)}"
        if self.out_of_memory:
            outcome += ", just after the kernel's out-of-memory killer struck"
        state = "stopped" if -code in _DELIBERATE else "failed" if code else "finished"
        if stopped_by:
            state, outcome = "stopped", f"{outcome} after {stopped_by}"
        elif signum := self.caught or (self.after_warning and WARNING):
            state, outcome = "stopped" if code else state, f"{outcome} after {core.signal_name(signum)}"
        elif self.turned_away and code:
            outcome += ", because torchrun's rendezvous is closed"
        return Result(state, code if code >= 0 else 128 - code, outcome)
