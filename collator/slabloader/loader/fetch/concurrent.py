"""Samples that wait: several are in flight, on threads or on one event loop, and are handed over in order.

Ownership: the threads belong to the source, and the event loop to all that hold it. Neither refers to its
owner, so dropping that ends them. All are daemons, since a request may hang for ever.
"""

import asyncio
import concurrent.futures
import contextlib
import inspect
import operator
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from slabloader.datasets.draws import Sample, current_sample
from slabloader.loader.fetch import heartbeat
from slabloader.system.native import NATIVE

if NATIVE:
    from slabwatch.stacks import show_instead

_TICK_S = 0.05  # A wait looks this often whether the loader is closing.
_JOIN_S = 0.2  # Threads get this long to end. One that is inside a sample ends after it.


class EventLoop:
    """A process has one, since datasets keep connections that belong to it, and loaders share datasets."""

    _latest: Callable[[], "EventLoop | None"] = staticmethod(lambda: None)

    def __init__(self) -> None:
        self.loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self.thread = threading.Thread(target=_run, args=[self.loop], name="slabloader loop", daemon=True)
        self.thread.start()
        stop = self.loop.call_soon_threadsafe
        weakref.finalize(self, _end, self._pid, stop, [self.loop.stop], [self.thread]).atexit = False

    @classmethod
    def of_this_process(cls) -> "EventLoop":
        if (latest := cls._latest()) is None or latest._pid != os.getpid():
            cls._latest = weakref.ref(latest := cls())
        return latest


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()
        if tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks, timeout=_JOIN_S))


def _end(pid: int, send: Callable[[Any], Any], words: list[Any], threads: list[threading.Thread]) -> None:
    if pid == os.getpid():
        for word in words:
            send(word)
        deadline = time.monotonic() + _JOIN_S
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))


class Flight:
    """One sample on its way."""

    __slots__ = ("awaited", "error", "index", "is_over", "sample", "task", "thread", "value")

    def __init__(self, index: Any, sample: Sample | None) -> None:
        self.index, self.sample, self.is_over = index, sample, False
        self.value: Any = None
        self.error: BaseException | None = None
        self.thread: int | None = None
        self.awaited: Any = None  # This is the dataset's coroutine.
        self.task: concurrent.futures.Future[None] | None = None  # It awaits that coroutine.

    def cancel(self) -> None:
        """A thread that has begun it goes on to its end."""
        self.is_over = True
        if self.task is not None:
            self.task.cancel()

    def stack(self, loop: EventLoop | None) -> str:
        frames, awaited, thread = [], self.awaited, self.thread if self.awaited is None else None
        while (frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None)) is not None:
            if getattr(awaited, "cr_running", False) and loop is not None:  # It blocks the event loop.
                thread = loop.thread.ident
            frames.append((frame, frame.f_lineno))
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
        if (top := sys._current_frames().get(thread or 0)) is not None:
            frames = list(traceback.walk_stack(top))[::-1]
        lines = traceback.StackSummary.extract(iter(frames)).format()
        return "".join(["The sample that it waits for (most recent call last):\n", *lines]) if lines else ""


class _Runner:
    """Holds all that the threads and coroutines need, so that they never refer to their source."""

    def __init__(self, dataset: Any, concurrency: int, around: Callable[..., Any]) -> None:
        self._around = around
        self.dataset, self.room, self.lock = dataset, asyncio.Semaphore(concurrency), threading.Lock()
        self.due: queue.SimpleQueue[Flight | None] = queue.SimpleQueue()
        self.landed: queue.SimpleQueue[None] = queue.SimpleQueue()  # Each flight wakes the reader by this.
        self.loops: list[EventLoop] = []

    def loop(self) -> asyncio.AbstractEventLoop:
        with self.lock:
            self.loops[:] = self.loops or [EventLoop.of_this_process()]
            return self.loops[0].loop

    def serve(self) -> None:
        while (flight := self.due.get()) is not None:
            if not flight.is_over:
                self._load(flight)
            flight = None
            self.landed.put(None)

    def _load(self, flight: Flight) -> None:
        flight.thread = threading.get_ident()
        current_sample.set(flight.sample)
        try:
            value = self._around(operator.getitem, self.dataset, flight.index)
            if inspect.isawaitable(value):  # It comes from a wrapper around an async dataset.
                flight.task = asyncio.run_coroutine_threadsafe(_finish(flight, lambda: value), self.loop())
                flight.task.result()
            else:
                flight.value = value
        except BaseException as error:
            flight.error = error
        flight.is_over = True

    def launch(self, flight: Flight) -> None:
        flight.task = asyncio.run_coroutine_threadsafe(_in_turn(flight, self.dataset, self.room), self.loop())
        landed = self.landed
        flight.task.add_done_callback(lambda _: landed.put(None))


async def _in_turn(flight: Flight, dataset: Any, room: asyncio.Semaphore) -> None:
    async with room:
        await _finish(flight, lambda: dataset[flight.index])


async def _finish(flight: Flight, start: Callable[[], Any]) -> None:
    current_sample.set(flight.sample)
    try:
        flight.awaited = start()
        flight.value = await flight.awaited
    except asyncio.CancelledError as error:
        flight.error = RuntimeError("The coroutine of this sample was cancelled.")
        flight.error.__cause__ = error
    except BaseException as error:
        flight.error = error
    flight.is_over = True


class ConcurrentSource:
    """Stands in for the dataset. `source[index]` waits for the current sample's flight, or starts one."""

    def __init__(
        self, dataset: Any, concurrency: int, is_async: bool, words: memoryview, around: Callable[..., Any]
    ) -> None:
        self._runner, self._concurrency, self._is_async = (
            _Runner(dataset, concurrency, around),
            concurrency,
            is_async,
        )
        self._heartbeat, self._in_flight = words, 0
        self._threads: list[threading.Thread] = []
        self._stop_words: list[None] = []
        self._due: dict[int, Flight] = {}  # The key is the sample's position.
        self.on_room: Callable[[], bool] | None = None  # It may start more samples, and says if it did.
        stop = self._runner.due.put
        weakref.finalize(self, _end, os.getpid(), stop, self._stop_words, self._threads).atexit = False

    def keep_loop_in(self, loops: list[EventLoop]) -> None:
        """Makes the event loop, if one is needed, last as long as this list."""
        self._runner.loops = loops

    def start(self, indices: Iterable[Any], samples: Iterable[Sample | None]) -> list[Flight]:
        flights = list(map(Flight, indices, samples))
        for flight in flights:
            self._in_flight += 1
            if self._is_async:
                self._runner.launch(flight)
                continue
            self._runner.due.put(flight)
            if len(self._threads) < min(self._in_flight, self._concurrency):
                thread = threading.Thread(target=self._runner.serve, name="slabloader sample", daemon=True)
                self._stop_words.append(None)
                thread.start()
                self._threads.append(thread)
        return flights

    @contextlib.contextmanager
    def handing_over(self, flights: list[Flight]) -> Iterator[None]:
        """Serves reads from these flights. Those that have not been read by the end are cancelled."""
        self._due = {flight.sample.position: flight for flight in flights if flight.sample}
        try:
            yield
        finally:
            while self._due:
                self._due.popitem()[1].cancel()

    def __getitem__(self, index: Any) -> Any:
        sample = current_sample.get()
        flight = (sample and self._due.pop(sample.position, None)) or self.start([index], [sample])[0]
        try:
            self._wait_for(flight)
            if flight.error is not None:
                raise flight.error
            return flight.value
        finally:
            flight.cancel()
            flight.value = flight.error = flight.awaited = flight.task = None

    def _wait_for(self, flight: Flight) -> None:
        landed, is_watched, is_shown = self._runner.landed, self._heartbeat[heartbeat.PID] > 0, False
        shows_at = time.monotonic() + _TICK_S
        while True:
            while not landed.empty():
                landed.get()
                self._in_flight -= 1
            while self._in_flight < self._concurrency and self.on_room is not None and self.on_room():
                pass
            if flight.is_over:
                break
            with contextlib.suppress(queue.Empty):
                was_queued = flight.thread is None and flight.awaited is None
                landed.get(timeout=_TICK_S)
                self._in_flight -= 1
                # A spare queues behind a whole batch, and that is no stall.
                self._heartbeat[heartbeat.PROGRESS] += was_queued
            if self._heartbeat[heartbeat.STOP]:
                raise heartbeat.Stopped
            # The supervisor sees threads, and not whose turn it is.
            if is_watched and time.monotonic() > shows_at:
                shows_at, is_shown = time.monotonic() + _TICK_S, True
                show_instead(flight.stack(next(iter(self._runner.loops), None)))
        if is_shown:
            show_instead("")
