"""Decides whether a job that has failed is started again, and after how long."""

from __future__ import annotations

FIRST_DELAY_S = 0.25
LONGEST_DELAY_S = 60.0
HEALTHY_S = 600.0  # After a run this long, the back-off starts over.

# A failure is early if it comes this soon after the start. Imports alone can take most of a minute
# on a cluster's file system, so a job that has not beaten yet is given longer.
EARLY_S = 10.0
EARLY_WITHOUT_BEAT_S = 60.0
CRASH_LOOP = 6  # So many early failures in a row are a crash loop.
# Failures in a row that do not pass the furthest step. An attempt that has not even beaten may only have
# been waiting for another node, so it takes CRASH_LOOP of those.
NO_FURTHER = 3

RENDEZVOUS_PATIENCE_S = 3600.0  # This is twice the default timeout of torch's collectives.


class RestartPolicy:
    def __init__(self, allowed: int) -> None:
        self._left = allowed
        self._delay = 0.0
        self._early = 0
        self._turned_away_s = 0.0
        self._furthest: int | None = None
        self._no_further: list[bool] = []  # Each says whether such an attempt had beaten.

    @property
    def crash_loop(self) -> bool:
        return self._left > 0 and self._early >= CRASH_LOOP

    @property
    def hopeless(self) -> str | None:
        """Why the restarts that are left will not be used."""
        if self.crash_loop:
            return f"a crash loop: it failed soon after its start {CRASH_LOOP} times in a row"
        count = len(self._no_further)
        if self._left > 0 and (sum(self._no_further) >= NO_FURTHER or count >= CRASH_LOOP):
            return f"no progress: {count} restarts in a row got no further than step {self._furthest}"
        return None

    def after_closed_rendezvous(self, lasted: float, heartbeat_timeout: float | None) -> float | None:
        """The seconds until the next try, which uses up no restart. None if it has been tried for too long.

        A torchrun that fails closes the rendezvous. It stays closed until the node that holds it starts
        again, which under NCCL is only when that node is found to hang.
        """
        if self._turned_away_s > max(RENDEZVOUS_PATIENCE_S, 2 * (heartbeat_timeout or 0)):
            return None
        delay = min(max(self._turned_away_s / 4, FIRST_DELAY_S), LONGEST_DELAY_S)
        self._turned_away_s += lasted + delay
        return delay

    def after_failure(self, lasted: float, beaten: bool, step: int | None = None) -> float | None:
        """The seconds to wait before the next start, or None if there is none."""
        self._early = self._early + 1 if lasted < (EARLY_S if beaten else EARLY_WITHOUT_BEAT_S) else 0
        if beaten:
            self._turned_away_s = 0.0
        if step is not None and (self._furthest is None or step > self._furthest):
            self._furthest, self._no_further, self._early = step, [], 0
        elif self._furthest is not None:
            self._no_further.append(beaten)
        if not self._left or self.hopeless:
            return None
        self._left -= 1
        doubled = 0.0 if lasted >= HEALTHY_S else 2 * self._delay
        self._delay = min(max(doubled, FIRST_DELAY_S), LONGEST_DELAY_S)
        return self._delay
