"""The deadline of a replacement, from its start to its first batch.

It may wait for ever where the old worker did not: for a lock that the dead one held, or at a barrier that the
others have passed. Only time in which the trainer waits counts.
"""

from slabloader.loader.execution.process.protocol import WorkerHandle
from slabloader.loader.execution.process.recovery import RecoveryDecision
from slabloader.loader.fetch import heartbeat
from slabloader.loader.report.failures import Frozen
from slabwatch import stacks
from slabwatch.units import format_time

_LEAST_S = 8.0
_TIMES_THE_SLOWEST = 10
_LONGEST_STEP_S = 1.0  # A longer wait was a stop of the whole job.


class Probation:
    def __init__(self, death: RecoveryDecision, slowest_s: float, workers: list[WorkerHandle]) -> None:
        self.death, self._limit_s = death, max(_LEAST_S, _TIMES_THE_SLOWEST * slowest_s)
        self._seen, self._still_s, self._workers = (0, 0), 0.0, workers
        self._progress = [0] * len(workers)  # of all workers, when this one last moved

    def overdue(self, waited_s: float) -> Frozen | None:
        """The error, once the worker has stood still for too long."""
        words = self.death.worker.heartbeat
        seen, self._seen = self._seen, (words[heartbeat.PID], words[heartbeat.PROGRESS])
        is_still = seen == self._seen and words[heartbeat.ALLOWANCE] > 0
        self._still_s = self._still_s + min(waited_s, _LONGEST_STEP_S) if is_still else 0.0
        if not is_still:
            self._progress = [each.heartbeat[heartbeat.PROGRESS] for each in self._workers]
        if self._still_s < self._limit_s:
            return None
        stack = stacks.take([pid := seen[0]])[pid]
        return self.death.error_with(
            f"Its replacement has made no progress for {format_time(round(self._limit_s))}. It may wait for "
            "a lock that the old worker held, or at a barrier that the others have passed. Start the job "
            "again. If it was only slow, set sample_timeout, which takes the place of this deadline."
            + f"\nThe replacement's Python stack:\n{stack}"
            * bool(stack)
        )

    def stuck_with_it(self) -> list[int]:
        """The workers that have stood still as long, itself included."""
        return [
            each.index
            for each, progress in zip(self._workers, self._progress, strict=True)
            if each.heartbeat[heartbeat.PROGRESS] == progress and each.heartbeat[heartbeat.ALLOWANCE]
        ]
