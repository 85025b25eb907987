"""A supervised worker process: it answers on its channel, with batches in slabs, until it is told to stop."""

import functools
import multiprocessing.reduction
import os
import pickle
import threading
import time
import weakref
from typing import Any

import numpy as np
import torch

from slabloader.loader.execution.process._channel import Channel
from slabloader.loader.execution.process._work_table import WorkTable
from slabloader.loader.execution.process.files import take_own_offsets_on_seek
from slabloader.loader.execution.process.memory_limits import MemoryLimit, RoomWaiter
from slabloader.loader.execution.process.proof import Prover, Witness
from slabloader.loader.execution.process.protocol import TRIAL_IS_OVER, Evidence, Proof, decode_indices
from slabloader.loader.execution.worker import BUSY_S, BeginEpoch, Worker, WorkerSetup
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.progress import Outcome
from slabloader.loader.report import failures
from slabloader.slabs._field import SMALL_BYTES, allocate
from slabloader.slabs._pool import Pool
from slabloader.slabs.transport import Parcel, pack
from slabloader.torch_internals import is_spawning
from slabwatch.workers import WorkerContext

_EXIT_GRACE_S = 2.0


class WorkerMain:
    """The target of a WorkerGroup."""

    was_pickled = False

    def __init__(
        self, kind: "type[ProcessWorker]", setup: WorkerSetup, pool: Pool, table: WorkTable | None = None
    ) -> None:
        self._kind, self.setup, self.pool, self.table = kind, setup, pool, table

    def __call__(self, context: WorkerContext) -> None:
        take_own_offsets_on_seek()
        try:
            retires = self._kind(self, context).serve()
        except heartbeat.Stopped:
            return
        except BaseException as error:
            code = error.code if isinstance(error, SystemExit) else 1
            _exit_soon(code if isinstance(code, int) else 1)
            raise
        if retires:
            _exit_soon(0)

    def __reduce__(self) -> tuple[Any, ...]:
        assert is_spawning()
        self.was_pickled = True
        (fd, *owner), duplicate = self.pool.handle, multiprocessing.reduction.DupFd
        table = self.table and duplicate(self.table.fd)
        return _attached, (self._kind, self.setup, duplicate(fd), owner, table)


def _attached(
    kind: "type[ProcessWorker]", setup: WorkerSetup, fd: Any, owner: list[Any], table: Any
) -> WorkerMain:
    pool = Pool(True, (fd.detach(), *owner))
    return WorkerMain(kind, setup, pool, table and WorkTable(setup.config.workers, table.detach()))


def _exit_soon(code: int) -> None:
    """The trainer waits for this exit, which a thread or a queue of the dataset's could hold up for ever."""
    timer = threading.Timer(_EXIT_GRACE_S, os._exit, [code])
    timer.daemon = True
    timer.start()


class ProcessWorker(Worker):
    _dumps = staticmethod(lambda value: pack(value, None))
    _retiring: str | None = None
    _evidence: Evidence | None = None  # This is of the batch in hand.
    _is_proving = False
    _slowest_s = 0.0

    def __init__(self, main: WorkerMain, context: WorkerContext) -> None:
        setup, pool = main.setup, main.pool
        self._pool, self._channel, self._nbytes = pool, Channel(context.fd, True), 0
        context.heartbeat[heartbeat.PID] = os.getpid()
        # There must be no cycle, so that a stream's `finally` runs when serve() returns.
        is_needed = functools.partial(type(self)._is_needed, weakref.proxy(self))
        self._sent: list[tuple[int, int, int]] = []
        pool.sent = self._sent
        pool.wait_for_room = RoomWaiter(setup.config, pool, context.heartbeat, is_needed)
        limit = setup.config.worker_memory_limit
        self._memory_limit = None if limit is None else MemoryLimit(limit)
        began = time.perf_counter()
        super().__init__(setup, context.index, pool, context.heartbeat)
        self._note_slowest(time.perf_counter() - began)
        self._witness = Witness(setup.config, self._fetcher)

    def _note_slowest(self, seconds: float) -> None:
        self._slowest_s, self._heartbeat[heartbeat.SLOWEST_MS] = seconds, int(1000 * seconds)

    def _is_needed(self) -> bool:
        """Whether the trainer waits for this worker."""
        return self._is_proving or self._heartbeat[heartbeat.AWAITED] == self._heartbeat[heartbeat.TASK]

    def serve(self) -> bool:
        """Returns True if it retires, and False if the loader closes."""
        words = self._heartbeat
        while not words[heartbeat.STOP] and (frame := self._channel.receive()) is not None:
            message = pickle.loads(frame)
            if type(message) is tuple:
                self._serve_one(*message)
            else:
                self._obey(message)
            if self._retiring:
                return True
        return False

    def _obey(self, message: BeginEpoch | Proof) -> None:
        if isinstance(message, Proof):
            self._prove(message)
        else:
            self.begin(message)
            self._witness.begin_epoch()

    def _prove(self, proof: Proof) -> None:
        self._take_up(proof.serial)
        self._is_proving = self._fetcher.is_replacement = True
        if self._bad_start is not None:
            objection: str | None = f"it could not start: {failures.thaw(self._bad_start)}"
        else:
            objection = Prover(self._config, self._fetcher, pickle.loads(proof.begin.spares)).objection(proof)
        self._is_proving, self._heartbeat[heartbeat.TASK], self._heartbeat[heartbeat.ALLOWANCE] = False, 0, 0
        if objection is not None or (proof.trail is None and not self._fetcher.is_known):
            self._retiring = TRIAL_IS_OVER  # Its dataset may now be in a state that no worker's ever had.
        self._channel.send(pickle.dumps((objection, self._retiring)))

    def _take_up(self, serial: int) -> None:
        self._fetcher.reader.work_on_batch(1)
        self._heartbeat[heartbeat.TASK] = serial

    def _serve_one(self, serial: int, *request: Any) -> None:
        """Takes the first fields of a Request."""
        self._take_up(serial)
        reply = self.answer(*request)
        frame = pickle.dumps((serial, reply, self._sent, self._nbytes, self._retiring, self._evidence))
        self._evidence = None
        if reply[BUSY_S] > self._slowest_s:
            self._note_slowest(reply[BUSY_S])
        self._sent.clear()
        self._heartbeat[heartbeat.ALLOWANCE] = 0  # From here on it waits for the trainer.
        self._channel.send(frame)

    def _load(self, number: int, indices: Any, retry: RetryPlan | None) -> tuple[Outcome, Any]:
        try:
            indices = decode_indices(indices)
        except Exception as error:
            return Outcome.ERROR, self._frozen(error, "unpickling the indices of a batch")
        if is_first := self._witness.is_before_first:
            self._witness.before_first_batch()
        result = super()._load(number, indices, retry)
        if is_first:
            self._witness.after_first_batch()
        if self._memory_limit is not None:
            self._retiring = self._memory_limit.check(self._fetcher)
        return result

    def _packed(self, held: list[Any], indices: Any) -> tuple[Outcome, Any]:
        if self._witness.is_on:
            self._evidence = self._witness.look(held[0])
        try:
            if self._fetcher.is_plain:
                payload = pickle.dumps(held[0], pickle.HIGHEST_PROTOCOL)
            else:
                parcel, held[0] = Parcel(held[0], self._pool), None
                payload = parcel.seal()
            self._nbytes = len(payload) + sum([size for _, _, size in self._sent])
            return Outcome.BATCH, payload if len(payload) <= SMALL_BYTES else self._in_a_slab(payload)
        except Exception as error:
            return Outcome.ERROR, self._frozen(error, f"pickling {self._name_unpicklable(held[0], indices)}")

    def _in_a_slab(self, payload: bytes) -> Any:
        """The socket would hold up this worker until the trainer came to read."""
        field = allocate(self._pool, (len(payload),), torch.uint8)
        field.array()[:] = np.frombuffer(payload, np.uint8)
        self._pool.note_batch(len(payload))
        return field.travel(self._pool)

    def _name_unpicklable(self, batch: Any, indices: Any) -> str:
        labels = self._fetcher.labels
        row = _unpicklable_row(batch, len(labels)) if self._config.batched and labels is not None else None
        if row is None:
            return failures.name_batch(self._config, indices)
        return failures.name_sample(self._config, labels[row], failures.describe(self._config, labels[row]))


def _unpicklable_row(value: Any, rows: int, depth: int = 8) -> int | None:
    """Follows what cannot be pickled down to a list that has an item for each sample."""
    children = list(value.values()) if isinstance(value, dict) else value
    if depth and isinstance(children, list | tuple):
        for position, child in enumerate(children):
            try:
                pack(child, None)
            except Exception:
                row = _unpicklable_row(child, rows, depth - 1)
                return position if row is None and children is value and len(value) == rows else row
    return None
