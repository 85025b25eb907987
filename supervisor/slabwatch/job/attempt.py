"""One start of a job's command: what became of it, and how that is judged."""

from __future__ import annotations

import math
import os
import signal
from typing import NamedTuple

from slabwatch import core
from slabwatch.preemption import SAVED

HUNG, OWN_FAILURE = 124, 125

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
        self.status = 0  # It is the status that wait() gave.
        self.kill_at = math.inf
        self.hang: str | None = None
        self.caught: int | None = None  # The command got this signal to end from someone else.
        self.turned_away = False  # torchrun has found its rendezvous closed.
        self.unequal_batches: str | None = None
        # The rest is known once it is over.
        self.after_warning = self.out_of_memory = self.beaten = False
        self.cut_short = False  # A warning has ended it, whatever the exit code says.
        self.saved = False  # A process has called exit_for_restart().
        self.step: int | None = None

    @property
    def killed_by(self) -> int | None:
        return os.WTERMSIG(self.status) if os.WIFSIGNALED(self.status) else None

    @property
    def code(self) -> int:
        """Negative for a signal. torchrun turns the codes of its ranks into 1."""
        code = os.waitstatus_to_exitcode(self.status)
        return SAVED if self.saved and code == 1 else code

    def result(self, stopped_by: str | None, warning: int) -> Result:
        unequal = f", and {self.unequal_batches}" if self.unequal_batches else ""
        if self.hang:
            return Result("hung", HUNG, f"hung: {self.hang}{unequal}")
        code = self.code
        outcome = f"exited with code {code}" if code >= 0 else f"killed by {core.signal_name(-code)}"
        if self.out_of_memory:
            outcome += ", just after the kernel's out-of-memory killer struck"
        state = "stopped" if -code in _DELIBERATE else "failed" if code else "finished"
        if stopped_by:
            state, outcome = "stopped", f"{outcome} after {stopped_by}"
        elif signum := self.caught or (self.after_warning and warning):
            state = "stopped" if code or self.cut_short else state
            outcome += f" after {core.signal_name(signum)}"
        elif self.turned_away and code:
            outcome += ", because torchrun's rendezvous is closed"
        elif state == "failed":
            outcome += unequal
        return Result(state, code if code >= 0 else 128 - code, outcome)
