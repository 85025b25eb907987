"""Chooses the count of workers for `num_workers="auto"`, from the trainer's waiting and their busy time.

It adds workers while the trainer waits for work that none has begun, takes them back if they bring nothing,
and retires those that stand idle.
"""

import math

_INTERVAL_S = 0.2
_STARVED = 0.02  # The trainer may wait for this share of its time for lack of a worker.
_LEAST_GAIN = 0.1  # Added workers must bring this share of what they would if they hindered nobody.
_HEADROOM = 1.3  # So many workers are kept for each that is busy on average.
_LONGEST_HOLD_S = 300.0
_LONGEST_STEP = 4  # The count grows at most by this factor, or the first wait would ask for every core.


def first_count(ceiling: int) -> int:
    """Few, since a worker's memory is not known yet."""
    return min(ceiling, 2)


class Autoscaler:
    def __init__(self, ceiling: int) -> None:
        self._ceiling, self._clock = ceiling, 0.0
        self._before: tuple[int, float] | None = None  # Before it grew, it had this count and capacity.
        # A step that was undone is not tried again for a while, and for longer each time.
        self._grows_at, self._hold_s = 0.0, 1.0
        self._quiet_s, self._has_shrunk, self._has_grown = 1.0, False, False
        self.start_over()

    def start_over(self) -> None:
        self._elapsed_s = self._starved_s = self._busy_s = self._squares = 0.0
        self._jobs = self._samples = 0

    def note_job(self, samples: int, busy_s: float) -> None:
        self._jobs += 1
        self._samples += samples
        self._busy_s += busy_s
        self._squares += busy_s**2 / samples

    def note_starving(self, seconds: float) -> None:
        self._starved_s += seconds

    def is_due(self, seconds: float) -> bool:
        """Counts that much time of an epoch."""
        self._clock, self._elapsed_s = self._clock + seconds, self._elapsed_s + seconds
        return self._elapsed_s >= _INTERVAL_S

    def decide(self, running: int) -> int:
        """The count to run from now on."""
        is_starved = self._starved_s > _STARVED * self._elapsed_s
        if self._has_grown:  # The wait for new workers to start and catch up says nothing of their number.
            if self._jobs >= running:
                self._has_grown = False
                self.start_over()
            return running
        if self._before is not None and self._jobs < running:
            return running
        if not is_starved and self._elapsed_s < self._quiet_s:
            return running
        count = self._grown(running) if is_starved else self._shrunk(running)
        self._has_grown = count > running
        self.start_over()
        return count

    def _capacity(self, running: int) -> tuple[float, float]:
        """The least and the most samples a second, within two standard errors: samples may be uneven."""
        if self._jobs < 2 or not self._busy_s:
            return 0.0, math.inf
        mean = self._busy_s / self._samples
        error = 2 * math.sqrt(max(self._squares / self._samples - mean**2, 0) / (self._jobs - 1))
        return running / (mean + error), running / (mean - error) if error < mean else math.inf

    def _grown(self, running: int) -> int:
        least, most = self._capacity(running)
        before, self._before = self._before, None
        if before is not None and most < before[1] * (1 + _LEAST_GAIN * (running / before[0] - 1)):
            self._grows_at, self._hold_s = self._clock + self._hold_s, min(4 * self._hold_s, _LONGEST_HOLD_S)
            return min(before[0], running)
        if running >= self._ceiling or self._clock < self._grows_at:
            return running
        if self._has_shrunk:
            self._has_shrunk, self._quiet_s = False, min(4 * self._quiet_s, _LONGEST_HOLD_S)
        self._before = (running, least) if self._jobs >= running else None
        fed_s = self._elapsed_s - self._starved_s
        needed = math.ceil(_HEADROOM * running * self._elapsed_s / fed_s) if fed_s > 0 else self._ceiling
        return min(max(needed, 2 * running), _LONGEST_STEP * running, self._ceiling)

    def _shrunk(self, running: int) -> int:
        self._before = None
        needed = math.ceil(_HEADROOM * self._busy_s / self._elapsed_s) if self._jobs >= running else running
        count = min(running, max(needed, running // 2, 1))
        self._has_shrunk |= count < running
        return count
