"""The trainer's account of the work table: the jobs that each batch was posted as, and what came of them.

The table tells who has a job, which matters only once a worker has died. This runs inside the signal gate.
"""

import itertools
import pickle
from typing import Any

from slabloader.loader.config import Config
from slabloader.loader.execution.autoscale import Autoscaler
from slabloader.loader.execution.process._work_table import WorkTable
from slabloader.loader.execution.process.memory_limits import Window
from slabloader.loader.execution.process.parts import (
    PartReply,
    Piece,
    QueuedTask,
    SharedBatch,
    Splitter,
    layout_of,
)
from slabloader.loader.execution.process.protocol import (
    Dispatch,
    WorkerHandle,
    slice_indices,
)
from slabloader.loader.progress import Outcome
from slabloader.loader.report import failures
from slabloader.slabs._pool import Pool
from slabwatch.workers import Exited

_BATCH = Outcome.BATCH


class Jobs(Dispatch[Piece]):
    shares_jobs = True
    epoch = 0  # This is the serial number of the latest BeginEpoch.

    def __init__(
        self,
        config: Config,
        pool: Pool,
        table: WorkTable,
        window: Window,
        splitter: Splitter,
        autoscaler: Autoscaler | None,
    ) -> None:
        super().__init__()
        self._config, self._pool, self.table = config, pool, table
        self._window, self._splitter, self._autoscaler = window, splitter, autoscaler
        self._left: dict[int, list[Piece]] = {}  # These stay claimed until a replacement has proven itself.
        self.fresh = 0  # So many were posted since workers were last woken.
        self.redo: list[QueuedTask] = []  # These must be posted again.

    def post(self, task: QueuedTask, workers: int, slack: float) -> None:
        cuts = self._splitter.cuts(self._config, task.rows, workers, slack) if task.rows else [0]
        task.is_posted = True
        if not 1 < len(cuts) <= self.table.room:
            task.jobs = [self._posted(Piece(task, task.indices))]
            return
        shared = SharedBatch(task.rows)
        if self._splitter.layout is not None:
            shared.lend(self._pool, self._splitter.layout, self.guardian)
        for start, stop in itertools.pairwise([*cuts, task.rows]):
            part = Piece(task, slice_indices(task.indices, start, stop))
            part.shared, part.start, part.rows = shared, start, stop - start
            task.jobs.append(self._posted(part))
        shared.running = len(cuts)

    def _posted(self, job: Piece) -> Piece:
        assert job.task is not None
        key, position, is_guess = job.task.place
        job.serial, job.epoch = next(self.serials), self.epoch
        job.place = key, position + job.start, is_guess
        job.slot = self.table.post(job.serial, job.task.priority, pickle.dumps(job.request()))
        self.out[job.serial] = job
        self.fresh += 1
        return job

    def held_by(self, index: int) -> list[Piece]:
        return [job for job in self.out.values() if self.table.holder(job.slot) == index]

    def note_exit(self, event: Exited) -> None:
        self._left[event.index] = self.held_by(event.index)
        for job in self._left[event.index]:
            if job.shared is not None and not event.gone:
                job.shared.is_haunted = True

    def hand_on(self, worker: WorkerHandle) -> None:
        """A part is posted again only if its process is gone, so that no two write into one window."""
        for job in (job for job in self._left.pop(worker.index, ()) if job.serial in self.out):
            if job.shared is not None and job.shared.is_haunted:
                self._load_whole(job.task)
            if job.task is None:
                self.settle(job)
            else:
                self.table.free(self.out.pop(job.serial).slot)
                self._posted(job)

    def take_back(self, task: QueuedTask) -> None:
        """Makes it a task that was never posted. Jobs that have begun run out, and are then dropped."""
        jobs, task.jobs, task.is_posted = task.jobs, [], False
        task.outcome = task.packed = task.value = task.diagnostics = task.copy = None
        for job in jobs:
            job.abandoned = True
            if job.serial in self.out and self.table.withdraw(job.slot):
                self._end(job)

    def _end(self, job: Piece) -> None:
        del self.out[job.serial]
        if job.shared is not None:
            job.shared.end_part()

    def _load_whole(self, task: QueuedTask | None) -> None:
        if task is not None:
            self.take_back(task)
            task.rows = 0
            self.redo.append(task)

    def settle(self, job: Piece, busy_s: float = 0.0) -> None:
        if job.samples:
            self._splitter.note_job(job.samples, busy_s)
            if self._autoscaler is not None:
                self._autoscaler.note_job(job.samples, busy_s)
        self.table.free(job.slot)
        self._end(job)
        if (task := job.task) is None:
            return
        if job.place[2] and job.outcome is not _BATCH:  # It was a guess, so its own epoch loads it again.
            self.take_back(task)
            self.redo += [] if task.place.is_guess else [task]
        elif job.shared is None:
            task.outcome, task.samples, task.packed, task.jobs = job.outcome, job.samples, job.packed, []
        else:
            if job.outcome is _BATCH:
                self._learn_from(task, PartReply._make(job.packed[0]))
            if job.task is not None and not job.shared.running:
                self._join(task, job.shared)

    def _learn_from(self, task: QueuedTask, reply: PartReply) -> None:
        splitter = self._splitter
        if reply.outline is not None and splitter.layout is not None:
            return
        parts = [job for job in self.out.values() if job.shared is not None]
        if reply.outline is None:
            splitter.note_misfit()
            for each in {task, *(part.task for part in parts)}:
                self._load_whole(each)
            return
        splitter.layout = layout_of(reply)
        for part in parts:
            assert part.shared is not None
            if part.task is not None and self.table.withdraw(part.slot):
                if part.shared.layout is None:
                    part.shared.lend(self._pool, splitter.layout, self.guardian)
                del self.out[part.serial]
                self._posted(part)

    def _join(self, task: QueuedTask, shared: SharedBatch) -> None:
        """The batch fails as its first failing part did, as it would have if loaded whole."""
        failed = next((job for job in task.jobs if job.outcome not in (_BATCH, Outcome.DROPPED)), None)
        filled = [job for job in task.jobs if job.outcome is _BATCH]
        outlines = {PartReply._make(job.packed[0]).outline for job in filled}
        if failed is None and len(outlines) > 1:
            self._splitter.note_misfit()
            self._load_whole(task)
            return
        outcome = failed.outcome if failed else _BATCH if filled else Outcome.DROPPED
        payload: Any = failed and failed.packed[0]
        if outcome is _BATCH:
            layout = self._splitter.layout = layout_of(PartReply._make(filled[0].packed[0]))
            if shared.layout not in (None, layout):
                self._splitter.note_misfit()
            try:
                payload = shared.join(self._pool, filled)
                self._window.note(nbytes := sum(column.nbytes for column in payload.columns))
                self._pool.note_batch(nbytes)
            except MemoryError as error:
                outcome, payload = Outcome.ERROR, failures.freeze(error)
        heard = task.jobs[: task.jobs.index(failed) + 1] if failed else task.jobs
        task.packed = payload, {}, [each for job in heard for each in job.packed[2]]
        task.outcome, task.samples, task.jobs = outcome, sum(job.samples for job in filled), []
