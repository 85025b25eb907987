"""What `slabwatch run` was asked to do. Times are seconds, and None is no limit."""

from __future__ import annotations

from typing import NamedTuple


class Options(NamedTuple):
    command: list[str]
    name: str | None
    restarts: int
    heartbeat_timeout: float | None
    auto_timeout: bool  # The heartbeat timeout is then only where it starts.
    startup_timeout: float | None
    grace: float
    warning_signal: int
    log_dir: str | None
    detach: bool
    on_event: list[str] | None
