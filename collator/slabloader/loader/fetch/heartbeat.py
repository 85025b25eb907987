"""The shared words through which a worker shows what it is doing. They outlast its death."""

from typing import Final

# The WorkerGroup's own: see slabwatch.workers.WorkerContext.
PROGRESS: Final = 0
ALLOWANCE: Final = 1
STOP: Final = 4

TASK: Final = 2  # It holds the serial number of the task that the worker began last.
POSITION: Final = 3  # It holds the row being loaded. The spares follow a batch's end. A stream counts on.
PID: Final = 5
AWAITED: Final = 6  # The trainer writes the serial number of the task that it waits for.
SLOWEST_MS: Final = 7  # It holds the longest that a batch or worker_init_fn has taken.

PROVING: Final = -1  # This is the TASK while a new worker loads again what the old one delivered.
WHOLE_BATCH: Final = -1  # This is the POSITION during __getitems__, a gather, collation and batch_transform.
INIT_FN: Final = -2  # This is the POSITION during worker_init_fn.


class Stopped(BaseException):
    """The loader is closing, so the worker leaves its batch unfinished."""


def unwatched() -> memoryview:
    """The heartbeat of a loader that has no workers."""
    return memoryview(bytearray(64)).cast("q")
