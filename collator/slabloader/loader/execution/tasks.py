"""The trainer's records: of each batch that it has asked for, and of each worker that owes one."""

import collections
import pickle
from typing import Any

from slabloader.loader.execution.process._channel import Channel
from slabloader.loader.fetch.fetcher import Diagnostics, RetryPlan
from slabloader.loader.fetch.stream_fetcher import WorkerState
from slabloader.loader.report.failures import Frozen
from slabloader.slabs.transport import pack


class Task:
    # The answer. `value` is the batch or the exception, and `place` is where it left the worker.
    outcome: str | None = None
    value: Any = None
    samples = 0
    diagnostics: Diagnostics | None = None
    place: WorkerState | None = None

    abandoned = False  # its epoch has ended, but it is still run, as torch's workers would run it
    deaths = 0
    retry: RetryPlan | None = None

    def __init__(self, serial: int, number: int, worker: int, indices: Any) -> None:
        self.serial, self.number, self.worker, self.indices = serial, number, worker, indices

    def frame(self) -> bytes:
        message = self.serial, self.number, self.indices, self.retry
        return pickle.dumps(message) if self.retry is None else pack(message, None)


class WorkerHandle:
    """One seat of the crew, through all the workers that take it."""

    def __init__(
        self, index: int, channel: Channel, heartbeat: memoryview, place: WorkerState, unpickles: bool
    ) -> None:
        self.index, self.channel, self.heartbeat = index, channel, heartbeat
        self.unpickles = unpickles  # whether its workers begin by loading the dataset
        self.place = place  # after its last reply
        self.tasks: collections.deque[Task] = collections.deque()  # sent, and not yet answered
        self.retiring: str | None = None
        self.blameless_deaths = 0  # in a row, with no task to blame
        self.is_lost = False  # no worker takes this seat any more
        self.error: Frozen | None = None  # what its tasks get then
