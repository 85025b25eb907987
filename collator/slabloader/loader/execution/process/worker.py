"""A supervised worker process: it answers on its channel, with batches in slabs, until it is told to stop."""

import functools
import multiprocessing.reduction
import os
import pickle
import threading
import weakref
from typing import Any

import numpy as np
import torch

from slabloader.loader.execution.process._channel import Channel
from slabloader.loader.execution.process.memory_limits import MemoryLimit, RoomWaiter
from slabloader.loader.execution.process.protocol import Request, Rewind, decode_indices
from slabloader.loader.execution.worker import BUSY_S, BeginEpoch, Reply, Worker, WorkerSetup
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.fetch.footprint import Footprint, may_deepen
from slabloader.loader.progress import Once, Outcome
from slabloader.loader.report import failures
from slabloader.loader.sampling.checksum import checksum
from slabloader.slabs._field import SMALL_BYTES, allocate
from slabloader.slabs._pool import Pool
from slabloader.slabs.transport import Parcel, pack
from slabloader.torch_internals import is_spawning
from slabwatch.workers import WorkerContext

_EXIT_GRACE_S = 2.0
_UNREPEATABLE = (
    "The workers had loaded further ahead than torch's when the epoch was left or its batch size changed, "
    "and the dataset does not give the same batch twice. If it keeps state, later batches now differ from "
    "torch's. The prefetch stays at torch's depth from here on. To have that from the start, give "
    "prefetch_factor=2, or under slabloader run any other value."
)
_NOT_LOADED = Reply(Outcome.DROPPED.value, None, 0, 0.0, 0.0, 0.0, None, None, None, None, None)[:]


class WorkerMain:
    """The target of a WorkerGroup."""

    was_pickled = False

    def __init__(self, setup: WorkerSetup, pool: Pool) -> None:
        self.setup, self._pool = setup, pool

    def __call__(self, context: WorkerContext) -> None:
        try:
            retires = self._worker(context).serve()
        except heartbeat.Stopped:
            return
        except BaseException as error:
            code = error.code if isinstance(error, SystemExit) else 1
            _exit_soon(code if isinstance(code, int) else 1)
            raise
        if retires:
            _exit_soon(0)

    def _worker(self, context: WorkerContext) -> "ProcessWorker":
        return ProcessWorker(self.setup, self._pool, context)

    def __reduce__(self) -> tuple[Any, ...]:
        assert is_spawning()
        self.was_pickled = True
        fd, owner, token = self._pool.handle
        return _attached, (self.setup, multiprocessing.reduction.DupFd(fd), owner, token)


def _attached(setup: WorkerSetup, duplicate: Any, owner: int, token: int) -> WorkerMain:
    return WorkerMain(setup, Pool(True, (duplicate.detach(), owner, token)))


def _exit_soon(code: int) -> None:
    """The trainer waits for this exit, which a thread or a queue of the dataset's could hold up for ever."""
    timer = threading.Timer(_EXIT_GRACE_S, os._exit, [code])
    timer.daemon = True
    timer.start()


class ProcessWorker(Worker):
    _dumps = staticmethod(lambda value: pack(value, None))
    _retiring: str | None = None
    _has_checked = _is_unrepeatable = False  # the second until that has been reported

    def __init__(self, setup: WorkerSetup, pool: Pool, context: WorkerContext) -> None:
        self._pool, self._channel, self._nbytes = pool, Channel(context.fd, True), 0
        context.heartbeat[heartbeat.PID] = os.getpid()
        # With no cycle, so that a stream's `finally` runs when serve() returns.
        is_needed = functools.partial(type(self)._is_needed, weakref.proxy(self))
        self._sent: list[tuple[int, int, int]] = []
        pool.sent, pool.wait_for_room = (
            self._sent,
            RoomWaiter(setup.config, pool, context.heartbeat, is_needed),
        )
        limit = setup.config.worker_memory_limit
        self._memory_limit = None if limit is None else MemoryLimit(limit)
        self._footprint, self._may_deepen = Footprint(setup.config), may_deepen(setup.config)
        super().__init__(setup, context.index, pool, context.heartbeat)

    def _is_needed(self) -> bool:
        """Whether the trainer waits for this worker."""
        return self._heartbeat[heartbeat.AWAITED] == self._heartbeat[heartbeat.TASK]

    def serve(self) -> bool:
        """True if it retires, and false if the loader closes."""
        words = self._heartbeat
        while not words[heartbeat.STOP] and (frame := self._channel.receive()) is not None:
            message = pickle.loads(frame)
            if type(message) is tuple:
                self._serve_one(tuple.__new__(Request, message))
            elif type(message) is BeginEpoch:
                self.begin(message)
            else:
                self._check_the_rewind(message)
                self.rewind(message.random)
            if self._retiring:
                return True
        return False

    def _check_the_rewind(self, message: Rewind) -> None:
        """Once. If a batch that was taken back does not repeat, there is state that the Footprint missed."""
        fetcher, pool = self._fetcher, self._pool
        if message.loaded is None or self._has_checked or fetcher.pending is not None:
            return
        (number, indices), checksums, self._has_checked = message.loaded, set(), True
        diagnostics, waiter, pool.wait_for_room = fetcher.diagnostics, pool.wait_for_room, None
        for _ in range(2):
            self.rewind(message.random)
            fetcher.reader.work_on_batch(1)
            try:
                checksums.add(checksum(fetcher.fetch(number, decode_indices(indices))))
            except Exception as error:
                fetcher.doing(None)
                checksums.add(hash(type(error)))
        fetcher.diagnostics, pool.wait_for_room = diagnostics, waiter
        self._heartbeat[heartbeat.ALLOWANCE] = 0
        if len(checksums) > 1:
            self._footprint.is_stateless, self._is_unrepeatable = False, True

    def _serve_one(self, request: Request) -> None:
        self._take_up(request.serial)
        if 0 < self._heartbeat[heartbeat.CANCELLED] <= request.serial:
            self._respond(request.serial, _NOT_LOADED)
            return
        if self._is_unrepeatable:
            self._is_unrepeatable = False
            self._fetcher.found().warnings.append(Once(_UNREPEATABLE))
        reply = self.answer(request.number, request.indices, request.retry)
        if self._may_deepen:
            self._footprint.note_batch(reply[BUSY_S])
        self._respond(request.serial, reply)

    def _take_up(self, serial: int) -> None:
        self._fetcher.reader.work_on_batch(1)
        self._heartbeat[heartbeat.TASK] = serial

    def _respond(self, serial: int, reply: tuple[Any, ...]) -> None:
        response = serial, reply, self._sent, self._nbytes, self._retiring, self._footprint.is_stateless
        frame = pickle.dumps(response)
        self._sent.clear()
        self._heartbeat[heartbeat.ALLOWANCE] = 0  # from here on it waits for the trainer
        self._channel.send(frame)

    def _load(self, number: int, indices: Any, retry: RetryPlan | None) -> tuple[Outcome, Any]:
        try:
            indices = decode_indices(indices)
        except Exception as error:
            return Outcome.ERROR, self._frozen(error, "unpickling the indices of a batch")
        result = super()._load(number, indices, retry)
        if self._memory_limit is not None:
            self._retiring = self._memory_limit.check(self._fetcher)
        return result

    def _packed(self, held: list[Any], indices: Any) -> tuple[Outcome, Any]:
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
