"""The schedule of sample seeding, where any worker may load any rows.

The trainer runs only inside next(), so it posts jobs in a table, and workers claim them as they come free.
A guess at a batch of the next epoch is posted like any other, and counts for nothing until iter() has drawn
the same indices for the same place.
"""

import collections
import contextlib
import math
import time
from collections.abc import Collection
from typing import Any

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.execution.autoscale import Autoscaler, first_count
from slabloader.loader.execution.process._work_table import WorkTable
from slabloader.loader.execution.process.crew import LONGEST_WAIT_S, Crew
from slabloader.loader.execution.process.jobs import Jobs
from slabloader.loader.execution.process.memory_limits import Window, workers_that_fit
from slabloader.loader.execution.process.parts import QueuedTask, Splitter
from slabloader.loader.execution.process.protocol import Job, give_error
from slabloader.loader.execution.process.queue_worker import DISMISSED, WAKE_UP, QueueWorker
from slabloader.loader.execution.process.schedule import Schedule
from slabloader.loader.execution.process.steering import Unwatchable, shared_contents
from slabloader.loader.execution.process.worker import WorkerMain
from slabloader.loader.execution.worker import WorkerSetup
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.kinds import can_fill_in_parts
from slabloader.loader.progress import Epoch, WorkerState
from slabloader.loader.sampling.index_sources import starts_over
from slabloader.loader.sampling.order import EpochStart
from slabloader.loader.sampling.seeded_order import SeededOrder
from slabloader.loader.sampling.seeds import Place
from slabloader.system.native import gate

_LEAST_QUEUE = 32  # With so many batches, others can run past a sample that takes as long as a dozen steps.
_GLANCE_S = 0.002  # A wait looks this often for a worker that could load further ahead.
_SHARED_BATCHES = 3  # One is due, one is being filled, and one is for those who finish early.
_NUMBER_BITS = 40  # In a priority, these lie below the bits of the epoch.

_CANNOT_GUESS = "prefetch_next_epoch has no effect: {}. Batches are the same without it."
_ODD_SAMPLER = "only the order of torch's own samplers can be known ahead, and this loader has another"


def _queue_depth(epoch: Epoch) -> int:
    config = epoch.config
    if not config.has_default_prefetch:
        return config.prefetch_factor * config.workers
    # After a `break`, a sampler that goes on across epochs has lost all that was drawn ahead.
    least = _LEAST_QUEUE if starts_over(epoch.order.sampler) else 0
    return max(least, _batches_to_keep_busy(config, config.workers))


def _batches_to_keep_busy(config: Config, workers: int) -> int:
    return 2 * workers * math.ceil(config.concurrency / config.usual_rows)


class SharedQueue(Schedule):
    _jobs: Jobs
    _has_warned = False

    def _start(self, epoch: Epoch) -> Crew:
        config, learned = self._config, self._learned
        self._pool.sent = []  # With this, taking a slab never frees those of a worker whose reply is unread.
        self._splits, self._depth = can_fill_in_parts(config), _queue_depth(epoch)
        self._splitter = learned.splitter = learned.splitter or Splitter()
        self._autoscaler = Autoscaler(config.workers) if config.scales_workers else None
        self._window = Window(config, self._pool, 1, self._depth, takes_small_ones=True)
        self._sized_for = False, 0  # The window's size is for so many workers, with or without parts.
        self._waiting = collections.deque[QueuedTask]()  # These are this epoch's, and not posted yet.
        self._guesses: list[QueuedTask] | None = None  # These are for the next epoch.
        self._guessed: list[QueuedTask] = []  # These were for this one, and last until its first _submit().
        self._shared: dict[int, Any] = {}  # The dataset's shared memory held this before the guesses.
        self._sampler_epoch: int | None = None
        count = learned.workers or first_count(config.workers) if config.scales_workers else config.workers
        table = WorkTable(config.workers)
        jobs = Jobs(config, self._pool, table, self._window, self._splitter, self._autoscaler)
        main = WorkerMain(QueueWorker, WorkerSetup(config, epoch.start.base_seed, None), self._pool, table)
        crew = Crew(main, min(count, config.workers), jobs, self._window, self._stats, learned.start_methods)
        self._jobs = jobs
        return crew

    def _open(self, epoch: Epoch) -> None:
        are_stale = bool(self._guesses) and self._is_steered()
        with gate:
            if (crew := self._crew) is None:
                return
            guesses = self._guesses or []
            self._take_back([*self._guessed, *(guesses if are_stale else ())])
            self._guessed, self._guesses, self._guesses_posted = [] if are_stale else guesses, None, 0
            self._serial = self._jobs.epoch = crew.epochs
            self._counted_until = time.perf_counter()
            last, self._sampler_epoch = self._sampler_epoch, epoch.start.sampler_epoch
            self._sampler_moves = last is None or last != self._sampler_epoch

    def _is_steered(self) -> bool:
        try:
            return shared_contents(self._config) != self._shared
        except Unwatchable:
            return True

    def stop(self) -> None:
        had_workers = self._crew is not None
        try:
            super().stop()
        finally:
            if had_workers:
                self._waiting, self._guesses, self._guessed = collections.deque(), [], []
                del self._jobs  # The table's file closes with it.

    def pids(self) -> list[int]:
        return [*super().pids(), self._jobs.guardian] if self._crew else []

    def _new_task(self, number: int, indices: Any) -> Job:
        place = self._epoch.place(number)
        task, guessed = self._queued(number, indices, place), self._guessed
        if number < len(guessed) and task.outcome is None:
            guess = guessed[number]
            if guess.place[:2] == place[:2] and guess.indices == task.indices:
                guess.spares = task.spares
                return guess
        return task

    def _queued(self, number: int, indices: Any, place: Place) -> QueuedTask:
        rows = len(indices) if self._splits and type(indices) in (list, memoryview) else 0
        task = QueuedTask(number, rows, place, (self._serial + place.is_guess) << _NUMBER_BITS | number)
        self._encoded(task, indices, place.is_guess)
        return task

    def _look_ahead(self) -> None:
        start, order = self._epoch.start, self._epoch.order
        if not self._config.prefetch_next_epoch or self._guesses is not None:
            return
        assert isinstance(order, SeededOrder)
        guesses, obstacle = [], None if order.is_stock() else _ODD_SAMPLER
        try:
            self._shared = shared_contents(self._config)
        except Unwatchable as reason:
            obstacle = f"the dataset {reason}, so samples that were loaded early could be stale"
        if obstacle is None:
            told = start.sampler_epoch
            told = told + 1 if told is not None and self._sampler_moves else told
            coming = EpochStart(start.number + 1, sampler_epoch=told, seeds=start.seeds)
            source, key = order.guess(coming, self._depth), order.key(coming)
            for number in range(min(source.drawn, self._depth)):
                place = Place(key, source.position(number), True)
                guesses.append(self._queued(number, source.get(number), place))
        elif not self._has_warned:
            self._has_warned = True
            messages.warn(_CANNOT_GUESS.format(obstacle))
        self._guesses = guesses

    def _submit(self, crew: Crew, taken: Job | None) -> None:
        tasks, jobs = self._tasks, self._jobs
        while self._upcoming and len(tasks) < self._depth:
            tasks.append(task := self._upcoming.popleft())
            if task.place.is_guess:
                task.place = task.place._replace(is_guess=False)
            if not task.is_posted and task.outcome is None:
                self._waiting.append(task)
        if self._guessed:
            self._take_back([task for task in self._guessed if task.place.is_guess])
            self._guessed = []
        if crew.failure is not None:
            return
        if crew.is_sound or self.running_workers():
            self._post(jobs, crew.count)
            # One more than is due does no harm, and makes up for a worker that was woken and then ended.
            count, jobs.fresh, index = jobs.fresh or jobs.table.has_backlog(), 0, -1
            while count and (index := jobs.table.resting(index + 1, True)) >= 0:
                crew.workers[index].send(WAKE_UP)
                count -= crew.workers[index].is_running
            return
        error = next(worker.error for worker in crew.workers if worker.error)
        for task in (task for task in tasks if task.outcome is None):
            jobs.take_back(task)
            give_error(task, error)

    def _post(self, jobs: Jobs, workers: int) -> None:
        tasks, window, waiting, guesses = self._tasks, self._window, self._waiting, self._guesses or ()
        shares = self._splits and self._splitter.is_in_use(self._config.usual_rows)
        if (shares, workers) != self._sized_for:
            whole = _batches_to_keep_busy(self._config, workers)
            window.want(min(whole, _SHARED_BATCHES) if shares and self._config.concurrency == 1 else whole)
            self._sized_for, self._learned.workers = (shares, workers), workers
        while jobs.redo and jobs.table.room:
            if not (task := jobs.redo.pop()).is_posted:
                jobs.post(task, workers, 0)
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
            jobs.post(task, workers, ready + (ahead - ready) / 4)
            ahead += 1
        if tasks:
            jobs.table.wait_for(tasks[0].priority)

    def _take_back(self, tasks: Collection[QueuedTask]) -> None:
        for task in tasks:
            self._jobs.take_back(task)
        self._jobs.redo = [task for task in self._jobs.redo if task not in tasks]

    def discard_prefetched(self) -> None:
        with gate:
            if self._crew is not None:
                tasks = [task for task in self._tasks if task.indices is not None]
                self._take_back([*tasks, *(self._guesses or ())])
                self._waiting, self._guesses_posted = collections.deque(tasks), 0

    def _wait(self, crew: Crew, task: Job, since: float) -> None:
        """A trainer that waits while a worker rests has earned a deeper window."""
        table, has_more = crew.main.table, self._waiting or self._guesses_posted < len(self._guesses or ())
        assert table is not None
        is_held_back = self._window.can_deepen and has_more
        began, is_starved = time.perf_counter(), table.has_backlog()
        if is_held_back and began - since >= _GLANCE_S and table.resting(0, False) >= 0 and not is_starved:
            self._window.deepen()
            return
        crew.wait(crew.workers, since, _GLANCE_S if is_held_back else LONGEST_WAIT_S)
        if is_starved and self._autoscaler is not None:
            self._autoscaler.note_starving(time.perf_counter() - began)

    def _collect(self, crew: Crew, count: int) -> None:
        crew.listen(crew.workers, 0)
        crew.attend()
        if self._autoscaler is not None:
            last, self._counted_until = self._counted_until, time.perf_counter()
            if self._autoscaler.is_due(self._counted_until - last) and crew.is_calm():
                _resize(crew, self._autoscaler.decide(crew.count))

    def end_epoch(self) -> tuple[WorkerState, ...]:
        """No batch depends on what a worker did before it, so nothing is waited for."""
        self._stop_unless_sound()
        with gate:
            if self._crew is not None:
                self._take_back(self._tasks)
                self._tasks.clear()
                self._waiting.clear()
                self._crew.suspect_the_slow()
        return ()


def _resize(crew: Crew, count: int) -> None:
    serving = crew.serving()
    for worker in serving[count:]:
        worker.is_dismissed = True
        worker.send(DISMISSED)
    if count > len(serving) and (pid := serving[0].heartbeat[heartbeat.PID]):
        unused = [worker for worker in crew.workers if not worker.is_running]
        with contextlib.suppress(OSError):  # Those that run will do.
            for worker in unused[: min(count - len(serving), workers_that_fit(pid))]:
                crew.launch(worker)
    crew.count = max(len(crew.serving()), 1)
