"""The iterator of a loader that has workers.

Each turn of next() draws from the sampler, does its bookkeeping inside the signal gate, and then
waits. So a signal handler, and the KeyboardInterrupt that it may raise, always finds a whole state.
"""

import collections
import math
import os
import time
from typing import Any

from slabloader import messages
from slabloader.loader.execution.process.executor import ProcessExecutor
from slabloader.loader.execution.process.worker import Assignment
from slabloader.loader.execution.protocol import BATCH, ERROR, encode_indices
from slabloader.loader.execution.tasks import Task, WorkerHandle
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import ENDED
from slabloader.loader.iterator import INTERRUPTED, STOPPED_BY_DATASET, EpochIterator
from slabloader.loader.progress import Carryover, Progress
from slabloader.loader.report import failures
from slabloader.slabs import cuda
from slabloader.system._gate import gate
from slabwatch.beats import batch_delivered

# After a wait that Ctrl-C or the timeout broke off, a worker that is still this long at one sample is
# taken to be the reason, and the next epoch does not wait for it.
_PATIENCE_AFTER_BREAK_S = 1.0

_FAILED = "the epoch has failed"  # a task's outcome


class ParallelIterator(EpochIterator):
    _team: ProcessExecutor | None = None
    _wait_was_broken = False

    def _start(self) -> None:
        config, epoch, runtime = self._config, self._epoch, self._runtime
        self._pid, self._most = os.getpid(), config.prefetch_factor * config.workers
        self._tasks: collections.deque[Task] = collections.deque()  # not yet delivered
        self._unsent: collections.deque[Task] = collections.deque()  # of those, held back for memory's sake
        self._ready: tuple[Task, Progress] | None = None
        self._number, self._turn = epoch.progress.position, epoch.progress.turn
        self._loads = [0] * config.workers
        self._ended = {index for index, place in enumerate(epoch.progress.places) if place.cursor.ended}
        self._watches_all = not config.in_order or config.timeout > 0
        if self._team is None:
            pool = runtime.pool(shared=True, pins=self._pins)
            assert pool is not None
            assignment = Assignment(config, pool, epoch.start.base_seed, epoch.start.datapipe_seed)
            self._team = ProcessExecutor(assignment, epoch.progress.places, self._stats)
        team = self._team
        self._is_whole = False
        epoch.source.reach(self._consumed() + self._most)
        spares = epoch.source.spares() if config.on_error == "replace" else []
        with gate:
            for link, place in zip(team.links, epoch.progress.places, strict=True):
                link.place = place
            team.begin(epoch.epoch_config(), spares)
            self._top_up(team)
            self._is_whole = True

    def _release(self) -> None:
        team, self._team = self._team, None
        if team is not None:
            self._tasks = self._unsent = collections.deque()
            self._ready = None
            team.close()
            self._runtime.reclaim()

    def worker_pids(self) -> list[int]:
        return [] if self._team is None else self._team.pids()

    def _consumed(self) -> int:
        progress = self._epoch.progress
        return progress.position + len(progress.beyond)

    def _next(self) -> Any:
        began = heard = time.perf_counter()
        timeout = self._config.timeout or math.inf
        talking: list[WorkerHandle] = []
        while True:
            if not self._is_running:
                self._resume_or_stop()
            epoch, team = self._epoch, self._team
            assert team is not None
            if self._pid != os.getpid():
                raise RuntimeError("This iterator's workers belong to the parent process. Call iter(loader).")
            if self._ready is None:
                epoch.source.reach(self._consumed() + self._most + 1)
                with gate:
                    if self._is_running and self._ready is None:  # a handler may have run at the gate
                        self._is_running = self._is_whole = False
                        self._step(team, talking)
                        self._is_running = self._is_whole = True
            if self._ready is not None:
                task, progress = self._ready
                if task.outcome != BATCH:
                    self._pass_over(task, progress)
                    continue
                if self._pins:
                    task.value = cuda.driver.pin_copy(task.value)
                seconds, stats = time.perf_counter() - began, self._stats
                batch_delivered(task.samples, seconds)
                # No call from here on: Python runs no signal handler between these lines.
                if self._ready is None or self._ready[0] is not task:
                    continue
                stats.batches += 1
                stats.samples += task.samples
                stats.wait_s += seconds
                epoch.earlier, epoch.previous, epoch.progress = epoch.previous, epoch.progress, progress
                self._ready = None
                return task.value
            if not self._is_running:
                continue
            if not self._tasks:
                if not (epoch.source.exhausted or self._config.is_stream):
                    raise RuntimeError(INTERRUPTED.format("the sampler"))
                self._finish()
                raise StopIteration
            if talking:
                heard = time.perf_counter()
            links = team.links if self._watches_all else (team.links[self._tasks[0].worker],)
            talking = self._wait(team, links, heard + timeout)

    def _wait(self, team: ProcessExecutor, links: Any, deadline: float) -> list[WorkerHandle]:
        self._wait_was_broken = True
        if (left := deadline - time.perf_counter()) <= 0:
            raise RuntimeError(f"DataLoader timed out after {self._config.timeout} seconds")
        talking = team.wait(links, left)
        self._wait_was_broken = False
        return talking

    def _step(self, team: ProcessExecutor, talking: list[WorkerHandle]) -> None:
        """Takes in what has come. If that includes the batch that is due, makes it `_ready`."""
        team.tend()
        tasks = self._tasks
        if len(tasks) < self._most:
            self._top_up(team)
        if not tasks:
            return
        task = tasks[0]
        if self._watches_all:
            for link in talking:
                while team.receive(link):
                    pass
            if not self._config.in_order:
                task = next((each for each in tasks if each.outcome is not None), task)
        if task.outcome is None and not team.receive(team.links[task.worker]):
            return
        tasks.remove(task)
        self._loads[task.worker] -= 1
        if task.outcome == ENDED:
            self._ended.add(task.worker)
        self._ready, self._wait_was_broken = (task, self._after(task)), False
        self._top_up(team)

    def _after(self, task: Task) -> Progress:
        epoch = self._epoch
        position, beyond, samples, _, _, places = epoch.progress
        epoch.forget_old_batches()
        if task.number == position and not beyond:
            position += 1
        else:
            beyond |= {task.number}
            while position in beyond:
                position, beyond = position + 1, beyond - {position}
        if task.place is not None and task.place is not places[task.worker]:
            places = (*places[: task.worker], task.place, *places[task.worker + 1 :])
        delivered = task.samples if task.outcome == BATCH else 0
        if task.diagnostics is not None or task.outcome not in (BATCH, ERROR):
            error = epoch.review(task.diagnostics, task.outcome, delivered, self._stats)
            if error is not None:
                task.outcome, task.value = _FAILED, error
        turn = (task.worker + 1) % len(places)
        return Progress(position, beyond, samples + delivered, epoch.bad_samples.count, turn, places)

    def _pass_over(self, task: Task, progress: Progress) -> None:
        """Moves past a task that gave no batch, and raises its error if it has one."""
        error = failures.thaw(task.value) if task.outcome == ERROR else task.value
        if isinstance(error, StopIteration):
            messages.warn(STOPPED_BY_DATASET + str(error))
        if error is not None:
            self._epoch.note_failure(progress, {})
        if self._ready is not None and self._ready[0] is task:
            self._epoch.progress, self._ready, task.value = progress, None, None
            if task.outcome == _FAILED:
                self._finish(check=False)
            try:
                if error is not None:
                    raise error
            finally:
                del error  # or this frame and the error would keep each other, and the workers, alive

    def _top_up(self, team: ProcessExecutor) -> None:
        tasks, unsent, epoch = self._tasks, self._unsent, self._epoch
        while len(tasks) < self._most and self._number < epoch.source.drawn:
            number = self._number
            if number not in epoch.progress.beyond:
                if (worker := self._next_worker()) is None:
                    break
                task = Task(next(team.serials), number, worker, None)
                tasks.append(task)
                self._loads[worker] += 1
                try:
                    task.indices = encode_indices(epoch.source.get(number), self._config.batched)
                    unsent.append(task)
                except Exception as error:
                    name = failures.name_batch(self._config, epoch.source.get(number))
                    doing = f"pickling the indices of {name}"
                    task.outcome = ERROR
                    task.value = failures.freeze(
                        error, failures.whereabouts(error, self._config, None, doing)
                    )
            self._number = number + 1
        while unsent and (len(tasks) - len(unsent) < team.window.size or unsent[0] is tasks[0]):
            team.send(unsent.popleft())
        if tasks:
            team.links[tasks[0].worker].heartbeat[heartbeat.AWAITED] = tasks[0].serial

    def _next_worker(self) -> int | None:
        """In turn, as torch assigns them. Out of order, a worker that has its share is passed over."""
        workers = self._config.workers
        for _ in range(workers):
            worker, self._turn = self._turn, (self._turn + 1) % workers
            if worker not in self._ended and (
                self._config.in_order or self._loads[worker] < self._most // (workers - len(self._ended))
            ):
                return worker
        return None

    def _hand_over(self) -> Carryover:
        team = self._team
        if self._is_waiting_to_resume or not hasattr(self, "_epoch"):
            return self._carryover
        places = self._epoch.progress.places
        if team is not None:
            is_ours = self._is_whole and self._pid == os.getpid()
            if is_ours and team.is_sound and self._runtime.saved is None:
                self._run_out_abandoned_tasks(team)
            places = tuple(link.place for link in team.links)
            if not (is_ours and team.is_sound):
                self._release()
        return Carryover(self._runtime.next_epoch_number(), self._epoch.start.base_seed, places)

    def _run_out_abandoned_tasks(self, team: ProcessExecutor) -> None:
        """Torch's workers finish them too, and their random generators show it."""
        is_wary = self._wait_was_broken
        with gate:
            for task in self._tasks:
                task.abandoned, task.value = True, None
            while self._unsent:
                team.send(self._unsent.popleft())
            self._tasks.clear()
            self._ready = None
        moved = {link.index: (-1, 0.0) for link in team.links}
        deadline = time.perf_counter() + (self._config.timeout or math.inf)
        while True:
            with gate:
                self._is_whole = False
                team.tend()
                for link in team.links:
                    while team.receive(link):
                        deadline = time.perf_counter() + (self._config.timeout or math.inf)
                    if link.tasks:
                        link.heartbeat[heartbeat.AWAITED] = link.tasks[0].serial
                        progress, since = moved[link.index]
                        if link.heartbeat[heartbeat.PROGRESS] != progress or not progress:
                            moved[link.index] = link.heartbeat[heartbeat.PROGRESS], time.perf_counter()
                        elif is_wary and time.perf_counter() - since > _PATIENCE_AFTER_BREAK_S:
                            team.give_up_tasks(link)
                self._is_whole = True
            if not any(link.tasks for link in team.links):
                return
            self._wait(team, team.links, math.inf if is_wary else deadline)
