"""Torch's schedule: workers get batches in turn, `prefetch_factor` ahead. Its random numbers need that."""

import itertools
import math
import pickle
import time

from slabloader.loader.execution.process.crew import Crew
from slabloader.loader.execution.process.memory_limits import Window
from slabloader.loader.execution.process.protocol import Dispatch, Job, WorkerHandle, give_error
from slabloader.loader.execution.process.schedule import Schedule
from slabloader.loader.execution.process.worker import ProcessWorker, WorkerMain
from slabloader.loader.execution.worker import WorkerSetup
from slabloader.loader.fetch import heartbeat
from slabloader.loader.progress import Epoch, Outcome, WorkerState
from slabloader.system.native import gate
from slabwatch.workers import Exited


class _Channels(Dispatch[Job]):
    """Each job belongs to one worker and its replacements, which get theirs in order on their channel."""

    def __init__(self, is_stream: bool) -> None:
        super().__init__()
        self._is_stream = is_stream

    def post(self, worker: WorkerHandle, job: Job) -> None:
        self.out[job.serial] = job
        if worker.is_lost:
            self.hand_on(worker)
        elif worker.proof is None:
            worker.send(pickle.dumps(job.request()))

    def held_by(self, index: int) -> list[Job]:
        return [job for job in self.out.values() if job.worker == index]

    def note_exit(self, event: Exited) -> None:
        for job in self.held_by(event.index):
            if job.abandoned and event.cause == "killed":
                self.settle(job)

    def hand_on(self, worker: WorkerHandle) -> None:
        """Each batch of a lost worker is an error. A stream has one error, and then ends."""
        for job in self.held_by(worker.index):
            if worker.is_lost:
                give_error(job, worker.error)
                self.settle(job)
                worker.error = None if self._is_stream else worker.error
            else:
                worker.send(pickle.dumps(job.request()))


class RoundRobin(Schedule):
    def _start(self, epoch: Epoch) -> Crew:
        config, start = self._config, epoch.start
        self._depth = config.prefetch_factor * config.workers
        self._window = Window(config, self._pool, self._depth, self._depth)
        self._channels = channels = _Channels(config.is_stream)
        self._watches_all = not config.in_order or config.timeout > 0
        setup = WorkerSetup(config, start.base_seed, start.datapipe_seed)
        main = WorkerMain(ProcessWorker, setup, self._pool)
        return Crew(main, config.workers, channels, self._window, self._stats, self._learned.start_methods)

    def _open(self, epoch: Epoch) -> None:
        self._turn, self._loads = epoch.progress.turn, [0] * self._config.workers
        self._ended = {index for index, worker in enumerate(epoch.progress.workers) if worker.cursor.ended}

    def _collect(self, crew: Crew, count: int) -> None:
        crew.attend()
        for task in itertools.islice(self._tasks, count):
            while task.outcome is None and crew.receive(crew.workers[task.worker]):
                pass

    def _submit(self, crew: Crew, taken: Job | None) -> None:
        if taken is not None:
            self._loads[taken.worker] -= 1
            if not taken.samples and taken.outcome is Outcome.ENDED:
                self._ended.add(taken.worker)
        tasks = self._tasks
        while self._upcoming and len(tasks) < self._depth and (worker := self._next_worker()) >= 0:
            tasks.append(task := self._upcoming.popleft())
            task.worker = worker
            self._loads[worker] += 1
        if tasks and crew.failure is None:
            self._send(crew, self._window.size)
            crew.workers[tasks[0].worker].heartbeat[heartbeat.AWAITED] = tasks[0].serial

    def _next_worker(self) -> int:
        """Out of order, a worker that has its share is passed over. Returns -1 if none is left."""
        workers = len(self._loads)
        for _ in range(workers):
            worker, self._turn = self._turn, (self._turn + 1) % workers
            if worker not in self._ended and (
                self._config.in_order or self._loads[worker] < self._depth // (workers - len(self._ended))
            ):
                return worker
        return -1

    def _send(self, crew: Crew, count: int) -> None:
        """Sends those of the first `count` tasks that have no serial number yet."""
        tasks, sent = self._tasks, len(self._tasks)
        while sent and not tasks[sent - 1].serial:
            sent -= 1
        for task in itertools.islice(tasks, sent, count):
            task.serial = next(self._channels.serials)
            if task.outcome is None:
                self._channels.post(crew.workers[task.worker], task)

    def _wait(self, crew: Crew, task: Job, since: float) -> None:
        crew.wait(crew.workers if self._watches_all else [crew.workers[task.worker]], since)

    def end_epoch(self) -> tuple[WorkerState, ...]:
        if (crew := self._crew) is None:
            return ()
        try:
            if crew.is_sound:
                self._run_out(crew)
        except OSError:  # A replacement could not be started, which has left a step half done.
            crew.is_sound = False
        finally:
            crew.is_running_out = False
        self._stop_unless_sound()
        return tuple(worker.state for worker in crew.workers)

    def _run_out(self, crew: Crew) -> None:
        """Torch's workers finish an abandoned epoch's tasks too, and their random generators show it."""
        since = math.inf if crew.wait_was_broken else time.perf_counter()
        with gate:
            crew.is_running_out = True
            for task in self._tasks:
                task.abandoned = True
            crew.suspect_the_slow()
            self._send(crew, len(self._tasks))
        while True:
            with gate:
                if crew.is_closed:
                    return
                crew.drain(crew.workers)
                crew.attend()
                for job in reversed(self._channels.out.values()):  # Each worker's oldest job comes last.
                    crew.workers[job.worker].heartbeat[heartbeat.AWAITED] = job.serial
                if crew.failure or not self._channels.out:
                    self._tasks.clear()
                    return
            crew.wait(crew.workers, since)
