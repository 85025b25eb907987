"""What is loaded next, by which worker, and which answer is delivered next."""

import collections
import itertools
import math

from slabloader.loader.config import Config
from slabloader.loader.execution.executor import Executor, Task
from slabloader.loader.progress import Epoch, Outcome
from slabloader.loader.sampling.index_sources import starts_over

_LEAST_QUEUE = 32  # batches, so that others can run past a sample that takes as long as a dozen steps


def queue_depth(epoch: Epoch) -> int:
    """The most batches that may be ahead under sample seeding."""
    config = epoch.config
    if not config.has_default_prefetch:
        return config.prefetch_factor * config.workers
    # After a `break`, a sampler that goes on across epochs has lost all that was drawn ahead.
    least = _LEAST_QUEUE if starts_over(epoch.order.sampler) else 0
    return max(least, batches_to_keep_busy(config, config.workers))


def batches_to_keep_busy(config: Config, workers: int) -> int:
    return 2 * workers * math.ceil(config.concurrency / config.usual_rows)


class OnDemand:
    """Nothing is loaded ahead. It goes by the epoch's progress alone, so it needs no signal gate."""

    def __init__(self, epoch: Epoch) -> None:
        self._epoch, self._source, self._is_stream = epoch, epoch.source, epoch.config.is_stream

    def peek(self) -> Task | None:
        """The task to wait for. None if there is no more."""
        progress, source = self._epoch.progress, self._source
        if self._is_stream:
            ended = progress.workers[0].cursor.ended and all(each.cursor.ended for each in progress.workers)
            source.reach((number := progress.undelivered(0)) + 1)
            return None if ended else Task(number, source.get(number))
        number = progress.gaps[0] if progress.gaps else progress.frontier
        source.reach(number + 1)
        return Task(number, source.get(number)) if number < source.drawn else None


class RoundRobin:
    """Torch's schedule: workers get batches in turn, `prefetch_factor` ahead. Its random numbers need that.

    Only draw() runs user code. The rest is called inside the signal gate.
    """

    def __init__(self, epoch: Epoch, executor: Executor) -> None:
        config, self._first = epoch.config, epoch.progress
        self._epoch, self._executor, self._in_order = epoch, executor, config.in_order
        self._depth, self._turn = config.prefetch_factor * config.workers, self._first.turn
        self._drawn = self._done = self._first.batches  # counted from the epoch's start
        self._upcoming: collections.deque[Task] = collections.deque()  # drawn, and given to no worker yet
        self._tasks: collections.deque[Task] = collections.deque()
        self._loads = [0] * config.workers
        self._ended = {index for index, worker in enumerate(self._first.workers) if worker.cursor.ended}

    def draw(self, beyond_depth: int) -> None:
        """Runs the sampler exactly as far ahead as torch does."""
        source, wanted = self._epoch.source, self._epoch.progress.batches + self._depth + beyond_depth
        source.reach(wanted)
        while (nth := self._drawn) < wanted:
            number = nth if nth >= self._first.frontier else self._first.undelivered(nth - self._done)
            if number >= source.drawn:
                self._executor.look_ahead(self._epoch)
                break
            task = self._executor.new_task(number, source.get(number))
            if self._drawn == nth:  # or a signal handler has drawn it meanwhile
                self._drawn += 1
                self._upcoming.append(task)

    def refill(self) -> collections.deque[Task]:
        """Gives drawn tasks to workers. Returns all that are undelivered."""
        while self._upcoming and len(self._tasks) < self._depth and (worker := self._next_worker()) >= 0:
            task = self._upcoming.popleft()
            task.worker = worker
            self._loads[worker] += 1
            self._tasks.append(task)
        return self._tasks

    def _next_worker(self) -> int:
        """Out of order, a worker that has its share is passed over. -1 if none is left."""
        workers = len(self._loads)
        for _ in range(workers):
            worker, self._turn = self._turn, (self._turn + 1) % workers
            if worker not in self._ended and (
                self._in_order or self._loads[worker] < self._depth // (workers - len(self._ended))
            ):
                return worker
        return -1

    def peek(self) -> Task | None:
        """The task to wait for. None if there is no more."""
        return self._tasks[0] if self._tasks else None

    def answered(self, count: int) -> list[Task]:
        """Those of the next `count` tasks that have their answer. Out of order, any may be next."""
        tasks = list(itertools.islice(self._tasks, count if self._in_order else None))
        return [task for task in tasks if task.outcome is not None]

    def pop(self) -> Task | None:
        """Takes out the task that is due, if it has been answered."""
        for task in self._tasks:
            if task.outcome is not None:
                self._tasks.remove(task)
                self._loads[task.worker] -= 1
                if not task.samples and task.outcome is Outcome.ENDED:
                    self._ended.add(task.worker)
                return task
            if self._in_order:
                break
        return None


class SharedQueue(RoundRobin):
    """Under sample seeding, no batch belongs to a worker: the executor finds one that is free."""

    def __init__(self, epoch: Epoch, executor: Executor) -> None:
        super().__init__(epoch, executor)
        self._depth = queue_depth(epoch)

    def _next_worker(self) -> int:
        return 0
