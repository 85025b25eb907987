"""A thread copies batches into pinned memory while the training step runs, as torch's does.

It belongs to one iterator, and refers to nothing but weakly. So dropping the iterator drops the batches that
wait here, and ends the thread after the copy that it has in hand. It never touches the executor, which only
the trainer may, so it is given a batch by the first next() after that batch's reply.
"""

import atexit
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from slabloader.loader.report import failures
from slabloader.slabs import cuda
from slabloader.system.threads import with_signals_blocked

# Python's handler for a signal that comes just before a wait runs only after it.
_LONGEST_WAIT_S = 0.2


class Job:
    """Lets go of its batch once that is copied, so that the slabs are free for the workers."""

    def __init__(self, work: Callable[[Any], Any], batch: Any) -> None:
        self._work, self._batch = work, batch
        self.result: Any = None
        self.error: Exception | None = None  # It has no traceback, so it holds no batch.
        self.is_done, self.seconds = False, 0.0
        self.wakeups = queue.SimpleQueue[None]()

    def run(self, device: int) -> None:
        try:
            began = time.perf_counter()
            self.result = self._work(self._batch)
            self.seconds = time.perf_counter() - began
        except Exception as error:
            where = f"Caught {type(error).__name__} in pin memory thread for device {device}."
            message = f"{where}\n{failures.original_traceback(error)}\n"
            self.error = failures.as_torch_raises(
                type(error), message, "This came up while slabloader pinned a batch."
            )
        self._batch, self.is_done = None, True
        self.wakeups.put(None)


class _Thread(threading.Thread):
    def __init__(self, owner: object, device: int) -> None:
        super().__init__(name="slabloader pin", daemon=True)
        self.jobs = queue.SimpleQueue["weakref.ref[Any]"]()
        self._owner = weakref.ref(owner, self.jobs.put)  # The callback is C, so it cannot swallow a Ctrl-C.
        self._device, self._is_ending = device, False

    def run(self) -> None:
        torch.set_num_threads(1)  # This holds for this thread alone. Each copy would take every core.
        cuda.driver.use_device(self._device)
        while (due := self.jobs.get()) is not self._owner and not self._is_ending:
            if (job := due()) is not None:
                job.run(self._device)
            del job

    def end(self) -> None:
        self._is_ending = True
        self.jobs.put(self._owner)
        if self is not threading.current_thread():  # The garbage collector may close a loader on any thread.
            self.join()


class PinThread:
    """Starts with its first job, and again with the first after `stop()` or a fork."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._thread: _Thread | None = None
        self._pid = 0

    def submit(self, work: Callable[[Any], Any], batch: Any) -> Job:
        """The caller keeps the job. One that is dropped is not run."""
        if self._thread is None or self._pid != os.getpid():
            with_signals_blocked(self._start)
        job = Job(work, batch)
        if (thread := self._thread) is not None:  # A signal handler may have stopped it again.
            thread.jobs.put(weakref.ref(job))
        return job

    def _start(self) -> None:
        thread = _Thread(self, self._device)
        thread.start()
        self._thread, self._pid = thread, os.getpid()

    def wait(self, job: Job, timeout: float) -> None:
        """`timeout` is the loader's, so 0 is none. It can be interrupted and called again."""
        began = time.monotonic()
        while not job.is_done:
            if (thread := self._thread) is None:  # A signal handler has stopped it.
                raise RuntimeError("The loader was closed in this epoch. Call iter(loader) for a new one.")
            if not thread.is_alive() and not job.is_done:
                raise RuntimeError("Pin memory thread exited unexpectedly")
            left = began + timeout - time.monotonic() if timeout else _LONGEST_WAIT_S
            if left <= 0:
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
            try:
                job.wakeups.get(timeout=min(left, _LONGEST_WAIT_S))
            except queue.Empty:
                continue

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None and self._pid == os.getpid():
            thread.end()


@atexit.register
def _end_all() -> None:
    """A thread that returns from torch's C++ while Python is finalizing aborts the process."""
    for thread in threading.enumerate():
        if isinstance(thread, _Thread):
            thread.end()
