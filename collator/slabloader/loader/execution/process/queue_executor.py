"""The trainer's side of supervised workers under sample seeding, where any of them may load any rows.

The trainer runs only inside next(), so it posts jobs in a table, and workers claim them as they come free.
It learns who had a job from the reply, or from the table once a worker has died.
"""

import collections
import pickle
import select
import time
from typing import Any

from slabloader import messages
from slabloader.loader.execution.autoscale import Autoscaler, first_count
from slabloader.loader.execution.executor import Task
from slabloader.loader.execution.process._work_table import WorkTable
from slabloader.loader.execution.process.executor import PATIENCE_AFTER_BREAK_S, ProcessExecutor
from slabloader.loader.execution.process.jobs import Jobs
from slabloader.loader.execution.process.memory_limits import Window, workers_that_fit
from slabloader.loader.execution.process.parts import Splitter
from slabloader.loader.execution.process.protocol import (
    Job,
    QueuedTask,
    Response,
    Verdict,
    WorkerHandle,
    WorkerTask,
)
from slabloader.loader.execution.process.queue_worker import DISMISSED, WAKE_UP, QueueWorkerMain
from slabloader.loader.execution.process.steering import Unwatchable, shared_contents
from slabloader.loader.execution.scheduler import batches_to_keep_busy, queue_depth
from slabloader.loader.execution.worker import BUSY_S, WorkerSetup
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.fetch.kinds import can_fill_in_parts
from slabloader.loader.fetch.seeding import Place
from slabloader.loader.progress import Epoch, Outcome, WorkerState
from slabloader.loader.report import failures
from slabloader.loader.sampling.index_sources import IndexSource
from slabloader.system.native import gate
from slabwatch.workers import Exited, Stalled, WorkerGroup

_GLANCE_S = 0.002  # how often a wait looks for a worker that could load further ahead
_SHARED_BATCHES = 3  # one that is due, one that is being filled, and one for those who finish early
_NUMBER_BITS = 40  # of a priority, below those of the epoch

_CANNOT_GUESS = "prefetch_next_epoch has no effect: {}. Batches are the same without it."
_ODD_SAMPLER = "only the order of torch's own samplers can be known ahead, and this loader has another"


class QueueExecutor(ProcessExecutor):
    _jobs: Jobs | None = None
    _has_warned = False

    def _start(self, epoch: Epoch) -> None:
        config, learned = self._config, self._learned
        self._pool.sent = []  # so that taking a slab never frees those of a worker whose reply is unread
        self._splits, self._depth = can_fill_in_parts(config), queue_depth(epoch)
        self._splitter = learned.splitter = learned.splitter or Splitter()
        self._autoscaler = Autoscaler(config.workers) if config.scales_workers else None
        self._window = Window(config, self._pool, 1, self._depth)
        self._window.allow_small()
        self._waiting: collections.deque[QueuedTask] = collections.deque()  # this epoch's, not posted yet
        self._guesses: list[QueuedTask] | None = None  # for the next epoch, once they have been made
        self._guessed: list[QueuedTask] = []  # for this one, until its first submit()
        self._guesses_posted = 0
        self._shared: dict[int, Any] = {}  # the dataset's shared memory, from before the guesses were loaded
        self._sampler_epoch: int | None = None
        self._suspects: dict[int, tuple[int, float]] = {}  # by worker: its progress, and when to give up
        self._listened_to: dict[int, WorkerHandle] = {}
        count = learned.workers or first_count(config.workers) if config.scales_workers else config.workers
        table = WorkTable(config.workers)
        main = QueueWorkerMain(WorkerSetup(config, epoch.start.base_seed, None), self._pool, table)
        group = self._started(main, min(count, config.workers))
        with gate:
            self._jobs = Jobs(config, self._pool, table, self._window, self._splitter)
            self._jobs.guardian, self._poller = group.supervisor_pid or 0, select.epoll()
            self._poller.register(self._events_fd, select.EPOLLIN)
            for worker in self._workers:
                self._listen_to(worker)
            self._group = group
            self._note_count()

    def _listen_to(self, worker: WorkerHandle) -> None:
        if worker.is_running:
            self._poller.register(worker.channel.fd, select.EPOLLIN)
            self._listened_to[worker.channel.fd] = worker

    def _stop_listening(self, worker: WorkerHandle) -> None:
        """Before its descriptor is closed: a forked child's copy would keep it in the set."""
        if self._listened_to.pop(worker.channel.fd, None) is not None:
            self._poller.unregister(worker.channel.fd)

    def _serving(self) -> list[WorkerHandle]:
        return [worker for worker in self._workers if worker.is_running and not worker.is_dismissed]

    def _note_count(self) -> None:
        self._count = self._learned.workers = max(len(self._serving()), 1)
        self._shares: bool | None = None  # whether the window was sized for shared batches

    def begin(self, epoch: Epoch) -> None:
        are_stale = self._jobs is not None and bool(self._guesses) and self._is_steered()
        super().begin(epoch)
        with gate:
            if (jobs := self._jobs) is None:  # a signal handler has closed the loader
                return
            self._take_back(jobs, self._guessed)
            if are_stale:
                self._take_back(jobs, self._guesses or ())
                self._guesses = None
            jobs.epoch, self._counted_until = self._begin.serial, time.perf_counter()
            self._guessed, self._guesses, self._guesses_posted = self._guesses or [], None, 0
            last, self._sampler_epoch = self._sampler_epoch, epoch.start.sampler_epoch
            self._sampler_moves = last is None or last != self._sampler_epoch
            self._key, self._watches_all = epoch.key, True

    def _is_steered(self) -> bool:
        try:
            return shared_contents(self._config) != self._shared
        except Unwatchable:
            return True

    def stop(self) -> None:
        jobs, self._jobs = self._jobs, None
        try:
            super().stop()
        finally:
            if jobs is not None:
                jobs.drop_all()
                self._waiting.clear()
                self._guesses, self._guessed = [], []
                del self._poller, self._main  # not closed, since a signal handler may be inside a wait

    def pids(self) -> list[int]:
        return [*super().pids(), self._jobs.guardian] if self._jobs else []

    def new_task(self, number: int, indices: Any) -> Task:
        place = Place(self._key, self._source.position(number))
        task = self._queued(number, indices, place, self._begin.serial, self._spares_for(number))
        if number < len(self._guessed) and task.outcome is None:
            guess = self._guessed[number]
            if guess.place[:2] == place[:2] and guess.indices == task.indices:
                guess.spares = task.spares
                return guess
        return task

    def _queued(self, number: int, indices: Any, place: Place, epoch: int, spares: Any = None) -> QueuedTask:
        plain = self._encoded(number, indices, spares)
        rows = len(indices) if self._splits and type(indices) in (list, memoryview) else 0
        task = QueuedTask(number, plain.indices, rows, place, epoch << _NUMBER_BITS | number)
        task.outcome, task.value, task.spares = plain.outcome, plain.value, plain.spares
        return task

    def look_ahead(self, epoch: Epoch) -> None:
        start, order = epoch.start, epoch.order
        if not self._config.prefetch_next_epoch or self._guesses is not None or start.seeds is None:
            return
        guesses, obstacle = [], None if order.is_stock() else _ODD_SAMPLER
        try:
            self._shared = shared_contents(self._config)
        except Unwatchable as reason:
            obstacle = f"the dataset {reason}, so samples that were loaded early could be stale"
        if obstacle is None:
            told = start.sampler_epoch
            told = told + 1 if told is not None and self._sampler_moves else told
            source: IndexSource = order.guess(start.seeds, start.number + 1, told, self._depth)
            key = order.key(start.seeds[0], start.number + 1)
            for number in range(min(source.drawn, self._depth)):
                place = Place(key, source.position(number), True)
                guesses.append(self._queued(number, source.get(number), place, self._begin.serial + 1))
        elif not self._has_warned:
            self._has_warned = True
            messages.warn(_CANNOT_GUESS.format(obstacle))
        if self._guesses is None and epoch.source is self._source:  # or a signal handler has been here
            self._guesses = guesses

    def submit(self, tasks: collections.deque[Any], most: int | None = None) -> None:
        if (jobs := self._jobs) is None:
            return
        self._tasks = tasks
        if self._failure is not None:
            return
        self._admit(jobs, tasks)
        if self._is_sound or self.running_workers():
            self._post(jobs, tasks)
            self._wake(jobs)
            return
        error = next(worker.error for worker in self._workers if worker.error)
        for task in (task for task in tasks if task.outcome is None):
            jobs.take_back(task)
            task.outcome, task.packed = Outcome.ERROR, (error, {}, ())

    def _admit(self, jobs: Jobs, tasks: collections.deque[QueuedTask]) -> None:
        seen = len(tasks)
        while seen and not tasks[seen - 1].is_seen:
            seen -= 1
        for at in range(seen, len(tasks)):
            task = tasks[at]
            task.is_seen = True
            if task.place.is_guess:
                task.place = task.place._replace(is_guess=False)
            if not task.is_posted and task.outcome is None:
                self._waiting.append(task)
        if self._guessed:
            self._take_back(jobs, [task for task in self._guessed if not task.is_seen])
            self._guessed = []

    def _post(self, jobs: Jobs, tasks: collections.deque[QueuedTask]) -> None:
        window, waiting, guesses = self._window, self._waiting, self._guesses or ()
        shares = self._splits and self._splitter.is_in_use(self._config.usual_rows)
        if shares is not self._shares:
            whole = batches_to_keep_busy(self._config, self._count)
            window.want(min(whole, _SHARED_BATCHES) if shares and self._config.concurrency == 1 else whole)
            self._shares = shares
        while jobs.redo and jobs.table.room:
            if not (task := jobs.redo.pop()).is_posted:
                jobs.post(task, self._count, 0)
        ahead, ready = len(tasks) - len(waiting) + self._guesses_posted, None
        while jobs.table.room and (ahead < window.size or (waiting and waiting[0] is tasks[0])):
            if waiting:
                task = waiting.popleft()
            elif self._guesses_posted < len(guesses):
                task, self._guesses_posted = guesses[self._guesses_posted], self._guesses_posted + 1
            else:
                break
            if ready is None:
                ready = sum([each.outcome is not None for each in (*tasks, *guesses)]) if shares else 0
            # Batches that are not ready yet keep the workers from this one, so they give it less time.
            jobs.post(task, self._count, ready + (ahead - ready) / 4)
            ahead += 1
        if tasks:
            jobs.table.wait_for(tasks[0].priority)

    def _wake(self, jobs: Jobs) -> None:
        """One more than is due does no harm, and makes up for a worker that was woken and then ended."""
        count, jobs.fresh, index = jobs.fresh or jobs.table.has_backlog(), 0, -1
        while count and (index := jobs.table.resting(index + 1, True)) >= 0:
            self._send(self._workers[index], WAKE_UP)
            count -= self._workers[index].is_running

    def _take_back(self, jobs: Jobs, tasks: Any) -> None:
        for task in tasks:
            jobs.take_back(task)
        jobs.redo = [task for task in jobs.redo if task not in tasks]

    def discard_prefetched(self) -> bool:
        with gate:
            if (jobs := self._jobs) is not None:
                tasks: list[Any] = [task for task in self._tasks if task.indices is not None]
                self._take_back(jobs, [*tasks, *(self._guesses or ())])
                self._waiting, self._guesses_posted = collections.deque(tasks), 0
        return True

    def _poll(self, workers: list[WorkerHandle], seconds: float, since: float) -> None:
        jobs, window, poller = self._jobs, self._window, vars(self).get("_poller")
        if jobs is None or poller is None:
            return
        is_held_back = window.can_deepen and bool(
            self._waiting or self._guesses_posted < len(self._guesses or ())
        )
        began, is_starved = time.perf_counter(), jobs.table.has_backlog()
        if (
            is_held_back
            and began - since >= _GLANCE_S
            and jobs.table.resting(0, False) >= 0
            and not is_starved
        ):
            window.deepen(1)
            return
        if poller.poll(min(seconds, _GLANCE_S) if is_held_back or self._backlogged else seconds):
            self._heard = time.perf_counter()
        if is_starved and self._autoscaler is not None:
            self._autoscaler.note_starving(time.perf_counter() - began)

    def collect(self) -> None:
        if (group := self._group) is None or (jobs := self._jobs) is None or self._failure:
            return
        for fd, _ in self._poller.poll(0):
            if fd == self._events_fd:
                self._has_events = True
            else:
                self._talking.append(self._listened_to[fd])
        self._attend()
        if self._suspects:
            self._kill_the_stuck(group, jobs)
        if self._autoscaler is not None:
            last, self._counted_until = self._counted_until, time.perf_counter()
            if self._autoscaler.is_due(self._counted_until - last) and self._is_sound and not self._dead:
                self._resize(group, self._autoscaler.decide(self._count))

    def collect_next(self, count: int) -> None:
        """collect() has read every reply."""

    def _receive(self, worker: WorkerHandle) -> bool:
        if (jobs := self._jobs) is None or self._failure:
            return False
        if (frame := worker.channel.receive()) is None:
            if worker.channel.ended:
                self._stop_listening(worker)
            return False
        if worker.proof is not None:
            self._hear_verdict(worker, pickle.loads(frame))
            return True
        response = tuple.__new__(Response, pickle.loads(frame))
        self._take_in(worker, job := jobs.out[response.serial], response)
        if job.samples:
            self._splitter.note_job(job.samples, response.reply[BUSY_S])
            if self._autoscaler is not None:
                self._autoscaler.note_job(job.samples, response.reply[BUSY_S])
        jobs.settle(job)
        return True

    def _hear_verdict(self, worker: WorkerHandle, verdict: Verdict) -> None:
        super()._hear_verdict(worker, verdict)
        if self._failure is None:
            self._reissue(worker)

    def _resize(self, group: WorkerGroup, count: int) -> None:
        serving = self._serving()
        if count == len(serving):
            return
        for worker in serving[count:]:
            worker.is_dismissed = True
            self._send(worker, DISMISSED)
        if count > len(serving) and (pid := serving[0].heartbeat[heartbeat.PID]):
            unused = [worker for worker in self._workers if not worker.is_running]
            try:
                for worker in unused[: min(count - len(serving), workers_that_fit(pid))]:
                    self._launch(group, worker)
            except OSError:  # those that run will do
                pass
        self._note_count()

    def _launch(self, group: WorkerGroup, worker: WorkerHandle) -> None:
        super()._launch(group, worker)
        assert self._jobs is not None
        self._jobs.guardian = group.supervisor_pid or 0
        self._listen_to(worker)

    def _find_tasks(self, worker: WorkerHandle, event: Exited | Stalled) -> None:
        if worker.proof is not None and isinstance(event, Stalled):
            return  # Its verdict may be on the way, and it then holds jobs that are not the old worker's.
        held = self._jobs.held_by(worker.index) if self._jobs else []
        held.sort(key=lambda job: job.serial != event.heartbeat[heartbeat.TASK])
        worker.tasks = collections.deque(held)
        if isinstance(event, Exited):
            self._stop_listening(worker)
            self._suspects.pop(worker.index, None)
            for job in (job for job in held if job.shared is not None and not event.gone):
                job.shared.is_haunted = True

    def _judge(self) -> None:
        super()._judge()
        lost = [decision.error for decision in self._decisions if decision.is_lost and decision.error]
        if any(decision.stops_all for decision in self._decisions):
            return
        if lost and len(lost) < self.running_workers():
            messages.warn(f"{failures.thaw(lost[0])}\nThe other workers go on without it.")

    def _answer(self, task: WorkerTask, error: failures.Frozen | None) -> None:
        super()._answer(task, error)
        assert self._jobs is not None and isinstance(task, Job)
        self._jobs.settle(task)

    def _hand_on(self, worker: WorkerHandle, event: Exited) -> None:
        """Its jobs stay claimed until the replacement has proven itself, so their batches wait."""
        if self._config.concurrency > 1 and event.exit_code != 0:  # any of them may be to blame
            for job in worker.tasks:
                job.retry = job.retry or RetryPlan({}, False)
        if worker.proof is None:
            self._reissue(worker)
        self._note_count()

    def _reissue(self, worker: WorkerHandle) -> None:
        while worker.tasks:
            job = worker.tasks.popleft()
            assert self._jobs is not None and isinstance(job, Job)
            self._jobs.reissue(job)

    def end_epoch(self) -> tuple[WorkerState, ...]:
        """No batch depends on what a worker did before it, so nothing is waited for."""
        self._stop_unless_sound()
        with gate:
            if (jobs := self._jobs) is not None:
                self._take_back(jobs, self._tasks)
                self._tasks.clear()
                self._waiting.clear()
                deadline = time.perf_counter() + PATIENCE_AFTER_BREAK_S
                for worker in self._serving() if self._wait_was_broken else ():
                    self._suspects[worker.index] = worker.heartbeat[heartbeat.PROGRESS], deadline
        return ()

    def _kill_the_stuck(self, group: WorkerGroup, jobs: Jobs) -> None:
        for index, (progress, deadline) in list(self._suspects.items()):
            if time.perf_counter() > deadline:
                worker = self._workers[index]
                has_not_moved = self._suspects.pop(index) and worker.heartbeat[heartbeat.PROGRESS] == progress
                if has_not_moved and any(job.abandoned for job in jobs.held_by(index)):
                    worker.retiring = "was still stuck in an abandoned epoch"
                    group.kill(index)
