"""What the two schedules share: tasks are drawn ahead, a Crew answers them, and they come due in order.

Only _draw(), unpack() and a wait run user code or block. The rest runs inside the signal gate, so a handler
never sees half a step.
"""

import collections
import itertools
import os
import pickle
from typing import Any

from slabloader.errors import is_from_a_handler
from slabloader.loader.execution.executor import CANNOT_LOAD_AGAIN, Executor, Task
from slabloader.loader.execution.process.crew import Crew
from slabloader.loader.execution.process.parts import Joined
from slabloader.loader.execution.process.protocol import (
    Job,
    decode_indices,
    encode_indices,
    give_error,
    load_payload,
)
from slabloader.loader.fetch import heartbeat
from slabloader.loader.progress import Diagnostics, Epoch, Outcome
from slabloader.loader.report import failures
from slabloader.slabs._pool import Pool
from slabloader.slabs.transport import pack
from slabloader.system.native import gate

_BATCH = Outcome.BATCH  # Looking up a member of an enum is slow.


class Schedule(Executor):
    takes_tasks_ahead = True
    _pool: Pool
    _crew: Crew | None = None
    _depth: int  # So many tasks are ahead of the trainer.

    def _start(self, epoch: Epoch) -> Crew:
        raise NotImplementedError

    def _open(self, epoch: Epoch) -> None:
        """Is called once the workers have been told about the epoch, and before its first task is drawn."""
        raise NotImplementedError

    def _new_task(self, number: int, indices: Any) -> Job:
        return self._encoded(Job(number, None), indices)

    def _look_ahead(self) -> None:
        """Is called when the epoch has no more tasks to draw."""

    def _collect(self, crew: Crew, count: int) -> None:
        """Answers the first `count` tasks if their replies have come, and perhaps others."""
        raise NotImplementedError

    def _submit(self, crew: Crew, taken: Job | None) -> None:
        """Moves tasks from `_upcoming` to `_tasks`, which `taken` has just left, and starts what fits."""
        raise NotImplementedError

    def _wait(self, crew: Crew, task: Job, since: float) -> None:
        raise NotImplementedError

    def begin(self, epoch: Epoch) -> None:
        self._epoch, self._first, self._drawn = epoch, epoch.progress, epoch.progress.batches
        self._is_stale = False
        self._upcoming = collections.deque[Any]()  # These are drawn, and beyond the depth.
        self._tasks = collections.deque[Any]()  # These are within the depth, and undelivered.
        if (crew := self._crew) is None:
            crew = self._crew = self._start(epoch)
            self._pid, self.processes = os.getpid(), crew.group.processes()
        crew.begin(epoch)
        self._open(epoch)
        self._draw(0)
        with gate:
            if not crew.is_closed:
                self._submit(crew, None)

    def advance(self, since: float) -> bool:
        if self._pid != os.getpid():
            raise RuntimeError("This iterator's workers belong to the parent process. Call iter(loader).")
        if self._is_stale and self._tasks:
            raise RuntimeError(CANNOT_LOAD_AGAIN)
        self._draw(1)
        with gate:
            if (crew := self._crew) is None:
                return False
            self.is_broken, tasks = True, self._tasks
            self._collect(crew, 1)
            due = self.ready = self._take(tasks)
            self._submit(crew, due)
            self.is_broken = False
        if due is not None or not tasks:
            return due is not None
        if crew.failure is None:
            self._wait(crew, tasks[0], since)
        elif tasks[0].outcome is None:  # As for a lost worker, a stream has one error, and then ends.
            give_error(tasks[0], None if crew.has_told and self._config.is_stream else crew.failure)
            crew.has_told = True
        return True

    def _draw(self, beyond_depth: int) -> None:
        """Runs the sampler exactly as far ahead as torch does."""
        source, first = self._epoch.source, self._first
        source.reach(wanted := self._epoch.progress.batches + self._depth + beyond_depth)
        while (nth := self._drawn) < wanted:
            number = nth if nth >= first.frontier else first.undelivered(nth - first.batches)
            if number >= source.drawn:
                self._look_ahead()
                break
            task = self._new_task(number, source.get(number))
            self._drawn += 1
            self._upcoming.append(task)

    def _take(self, tasks: collections.deque[Job]) -> Job | None:
        """Takes out the task that is due, if it has been answered. Out of order, any may be."""
        for task in tasks:
            if task.outcome is not None:
                tasks.remove(task)
                return task
            if self._config.in_order:
                break
        return None

    def answered(self, count: int) -> list[Task]:
        with gate:
            if (crew := self._crew) is not None:
                self.is_broken = True
                self._collect(crew, count)
                self.is_broken = False
            tasks = itertools.islice(self._tasks, count if self._config.in_order else None)
            return [task for task in tasks if task.outcome is not None]

    def _encoded(self, task: Job, indices: Any, is_guess: bool = False) -> Job:
        """Gives the task its indices and spares, or the error that pickling them has raised."""
        has_spares = self._config.on_error == "replace" and not is_guess
        spares = self._epoch.source.spares_for(task.number) if has_spares else None
        try:
            encoded = encode_indices(indices, self._config.batched)
            task.indices, task.spares = encoded, None if spares is None else pack(spares, None)
        except Exception as error:
            self._fail(task, error, f"pickling the indices of {failures.name_batch(self._config, indices)}")
        return task

    def _fail(self, task: Task, error: Exception, doing: str) -> None:
        if is_from_a_handler(error):
            raise
        frozen = failures.freeze(error, failures.whereabouts(error, self._config, None, doing))
        task.outcome, task.value = Outcome.ERROR, failures.thaw(frozen)

    def unpack(self, task: Task) -> None:
        if (packed := task.packed) is None:
            return
        payload, claimed, diagnostics = packed
        try:
            if diagnostics:
                columns = zip(*map(pickle.loads, diagnostics), strict=True)
                task.diagnostics = Diagnostics._make([*itertools.chain(*column)] for column in columns)
            if type(payload) is Joined:
                task.value = payload.batch(self._pool)
            elif task.outcome is _BATCH:
                task.value = load_payload(self._pool, payload, claimed)
            elif payload is not None:
                task.value = failures.thaw(payload)
        except Exception as error:
            batch = failures.name_batch(self._config, decode_indices(task.indices))
            self._fail(task, error, f"unpickling {batch}")
        task.packed = None

    def _stop_unless_sound(self) -> None:
        """The next epoch then has new workers, so a failure that no batch has told of is raised here."""
        if (crew := self._crew) is not None and not crew.is_sound:
            self.stop()
            if crew.failure is not None and not crew.has_told:
                raise failures.thaw(crew.failure)

    def stop(self) -> None:
        crew, self._crew = self._crew, None
        if crew is not None:
            self._tasks, self._upcoming = collections.deque(), collections.deque()
            crew.close()

    def pids(self) -> list[int]:
        return [worker.heartbeat[heartbeat.PID] for worker in self._crew.workers] if self._crew else []

    def running_workers(self) -> int:
        return sum(worker.is_running for worker in self._crew.workers) if self._crew else 0
