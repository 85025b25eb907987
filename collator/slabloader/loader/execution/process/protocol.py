"""What crosses a worker's channel, one pickle for each message. See also execution/worker.py.

The trainer keeps each task until its reply has come whole, so a worker that dies at any instant loses
nothing. What may hold the user's objects is a pickle within the pickle, and is opened outside the gate.
"""

import collections
import pickle
import weakref
from typing import Any, NamedTuple

from slabloader.loader.execution.executor import Task
from slabloader.loader.execution.process._channel import Channel
from slabloader.loader.execution.worker import BeginEpoch
from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.fetch.seeding import Place
from slabloader.loader.progress import WorkerState
from slabloader.loader.report.failures import Frozen
from slabloader.loader.sampling.randomness import Snapshot
from slabloader.slabs._field import received
from slabloader.slabs._pool import Pool
from slabloader.slabs.transport import pack
from slabwatch.workers import Exited

Indices = bytes | tuple[Any, ...]  # raw int64s, or in a tuple a pickle, and then perhaps a range of its items
# A checksum, or None if nothing could be read. For a process's first batch, the generators that it found.
# And whether that batch began all that this worker has ever loaded.
Evidence = tuple[int | None, Snapshot | None, bool]
# A task's number, indices, retry and spares, its place under sample seeding, and whether it was a part.
Load = tuple[int, Indices, RetryPlan | None, bytes | None, tuple[int, int, bool] | None, bool]

TRIAL_IS_OVER = "has ended its trial"  # why a worker retires that has only loaded the lost batch twice


class Request(NamedTuple):
    """Sent as a plain tuple."""

    serial: int
    number: int
    indices: Indices
    retry: RetryPlan | None
    spares: bytes | None  # a pickle, if the batch has its own


class JobRequest(NamedTuple):
    """Posted in the work table, as a plain tuple."""

    serial: int
    epoch: int  # the BeginEpoch that the worker must have read
    number: int
    indices: Indices
    retry: RetryPlan | None
    spares: bytes | None
    place: tuple[int, int, bool]
    part: tuple[int, int, list[Any]] | None  # its first row, how many, and each column's loan


class Response(NamedTuple):
    """Sent as a plain tuple."""

    serial: int
    reply: tuple[Any, ...]
    slabs: list[tuple[int, int, int]]  # those that the payload refers to
    nbytes: int
    retiring: str | None  # why the worker ends after this
    evidence: Evidence | None


class Verdict(NamedTuple):
    """The answer to a Proof."""

    objection: str | None
    retiring: str | None


class Trail(NamedTuple):
    """A worker's latest batch that came with evidence, and all that it has loaded since."""

    evidence: Evidence
    state: WorkerState  # from before that batch
    begin: BeginEpoch
    loads: list[Load]


def encode_indices(indices: Any, batched: bool) -> Indices:
    if batched and type(indices) is memoryview and indices.format == "q":
        return indices.tobytes()
    first = indices[0] if type(indices) is list and indices else indices
    return (pickle.dumps(indices) if first is None or type(first) in (int, str) else pack(indices, None),)


def decode_indices(encoded: Indices) -> Any:
    if isinstance(encoded, bytes):
        return memoryview(encoded).cast("q")
    indices = pickle.loads(encoded[0])
    return indices[encoded[1] : encoded[2]] if encoded[1:] else indices


def decode_spares(own: bytes | None, shared: list[Any]) -> list[Any]:
    return shared if own is None else pickle.loads(own)


def slice_indices(encoded: Indices, start: int, stop: int) -> Indices:
    return encoded[8 * start : 8 * stop] if isinstance(encoded, bytes) else (encoded[0], start, stop)


def _unpickle_from_slab(field: Any) -> Any:
    return pickle.loads(received(*field).array().data)


def load_payload(pool: Pool, payload: Any, claimed: Any) -> Any:
    """Runs user code. After an interrupt it can be repeated."""
    return pool.read_claimed(
        claimed, pickle.loads if type(payload) is bytes else _unpickle_from_slab, payload
    )


class WorkerTask(Task):
    """Its indices are encoded."""

    serial = 0  # until it is sent
    abandoned = False  # its epoch has ended, but it is still run, as torch's workers would run it
    deaths = 0
    retry: RetryPlan | None = None
    spares: bytes | None = None
    is_untried = False  # A worker died in it, and no trial has shown since that it can be loaded again.

    def request(self) -> bytes:
        return pickle.dumps((self.serial, self.number, self.indices, self.retry, self.spares))

    def load(self) -> Load:
        return self.number, self.indices, self.retry, self.spares, None, False


class QueuedTask(Task):
    """A batch under sample seeding. Its indices are encoded."""

    is_seen = is_posted = False  # by submit(), and in the work table
    spares: bytes | None = None

    def __init__(self, number: int, indices: Any, rows: int, place: Place, priority: int) -> None:
        super().__init__(number, indices)
        self.rows = rows  # 0 if it must be loaded whole
        self.place, self.priority = place, priority
        self.jobs: list[Job] = []  # until it is answered


class Job(WorkerTask):
    """What one worker does of a QueuedTask: all of it, or the `rows` from `start` on."""

    shared: Any = None  # the SharedBatch that it is a part of
    start = rows = slot = 0
    is_guess = False
    place: tuple[int, int, bool]  # as it was posted

    def __init__(self, task: QueuedTask, indices: Indices) -> None:
        super().__init__(task.number, indices)
        self._task = weakref.ref(task)  # a cycle would keep an abandoned batch's slabs until a collection
        self.spares = task.spares

    def load(self) -> Load:
        return self.number, self.indices, self.retry, self.spares, self.place, self.shared is not None

    @property
    def task(self) -> QueuedTask | None:
        return None if self.abandoned else self._task()


class WorkerHandle:
    """The trainer's record of one worker, and of all that replace it."""

    def __init__(self, index: int, channel: Channel, words: memoryview, state: WorkerState) -> None:
        self.index, self.channel, self.heartbeat = index, channel, words
        self.state = state  # after its last reply
        self.tasks: collections.deque[WorkerTask] = collections.deque()  # sent, and not yet answered
        self.is_running = channel.fd >= 0  # or about to be replaced
        self.trail: Trail | None = None
        self.proof: Any = None  # the Proof that it has yet to answer
        self.retiring: str | None = None
        self.is_dismissed = False  # it was asked to end, and is not replaced then
        self.exited: Exited | None = None  # until it is replaced
        self.blameless_deaths = 0  # in a row, with no task to blame
        self.is_lost = False  # it has failed, and is not replaced any more
        self.error: Frozen | None = None  # what its tasks get then
