"""A worker group reports on its workers with these events."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from slabwatch.core import signal_name


@dataclass(frozen=True)
class Exited:
    """A worker has ended. If `gone`, it writes no more memory.

    All that it started is then dead too, unless its target returned.
    """

    index: int
    pid: int | None  # It is None if the worker was never started.
    exit_code: int | None
    signal: int | None
    cause: Literal["died", "stalled", "deadlocked", "killed", "supervisor"]
    oom_killed: bool
    stack: str
    heartbeat: tuple[int, ...]
    gone: bool

    def describe(self) -> str:
        """Goes on from "The worker ..."."""
        if self.cause == "supervisor":
            text = "was lost with its supervisor"
        elif self.cause == "stalled":
            text = "made no progress and was killed"
        elif self.cause == "deadlocked":
            text = "was deadlocked and was killed"
        elif self.pid is None:
            text = "could not be started"
        elif self.oom_killed:
            text = "was killed by SIGKILL from the kernel's out-of-memory killer"
        elif self.signal is not None:
            text = f"was killed by {signal_name(self.signal)}"
        else:
            text = f"exited with code {self.exit_code}"
        if not self.gone:
            text += f" (process {self.pid} survived SIGKILL: it is stuck in the kernel, and is left behind)"
        return text


@dataclass(frozen=True)
class Stalled:
    """A worker has made no progress for `seconds`, and is left running. heartbeat[0] is 0 at its start."""

    index: int
    pid: int
    seconds: float
    stack: str
    heartbeat: tuple[int, ...]
