"""A worker process: it answers the trainer's tasks until it is told to stop. See protocol.py."""

import multiprocessing.reduction
import os
import pickle
import threading
import time
from typing import Any

import numpy as np
import torch

from slabloader.collate.recipe import stack_into
from slabloader.loader.config import Config
from slabloader.loader.execution.process._channel import Channel
from slabloader.loader.execution.process.memory_limits import MemoryLimit, RoomWaiter
from slabloader.loader.execution.protocol import BAD_START, BATCH, ERROR, BeginEpoch, News, decode_indices
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.map_fetcher import MapFetcher
from slabloader.loader.fetch.stream_fetcher import StreamFetcher
from slabloader.loader.report import failures
from slabloader.loader.report.stats import Slowest
from slabloader.loader.sampling.randomness import Generators, differing
from slabloader.slabs._field import SMALL_BYTES, allocate
from slabloader.slabs._pool import Pool
from slabloader.slabs.transport import pack
from slabloader.torch_internals import become_worker, is_spawning, seed_datapipe, shard_datapipe
from slabwatch.workers import WorkerContext

_EXIT_GRACE_S = 2.0


class Assignment:
    """What every worker of a crew starts from."""

    was_pickled = False

    def __init__(self, config: Config, pool: Pool, base_seed: int, datapipe_seed: int | None) -> None:
        self.config, self.pool, self.base_seed, self.datapipe_seed = (
            config,
            pool,
            base_seed,
            datapipe_seed,
        )

    def __call__(self, seat: WorkerContext) -> None:
        try:
            retires = _Worker(self, seat).serve()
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
        fd, *owner = self.pool.handle
        handle = multiprocessing.reduction.DupFd(fd), *owner
        return _attached, (self.config, handle, self.base_seed, self.datapipe_seed)


def _exit_soon(code: int) -> None:
    """The trainer waits for this exit, which a thread or a queue of the dataset's could hold up for ever."""
    timer = threading.Timer(_EXIT_GRACE_S, os._exit, [code])
    timer.daemon = True
    timer.start()


def _attached(config: Config, handle: Any, base_seed: int, datapipe_seed: int | None) -> Assignment:
    duplicate, owner, token = handle
    return Assignment(config, Pool(True, (duplicate.detach(), owner, token)), base_seed, datapipe_seed)


class _Worker:
    def __init__(self, assignment: Assignment, seat: WorkerContext) -> None:
        config = self._config = assignment.config
        self._id, self._heartbeat, self._pool = seat.index, seat.heartbeat, assignment.pool
        self._channel = Channel(seat.fd, True)
        self._heartbeat[heartbeat.PID] = os.getpid()
        self._sent: list[tuple[int, int, int]] = []
        self._pool.sent, self._pool.wait_for_room = self._sent, RoomWaiter(config, self._pool, seat.heartbeat)
        stack_into(self._pool)
        become_worker(self._id, config.workers, assignment.base_seed, config.dataset)
        self._generators, self._slowest = Generators(), Slowest()
        self._random = self._generators.snapshot()
        kind = StreamFetcher if config.is_stream else MapFetcher
        self._fetcher = kind(config, self._pool, seat.heartbeat, self._slowest, True)
        self._memory_limit = config.worker_memory_limit and MemoryLimit(config.worker_memory_limit)
        self._bad_start: failures.Frozen | None = None
        try:
            seed_datapipe(config.dataset, assignment.datapipe_seed)
            shard_datapipe(config.dataset, config.world_size, config.rank, self._id, config.workers)
            if config.worker_init_fn is not None:
                self._heartbeat[heartbeat.POSITION] = heartbeat.INIT_FN
                config.worker_init_fn(self._id)
        except Exception as error:
            self._bad_start = self._frozen(error, "running worker_init_fn")
        # worker_init_fn may seed from entropy, and a stream is replayed from the generators that it left.
        self._opening = differing(self._generators.snapshot(), self._random) if config.is_stream else {}
        self._heartbeat[heartbeat.PROGRESS] += 1

    def serve(self) -> bool:
        """True if it retires, and false if the loader closes."""
        while not self._heartbeat[heartbeat.STOP] and (frame := self._channel.receive()) is not None:
            message = pickle.loads(frame)
            if type(message) is BeginEpoch:
                self._begin(message)
            elif not self._answer(*message):
                return True
        return False

    def _begin(self, briefing: BeginEpoch) -> None:
        try:
            self._fetcher.begin(briefing.epoch_config, lambda: briefing.spares)
            if briefing.place is not None:
                place, as_seeded = briefing.place, self._random | self._opening
                self._generators.restore(place.random)
                self._random.update(place.random)
                if isinstance(self._fetcher, StreamFetcher):
                    self._fetcher.go_to(place._replace(opening_random=as_seeded | place.opening_random))
        except Exception as error:
            self._bad_start = self._bad_start or self._frozen(error, "beginning an epoch")

    def _answer(self, serial: int, number: int, encoded: Any, retry: Any) -> bool:
        """False if this worker retires."""
        began, fetcher = time.perf_counter(), self._fetcher
        fetcher.reader.work_on_batch(1)
        self._heartbeat[heartbeat.TASK] = serial
        if self._bad_start is None:
            outcome, payload, nbytes = self._prepare(number, encoded, retry)
        else:
            outcome, payload, nbytes = BAD_START, self._bad_start, 0
        before, self._random = self._random, self._generators.snapshot()
        random = None if self._random == before else differing(self._random, before)
        cursor = fetcher.cursor if isinstance(fetcher, StreamFetcher) and outcome != BAD_START else None
        retiring = self._memory_limit.check(fetcher, cursor) if self._memory_limit else None
        news: News | None = None
        is_plain = fetcher.diagnostics is None or all(
            type(bad[0]) in (int, str) for bad in fetcher.diagnostics.bad
        )
        if fetcher.diagnostics is not None or self._slowest.news or retiring or self._opening:
            slowest = self._slowest.samples if self._slowest.news else []
            news = fetcher.diagnostics, slowest, retiring, self._opening
            fetcher.diagnostics, self._slowest.news, self._opening = None, False, {}
        fetch_s, fetcher.reader.fetch_s = fetcher.reader.fetch_s, 0.0
        busy_s = time.perf_counter() - began
        reply = outcome, payload, self._sent, fetcher.samples, nbytes, busy_s, fetch_s, random, cursor, news
        frame = pickle.dumps(reply) if is_plain else pack(reply, None)
        self._sent.clear()
        self._heartbeat[heartbeat.ALLOWANCE] = 0  # from here on it waits for the trainer
        self._channel.send(frame)
        return not retiring

    def _prepare(self, number: int, encoded: Any, retry: Any) -> tuple[str, Any, int]:
        fetcher, indices = self._fetcher, None
        try:
            indices = decode_indices(encoded)
            batch = fetcher.fetch(number, indices, retry)
        except Exception as error:
            return ERROR, self._frozen(error, fetcher.doing(indices)), 0
        if not fetcher.samples:
            return batch, None, 0
        try:
            payload = (
                pickle.dumps(batch, pickle.HIGHEST_PROTOCOL) if fetcher.is_plain else pack(batch, self._pool)
            )
            if len(payload) <= SMALL_BYTES:
                return BATCH, payload, len(payload) + sum([size for _, _, size in self._sent])
            # The socket would hold up this worker until the trainer came to read.
            field = allocate(self._pool, (len(payload),), torch.uint8)
            field.array()[:] = np.frombuffer(payload, np.uint8)
            self._pool.note_batch(len(payload))
            return BATCH, field.travel(self._pool), sum([size for _, _, size in self._sent]) or len(payload)
        except Exception as error:
            return ERROR, self._frozen(error, f"pickling {self._name_unpicklable(batch, indices)}"), 0

    def _name_unpicklable(self, batch: Any, indices: Any) -> str:
        labels = self._fetcher.labels
        row = _unpicklable_row(batch, len(labels)) if self._config.batched and labels is not None else None
        if row is None:
            return failures.name_batch(self._config, indices)
        return failures.name_sample(self._config, labels[row], failures.describe(self._config, labels[row]))

    def _frozen(self, error: Exception, doing: str) -> failures.Frozen:
        return failures.freeze(error, failures.whereabouts(error, self._config, self._id, doing))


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
