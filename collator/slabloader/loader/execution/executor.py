"""Where batches are loaded: what every executor does, and the task that it answers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from slabloader.errors import is_from_a_handler
from slabloader.loader.config import Config
from slabloader.loader.fetch.concurrent import EventLoop
from slabloader.loader.progress import Diagnostics, Epoch, Outcome, WorkerState
from slabloader.loader.report.stats import Stats
from slabloader.slabs.backend import Pool

CANNOT_LOAD_AGAIN = (
    "discard_prefetched() was called, and this epoch's next batches are from before that. Under torch's "
    'seeding, to load them again would change their random numbers. Use seeding="sample", or call '
    "iter(loader) for a new epoch."
)


class Task:
    """One batch that was asked for. It is answered once it has an `outcome`."""

    __slots__ = (
        "copy", "diagnostics", "indices", "number", "outcome", "packed", "samples", "state", "value",
        "worker",
    )  # fmt: skip

    def __init__(self, number: int, indices: Any) -> None:
        self.number, self.indices = number, indices
        self.worker = self.samples = 0
        self.outcome: Outcome | None = None
        self.value: Any = None  # This is the batch or the exception.
        self.diagnostics: Diagnostics | None = None
        self.state: WorkerState | None = None  # Its worker was in this state after it.
        self.packed: Any = None  # An answer from another process waits here for Executor.unpack.
        self.copy: Any = None  # This copy of the batch is on its way to the device.


@dataclasses.dataclass
class Learned:
    """What a loader's executors have found out about its work, and hand on from epoch to epoch."""

    workers: int | None = None  # So many ran last under num_workers="auto".
    splitter: Any = None  # This is the SharedQueue's, whose module exists only on Linux.
    start_methods: dict[str, str] = dataclasses.field(default_factory=dict)  # See start_workers.
    # The dataset may have opened connections on these.
    event_loops: list[EventLoop] = dataclasses.field(default_factory=list)


class Executor:
    """The base class asks wait() for each batch when that is due. A Schedule loads ahead instead.

    Any method may be interrupted and called again, unless that has left it `is_broken`.
    """

    takes_tasks_ahead = False
    _is_stale = False  # The batches that were loaded ahead must not be delivered.
    _epoch: Epoch
    processes: Sequence[Any] = ()  # These are its latest workers, each like a multiprocessing.Process.

    def __init__(
        self, config: Config, pool: "Pool | None", pins: bool, stats: Stats, learned: Learned
    ) -> None:
        self._config, self._pool, self._pins, self._stats = config, pool, pins, stats
        self._learned = learned
        self.is_interruptible = True  # It is false if an interrupt inside wait() loses samples.
        self.is_closed = self.is_broken = False
        self.ready: Task | None = None  # This is answered and due. The iterator clears it on delivery.
        self.on_close: Callable[[], object] = tuple  # The iterator's pin thread ends by this.

    def begin(self, epoch: Epoch) -> None:
        """Starts the workers, unless it still has them, and tells them about the epoch."""
        raise NotImplementedError

    def advance(self, since: float) -> bool:
        """Takes one step toward a `ready` task. Returns False if the epoch has none left."""
        progress, source = self._epoch.progress, self._epoch.source
        number = progress.gaps[0] if progress.gaps else progress.frontier
        source.reach(number + 1)
        if self._config.is_stream:
            if progress.workers[0].cursor.ended and all(each.cursor.ended for each in progress.workers):
                return False
        elif number >= source.drawn:
            return False
        task = Task(number, source.get(number))
        self.is_broken = not self.is_interruptible
        try:
            self.wait(task, since)
        except Exception as error:
            self.is_broken = self.is_broken and is_from_a_handler(error)
            raise
        self.ready, self.is_broken = task, False
        return True

    def discard_prefetched(self) -> None:
        """Has what is undelivered loaded again. Where that cannot be done, the rest of the epoch raises."""
        self._is_stale = True

    def wait(self, task: Task, since: float) -> None:
        """Gives `task` its answer. The trainer has waited `since` that perf_counter."""
        raise NotImplementedError

    def answered(self, count: int) -> list[Task]:
        """Returns those of the `count` tasks after the ready one that have their answer."""
        return []

    def unpack(self, task: Task) -> None:
        """Turns `packed` into the task's value and diagnostics."""

    def end_epoch(self) -> tuple[WorkerState, ...]:
        """Lets persistent workers finish what they were given. Returns their states then, if it can."""
        return ()

    def pids(self) -> list[int]:
        """Returns those of the workers whose slabs may still be claimed, dead or alive."""
        return []

    def running_workers(self) -> int:
        return 0

    def stop(self) -> None:
        """Ends the workers, until the next begin()."""
        raise NotImplementedError

    def close(self) -> None:
        """Stops, and makes its iterator raise."""
        self.is_closed = True
        self.stop()
        self.on_close()
