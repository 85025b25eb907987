"""`--heartbeat-timeout auto` is five times the longest pause between two beats, and at least 10 minutes.

`auto:T` makes it at least T. Pauses in `no_heartbeat()` count, and Ctrl-Z does not.

- It never falls, so a pause that the job has got through once is never a hang.
- It doubles after each strike, in case that pause was honest. A pause that ends after the job was told to
  stop counts twice and not five times, since the signal may have woken it from a hang.
- So a first evaluation of an hour costs three restarts, and one of over 80 minutes has a job that calls
  `progress()` given up. Use `auto:2h` or `no_heartbeat()` for those.
- It is kept across restarts, and with `--log-dir` for a later run of that name and folder. To forget it,
  remove `events.jsonl`.
"""

from __future__ import annotations

from slabwatch.job.options import Options

AUTO_FLOOR_S = 600.0  # the first evaluation or checkpoint comes before anything is known of it
MARGIN = 5
_DOUBT = 2  # the margin over a pause that may have been a hang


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
