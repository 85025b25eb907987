"""The heartbeat timeout. Under `auto` it never falls, so a pause that the job got through is no hang."""

from __future__ import annotations

from slabwatch.job.options import Options

AUTO_FLOOR_S = 600.0  # The first evaluation or checkpoint comes before anything is known of it.
MARGIN = 5
_DOUBT = 2  # This is the margin over a pause that may have been a hang.


class HeartbeatTimeout:
    def __init__(self, options: Options) -> None:
        self.seconds, self.auto = options.heartbeat_timeout, options.auto_timeout

    def after_pause(self, seconds: float, ending: bool = False) -> None:
        """Once the job is `ending`, the pause may be a hang from which our own signal woke it to save."""
        self.at_least((_DOUBT if ending else MARGIN) * seconds)

    def after_strike(self) -> None:
        """The pause may have been honest, and the next attempt would be struck at the same place."""
        self.at_least(_DOUBT * (self.seconds or 0))

    def at_least(self, seconds: float) -> None:
        if self.auto and self.seconds is not None:
            self.seconds = max(self.seconds, seconds)
