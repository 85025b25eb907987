"""What crosses a worker's channel, one pickle for each message. See also execution/worker.py.

The trainer keeps each task until its reply has come whole, so a worker that dies at any instant loses
nothing. What may hold the user's objects is a pickle within the pickle, and is opened outside the gate.
"""

import collections
import pickle
from typing import Any, NamedTuple

from slabloader.loader.execution.executor import Task
from slabloader.loader.execution.process._channel import Channel
from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.progress import WorkerState
from slabloader.loader.report.failures import Frozen
from slabloader.slabs.transport import pack
from slabwatch.workers import Exited


class Request(NamedTuple):
    """Sent as a plain tuple."""

    serial: int
    number: int
    indices: bytes | tuple[bytes]  # raw int64s, or a pickle in a tuple
    retry: RetryPlan | None


class Response(NamedTuple):
    """Sent as a plain tuple."""

    reply: tuple[Any, ...]
    slabs: list[tuple[int, int, int]]  # those that the payload refers to
    nbytes: int
    retiring: str | None  # why the worker ends after this


def encode_indices(indices: Any, batched: bool) -> bytes | tuple[bytes]:
    if batched and type(indices) is memoryview and indices.format == "q":
        return indices.tobytes()
    first = indices[0] if type(indices) is list and indices else indices
    return (pickle.dumps(indices) if first is None or type(first) in (int, str) else pack(indices, None),)


def decode_indices(encoded: bytes | tuple[bytes]) -> Any:
    return memoryview(encoded).cast("q") if isinstance(encoded, bytes) else pickle.loads(encoded[0])


class WorkerTask(Task):
    """Its indices are encoded."""

    serial = 0  # until it is sent
    abandoned = False  # its epoch has ended, but it is still run, as torch's workers would run it
    deaths = 0
    retry: RetryPlan | None = None

    def request(self) -> bytes:
        return pickle.dumps((self.serial, self.number, self.indices, self.retry))


class WorkerHandle:
    """The trainer's record of one worker, and of all that replace it."""

    def __init__(self, index: int, channel: Channel, words: memoryview, state: WorkerState) -> None:
        self.index, self.channel, self.heartbeat = index, channel, words
        self.state = state  # after its last reply
        self.tasks: collections.deque[WorkerTask] = collections.deque()  # sent, and not yet answered
        self.retiring: str | None = None
        self.exited: Exited | None = None  # until it is replaced
        self.blameless_deaths = 0  # in a row, with no task to blame
        self.is_lost = False  # it is not replaced any more
        self.error: Frozen | None = None  # what its tasks get then
