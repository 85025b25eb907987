"""What crosses a worker's channel, one pickle for each message. See also execution/worker.py.

The trainer keeps each task until its reply has come whole, so a worker that dies at any instant loses
nothing. What may hold the user's objects is a pickle within the pickle, and is opened outside the gate.
"""

import itertools
import pickle
from typing import Any, Generic, NamedTuple, TypeVar

from slabloader.loader.execution.executor import Task
from slabloader.loader.execution.process._channel import Channel
from slabloader.loader.execution.worker import BeginEpoch
from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.progress import START, Outcome, WorkerState
from slabloader.loader.report.failures import Frozen
from slabloader.loader.sampling.randomness import Snapshot
from slabloader.slabs._field import received
from slabloader.slabs._pool import Pool
from slabloader.slabs.transport import pack
from slabwatch.workers import Exited, WorkerGroup

Indices = bytes | tuple[Any, ...]  # These are raw int64s, or a pickle and perhaps a range of its items.
# The first item is a batch's checksum, or None if nothing could be read. A process's first batch adds the
# generators that it found, and whether no other process came before it in that worker's place.
Evidence = tuple[int | None, Snapshot | None, bool]

TRIAL_IS_OVER = "has ended its trial"  # A worker retires so if it has only loaded the lost batch twice.


class Request(NamedTuple):
    """What a worker needs of a Job. It travels as a plain tuple, on the channel or in the work table."""

    serial: int
    number: int
    indices: Indices
    retry: RetryPlan | None
    spares: bytes | None  # This is a pickle, if the batch has its own.
    place: tuple[int, int, bool] = (0, 0, False)
    epoch: int = 0  # The worker must have read the BeginEpoch of this serial number.
    part: tuple[int, int, list[Any]] | None = None  # It has its first row, how many, and each column's loan.


class Trail(NamedTuple):
    """A worker's latest batch that came with evidence, and all that it has loaded since."""

    evidence: Evidence
    state: WorkerState  # This is from before that batch.
    begin: BeginEpoch
    requests: list[tuple[Any, ...]]


class Proof(NamedTuple):
    """A new worker gets this before its BeginEpoch. It answers with its objection and why it retires."""

    serial: int  # Its heartbeat shows this meanwhile, so a death in a trial is blamed on that task.
    begin: BeginEpoch
    trail: Trail | None  # With None it is a trial of `lost`.
    lost: tuple[Any, ...] | None  # This is a Request.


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


def give_error(task: Task, error: Frozen | None) -> None:
    """Answers a task in its worker's stead. With no error, that worker's stream has ended."""
    task.packed, task.outcome = (error, {}, ()), Outcome.ERROR if error else Outcome.ENDED


class Job(Task):
    """What one worker is asked to load. Its indices are encoded."""

    serial = 0  # It gets one when it is posted.
    abandoned = False  # Nobody wants it any more, but a worker may still load it.
    deaths = 0
    retry: RetryPlan | None = None
    spares: bytes | None = None

    def request(self) -> tuple[Any, ...]:
        return self.serial, self.number, self.indices, self.retry, self.spares


AnyJob = TypeVar("AnyJob", bound=Job)


class WorkerHandle:
    """The trainer's record of one worker, and of all that replace it."""

    def __init__(self, index: int, group: WorkerGroup, backlogged: set[int]) -> None:
        self.index, self.heartbeat, self._backlogged = index, group.heartbeat(index), backlogged
        self.channel = Channel(group.channel(index), False)
        self.state = START  # Its last reply has left it here.
        self.is_running = self.channel.fd >= 0  # This also holds for one that is about to be replaced.
        self.trail: Trail | None = None
        self.proof: Proof | None = None  # It has yet to answer this.
        self.untried: Job | None = None  # It died in this, and no trial has shown that that loads again.
        self.retiring: str | None = None  # This says why it ends.
        self.is_dismissed = False  # It was asked to end, and is not replaced then.
        self.exited: Exited | None = None  # This stays until it is replaced.
        self.blameless_deaths = 0  # These came in a row, with no job to blame.
        self.is_lost = False  # It has failed, and is not replaced any more.
        self.error: Frozen | None = None  # Its jobs then get this.

    def send(self, frame: bytes) -> None:
        if self.is_running and not self.channel.send(frame):
            self._backlogged.add(self.index)


class Dispatch(Generic[AnyJob]):
    """How a schedule's jobs reach the workers, as far as the Crew must know. It is used inside the gate."""

    guardian = 0  # This is the supervisor, in whose name slabs are lent.
    shares_jobs = False  # Any worker may take any job, so the others can go on without a lost one.

    def __init__(self) -> None:
        self.out: dict[int, AnyJob] = {}  # These are posted and not answered. The key is the serial number.
        self.serials = itertools.count(1)

    def held_by(self, index: int) -> list[AnyJob]:
        raise NotImplementedError

    def settle(self, job: AnyJob, busy_s: float = 0.0) -> None:
        """Is called for a job that has its outcome, or is abandoned and held by no process."""
        del self.out[job.serial]

    def note_exit(self, event: Exited) -> None:
        """Is called once all of that worker's replies have been read."""
        raise NotImplementedError

    def hand_on(self, worker: WorkerHandle) -> None:
        """Deals with what a dead worker has left, once it is lost or its replacement may go on for it."""
        raise NotImplementedError
