"""Where batches are loaded: what every executor does, and the task that it answers."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from slabloader.loader.config import Config
from slabloader.loader.progress import Diagnostics, Epoch, Outcome, WorkerState
from slabloader.loader.report.stats import Stats
from slabloader.slabs.backend import Pool


class Task:
    """One batch that was asked for. It is answered once it has an `outcome`."""

    __slots__ = (
        "copy",
        "diagnostics",
        "indices",
        "number",
        "outcome",
        "packed",
        "samples",
        "state",
        "value",
        "worker",
    )

    def __init__(self, number: int, indices: Any) -> None:
        self.number, self.indices = number, indices
        self.worker = self.samples = 0
        self.outcome: Outcome | None = None
        self.value: Any = None  # the batch or the exception
        self.diagnostics: Diagnostics | None = None
        self.state: WorkerState | None = None  # where it left its worker
        self.packed: Any = None  # an answer from another process, until Executor.unpack
        self.copy: Any = None  # of the batch, on its way to the device


@dataclasses.dataclass
class Learned:
    """What a loader's executors have found out about its work, and hand on from epoch to epoch."""

    workers: int | None = None  # how many num_workers="auto" ran last
    splitter: Any = None
    start_methods: dict[str, str] = dataclasses.field(default_factory=dict)  # what each default came to
    event_loops: list[Any] = dataclasses.field(
        default_factory=list
    )  # on which the dataset may have opened connections


class Executor:
    """submit() and collect() are called inside the signal gate, so they run no user code and never block.

    Any other method may do both, and may be interrupted and called again.
    """

    takes_tasks_ahead = False  # if not, it loads a task inside wait(), and is never given one earlier
    processes: Sequence[Any] = ()  # its latest workers, each like a multiprocessing.Process

    def __init__(
        self, config: Config, pool: "Pool | None", pins: bool, stats: Stats, learned: Learned
    ) -> None:
        self._config, self._pool, self._pins, self._stats = config, pool, pins, stats
        self._learned = learned
        self.is_interruptible = True  # false if an interrupt inside wait() loses samples
        self.is_closed = False
        self.on_close: Callable[[], object] = tuple  # The iterator's pin thread ends by this.

    def begin(self, epoch: Epoch) -> None:
        """Starts the workers, unless it still has them, and tells them about the epoch."""
        raise NotImplementedError

    def new_task(self, number: int, indices: Any) -> Task:
        return Task(number, indices)

    def submit(self, tasks: deque[Any]) -> None:
        """Is given all undelivered tasks, oldest first, and starts as many as there is memory for."""

    def look_ahead(self, epoch: Epoch) -> None:
        """Is told that it has been given the epoch's last task."""

    def discard_prefetched(self) -> bool:
        """Has what is undelivered loaded again. False if there is some, and it cannot."""
        return not self.running_workers()

    def wait(self, task: Task, since: float) -> None:
        """Returns when `task` may have its answer. The trainer has waited `since` that perf_counter."""
        raise NotImplementedError

    def collect(self) -> None:
        """Answers the task that is due if its reply has come, and perhaps others."""

    def collect_next(self, count: int) -> None:
        """The same for so many of the oldest tasks. In the gate."""

    def unpack(self, task: Any) -> None:
        """Turns `packed` into the task's value and diagnostics."""

    def end_epoch(self) -> tuple[WorkerState, ...]:
        """Lets persistent workers finish what they were given. Returns their states then, if it can."""
        return ()

    def pids(self) -> list[int]:
        """Of the workers whose slabs may still be claimed, dead or alive."""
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
