"""All batches are delivered here. An iterator holds no loader, so dropping either cleans up."""

import enum
import os
import time
import warnings
import weakref
from threading import get_ident
from typing import Any

import torch

from slabloader import messages
from slabloader.loader.config import Config
from slabloader.loader.device import destination_for, find_device, has_streams
from slabloader.loader.execution.executor import Task
from slabloader.loader.progress import Carryover, Diagnostics, Epoch, Outcome, Progress, begin_epoch
from slabloader.loader.runtime import Runtime, order_of, runtime_of
from slabloader.loader.state.resume import resume_epoch
from slabloader.torch_internals import BaseIterator, not_compiled, profiler_is_on, promised_length
from slabwatch.beats import batch_delivered, begin_pass, end_pass

_STOPPED_BY_DATASET = "The dataset raised StopIteration, which ends the loop as it does with torch's loader: "
_INTERRUPTED = (
    "An interrupt landed inside {}, which cannot go on after that. Call iter(loader) for a new epoch, or "
    "first loader.load_state_dict(loader.state_dict()) to go on with this one."
)
_NESTED = (
    "This iterator was used from inside its own next() or iter(), as by a signal handler. Have the handler "
    "set a flag, and take the batch in your loop. A handler may call state_dict() and close()."
)
_UNSHARED = (
    "For multiprocessing data-loading, this could be caused by workers that each read the whole stream. "
    "Give each its own share, by torch.utils.data.get_worker_info()."
)
_FORGET_EVERY = 16  # Old indices are dropped after so many batches, so that tiny ones do not pay for it.
_TURN_S = 0.0005  # Another thread's next() looks this often whether the iterator has come free.


class State(enum.Enum):
    """iter() leads from any state to one of the first two, and close() from any unfinished one to CLOSED.

    RESUMING --next()--> RUNNING --the data ends--> FINISHED
    """

    RESUMING = enum.auto()  # A loaded state waits for next(), since Lightning calls set_epoch after iter().
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    CLOSED = enum.auto()


_RUNNING, _BATCH = State.RUNNING, Outcome.BATCH  # Looking up a member of an enum is slow.


class EpochIterator(BaseIterator):
    """It is a subclass of torch's for the frameworks that check, but has none of its state."""

    _epoch: Epoch

    def __init__(self, loader: Any, config: Config, runtime: Runtime) -> None:
        self._config, self._order = config, order_of(loader, config)
        self._attach(runtime)
        self._state, self._carryover = State.CLOSED, Carryover()
        if (last := runtime.epoch) is not None:
            workers = () if config.workers or last.config.workers else last.progress.workers
            self._carryover = Carryover(
                last.start.number + 1, None, workers, last.is_cut_short, last.start.seeds
            )
        self._open(loader)

    def _attach(self, runtime: Runtime) -> None:
        config, device = self._config, find_device(self._config.device)
        self._runtime, self._stats = runtime, runtime.stats
        self._executor = runtime.new_executor(config, has_streams(device) if device else config.pin_memory)
        self._destination = destination_for(config, device, runtime.pins, self._executor.takes_tasks_ahead)
        if self._destination is not None:
            self._executor.on_close, self._destination.stats = self._destination.close, runtime.stats
        self._pins = runtime.pins
        # Under the key 0, this has the thread that is inside. A lock would not do, since releasing that is a
        # call, after which a signal handler could raise and lose the batch.
        self._inside: dict[int, list[int]] = {}

    def _await_turn(self, turn: list[int]) -> None:
        while (other := self._inside.setdefault(0, turn)) is not turn:
            if other == turn or self._runtime.pid != os.getpid():  # A fork lacks that thread.
                raise RuntimeError(_NESTED)
            time.sleep(_TURN_S)

    @not_compiled
    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Torch's __iter__ calls this for each later epoch of persistent workers."""
        if self._runtime.pid != os.getpid():
            self._inside = {}
        inside, turn = self._inside, [get_ident()]
        try:
            self._await_turn(turn)
            if self._state is not State.RESUMING and hasattr(self, "_epoch"):
                self._leave_epoch()
            if self._runtime.pid != os.getpid():  # The slabs stay the parent's, so a fork needs its own.
                self._attach(runtime_of(loader))
                vars(loader)["_iterator"] = self  # Torch's __iter__ goes on to return this.
            self._open(loader)
        finally:
            if 0 in inside and inside[0] is turn:
                del inside[0]

    def _leave_epoch(self) -> None:
        runtime, epoch, last = self._runtime, self._epoch, self._runtime.epoch
        if self._executor.is_broken or runtime.saved or runtime.pid != os.getpid():
            self._executor.stop()
        self._state = State.CLOSED if self._state is _RUNNING else self._state
        workers = self._executor.end_epoch() or epoch.progress.workers
        number, seeds = (last.start.number + 1, last.start.seeds) if last else (0, None)
        self._carryover = Carryover(number, epoch.start.base_seed, workers, epoch.is_cut_short, seeds)

    def _open(self, loader: Any) -> None:
        self._promised_length = promised_length(loader) if self._config.is_stream else None
        self._delivered, self._executor.ready, self._executor.is_closed = 0, None, False
        self._delivered_at, began = 0.0, time.perf_counter()
        self._tally = begin_pass(loader)
        if self._runtime.saved is None:
            self._begin()
        else:
            self._state = State.RESUMING
        self._runtime.note_iter(self._config, self._order.is_stock(), time.perf_counter() - began)

    def _begin(self) -> None:
        runtime, config, executor = self._runtime, self._config, self._executor
        if self._state is State.RESUMING:
            runtime.take_back_a_look()
        if self._state is State.RESUMING and runtime.saved is not None:
            executor.stop()
            epoch = resume_epoch(config, self._order, runtime.saved)
            epoch.dataset_lacks_state = True
        else:
            epoch = begin_epoch(config, self._order, runtime.origin or self._carryover)
            epoch.dataset_lacks_state = runtime.epoch is not None and runtime.epoch.dataset_lacks_state
        epoch.executor = weakref.ref(executor)
        follows_a_whole_one = runtime.epoch is not None and runtime.epoch.finished
        runtime.note_start(epoch)
        self._state, executor.is_broken, self._epoch, runtime.saved = _RUNNING, True, epoch, None
        runtime.reclaim()
        runtime.checks.begin(config, self._order.sampler, follows_a_whole_one)
        executor.begin(epoch)
        if self._destination is not None:
            self._destination.begin()
        executor.is_broken = False

    @not_compiled
    def __next__(self, is_observed: bool = False) -> Any:
        """A signal handler may raise, save or close the loader at any call in here. The last lines commit."""
        if (self._promised_length is not None or profiler_is_on()) and not is_observed:
            return self._observed_next()
        inside, turn = self._inside, [get_ident()]
        try:
            if inside.setdefault(0, turn) is not turn:
                self._await_turn(turn)
            if (destination := self._destination) is not None:
                destination.keep_pace()
            if self._stats.observers:
                self._stats.tell_observers(False)
            began, executor, stats = time.perf_counter(), self._executor, self._stats
            while True:
                if self._state is not _RUNNING or executor.is_closed or executor.is_broken:
                    self._resume_or_raise()
                if (task := executor.ready) is None:
                    if not executor.advance(began):
                        self._finish_or_raise(began)
                    continue
                epoch = self._epoch
                if task.packed is not None:
                    executor.unpack(task)
                if destination is not None and task.outcome is _BATCH:
                    destination.prepare(task)
                is_batch = task.outcome is _BATCH
                after = epoch.progress.after(task.number, task.samples * is_batch, task.worker, task.state)
                if not task.number % _FORGET_EVERY:
                    epoch.source.forget(epoch.earlier.undelivered(0) - 1)  # No state goes further back.
                if task.diagnostics is not None and (bad := self._report(task, task.diagnostics)):
                    after = after._replace(bad_samples=after.bad_samples + bad)
                elif is_batch:
                    break
                if self._is_deliverable(task, after):
                    break
            batch = task.value if destination is None else destination.deliver(task)
            if (
                destination is not None
                and (count := destination.batches_ahead())
                and executor.takes_tasks_ahead
            ):
                destination.copy_ahead(executor.answered(count), executor.unpack)
            seconds = time.perf_counter() - began
            batch_delivered(task.samples, seconds, self._tally)
            # There is no call from here on, so Python runs no signal handler between these lines.
            stats.batches += 1
            stats.samples += task.samples
            stats.bad_samples += after.bad_samples - epoch.progress.bad_samples
            stats.wait_s += seconds
            stats.loop_s += seconds + began - (self._delivered_at or began)
            if not self._delivered_at:
                stats.first_batch_s += seconds
            self._delivered_at = began + seconds
            stats.last_wait = began, began + seconds
            epoch.earlier, epoch.previous, epoch.progress = epoch.previous, epoch.progress, after
            executor.ready = task.value = task.copy = epoch.before_unfinished_batch = None
            self._runtime.epoch, epoch.is_loading = epoch, False
            return batch
        finally:
            if 0 in inside and inside[0] is turn:
                del inside[0]

    def _observed_next(self) -> Any:
        with torch.autograd.profiler.record_function(f"enumerate(DataLoader)#{type(self).__name__}.__next__"):
            batch = self.__next__(is_observed=True)
        self._delivered += 1
        if self._promised_length is not None and self._delivered > self._promised_length:
            warnings.warn(
                f"Length of IterableDataset {self._config.dataset} was reported to be "
                f"{self._promised_length}(when accessing len(dataloader)), but {self._delivered} samples "
                f"have been fetched. {_UNSHARED if self._config.workers else ''}",
                stacklevel=3,
            )
        return batch

    def _report(self, task: Task, diagnostics: Diagnostics) -> int:
        """Passes on what loading has found. Returns the number of bad samples."""
        self._epoch.bad_samples.add(task.number, diagnostics.bad)
        self._stats.note_fallbacks(diagnostics.fallbacks)
        if diagnostics.fast_samples:
            self._stats.note_fast_samples(diagnostics.fast_samples)
        self._stats.note_amounts(diagnostics.amounts)
        if self._stats.observers:
            self._stats.spans += diagnostics.spans
        self._runtime.checks.weigh(diagnostics.evidence, task.value)
        while diagnostics.warnings:
            self._runtime.warn(diagnostics.warnings.pop(0))
        return len(diagnostics.bad)

    def _is_deliverable(self, task: Task, after: Progress) -> bool:
        """Moves past a task that gives no batch, and raises its error if it has one."""
        epoch, error, fatal = self._epoch, task.value, None
        before = epoch.progress
        try:
            if (fatal := epoch.fatal_error(after, task.outcome)) is None and task.outcome is _BATCH:
                return True
            if (error := error if fatal is None else fatal) is not None:
                epoch.note_failure(before, after)
            if isinstance(error, StopIteration):
                messages.warn(_STOPPED_BY_DATASET + str(error))
            self._stats.bad_samples += after.bad_samples - before.bad_samples
            self._runtime.epoch, epoch.progress, epoch.is_loading = epoch, after, False
            self._executor.ready = task.value = epoch.before_unfinished_batch = None
            if fatal is not None:
                self._finish(check=False)
            if error is not None:
                raise error
            return False
        finally:
            # Otherwise this frame and the error would keep each other and the workers alive.
            del error, fatal

    def _resume_or_raise(self) -> None:
        if self._state is State.FINISHED:
            raise StopIteration
        if self._executor.is_closed or self._state is State.CLOSED:
            self._state, self._executor.ready = State.CLOSED, None
            raise RuntimeError("The loader was closed in this epoch. Call iter(loader) for a new one.")
        if self._state is not State.RESUMING:
            raise RuntimeError(_INTERRUPTED.format("the loader's own bookkeeping or the dataset's stream"))
        self._begin()

    def _finish_or_raise(self, began: float) -> None:
        """Ends the epoch once the executor has no task left."""
        if self._executor.is_closed:
            return
        if not (self._epoch.source.exhausted or self._config.is_stream):
            raise RuntimeError(_INTERRUPTED.format("the sampler"))
        self._stats.loop_s += began - (self._delivered_at or began)  # This is the last batch's step.
        self._stats.epoch_samples = self._epoch.progress.samples * self._config.world_size
        end_pass(self._tally)
        self._finish(check=True)
        self._stats.tell_observers(True)

    def _finish(self, check: bool) -> None:
        self._state, self._runtime.epoch = State.FINISHED, self._epoch
        try:
            self._epoch.finish(check)
        finally:
            if not self._config.persistent:
                self._executor.stop()
                self._runtime.reclaim()
                if self._destination is not None:
                    self._destination.close()

    def close(self) -> None:
        self._executor.close()
        self._runtime.reclaim()

    _shutdown_workers = close  # Many programs call this private name of torch's.

    @property
    def _num_yielded(self) -> int:  # type: ignore[override]
        return 0 if self._state is State.RESUMING else self._epoch.progress.batches

    def __len__(self) -> int:
        return len(self._order.sampler)
