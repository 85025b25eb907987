"""When a failed job is started again."""

from __future__ import annotations

FIRST_DELAY_S = 0.25
LONGEST_DELAY_S = 60.0
HEALTHY_S = 600.0  # after a run this long, the back-off starts over

# A failure is early if it comes this soon after the start. Imports alone can take most of a minute
# on a cluster's file system, so a job that has not beaten yet is given longer.
EARLY_S = 10.0
EARLY_WITHOUT_BEAT_S = 60.0
CRASH_LOOP = 6  # early failures in a row


class RestartPolicy:
    def __init__(self, allowed: int) -> None:
        self._left = allowed
        self._delay = 0.0
        self._early = 0

    @property
    def crash_loop(self) -> bool:
        return self._left > 0 and self._early >= CRASH_LOOP

    def after_failure(self, lasted: float, beaten: bool) -> float | None:
        """The seconds to wait before the next start, or None if there is none."""
        self._early = self._early + 1 if lasted < (EARLY_S if beaten else EARLY_WITHOUT_BEAT_S) else 0
        if not self._left or self.crash_loop:
            return None
        self._left -= 1
        doubled = 0.0 if lasted >= HEALTHY_S else 2 * self._delay
        self._delay = min(max(doubled, FIRST_DELAY_S), LONGEST_DELAY_S)
        return self._delay
