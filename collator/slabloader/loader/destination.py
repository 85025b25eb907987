"""Between its executor and the trainer, a batch is pinned or goes on to a device."""

import time
from collections.abc import Callable
from typing import Any

import torch

from slabloader.errors import is_from_a_handler
from slabloader.loader.batch_tensors import Tree, tensors_of
from slabloader.loader.config import Config
from slabloader.loader.execution.executor import Task
from slabloader.loader.pin_thread import Job, PinThread
from slabloader.loader.progress import Outcome
from slabloader.loader.report.stats import Stats
from slabloader.slabs import cuda
from slabloader.slabs.backend import SMALL_BYTES
from slabloader.slabs.pinning import pinner, storage_of

_PINNED = object()  # This is a task's copy once its value is the pinned batch.


class Destination:
    """Every method may be interrupted and called again, and none is called in the gate."""

    stats: Stats

    def __init__(self, config: Config, loads_ahead: bool) -> None:
        self._config, self._loads_ahead = config, loads_ahead
        self._thread: PinThread | None = None

    def begin(self) -> None:
        """Is called once the workers run, so that they were forked before CUDA began."""

    def keep_pace(self) -> None:
        """Is called first in next(). It waits for the accelerator, which is no wait for data."""

    def batches_ahead(self) -> int:
        """Says how many of the next tasks copy_ahead() wants now."""
        return 0

    def copy_ahead(self, tasks: list[Task], unpack: Callable[[Task], None]) -> None:
        """Is given the answered tasks that are next in line."""

    def prepare(self, task: Task) -> None:
        """Is given the batch that is due. It may turn that into an error, which counts as delivered."""

    def deliver(self, task: Task) -> Any:
        """If this raises, the next next() tries the same batch again."""
        return task.value

    def close(self) -> None:
        """Ends the thread. The next batch starts it again."""
        if self._thread is not None:
            self._thread.stop()


class CopiedToPinned(Destination):
    """Pins as torch does. While the thread has a batch, the task's `copy` is the job, and `value` is None."""

    def begin(self) -> None:
        if self._loads_ahead and self._thread is None:
            self._thread = PinThread(cuda.driver.current_device())

    def batches_ahead(self) -> int:
        return self._config.prefetch_factor * self._config.workers if self._thread else 0

    def copy_ahead(self, tasks: list[Task], unpack: Callable[[Task], None]) -> None:
        if torch.is_inference_mode_enabled():  # The next() that delivers them may be a training step's.
            with torch.inference_mode(False):
                self.copy_ahead(tasks, unpack)
            return
        for task in tasks:
            if task.copy is None and task.outcome is Outcome.BATCH:
                unpack(task)
                self._submit(task)

    def _submit(self, task: Task) -> None:
        if self._thread is not None and task.copy is None and task.outcome is Outcome.BATCH:
            task.copy, task.value = self._thread.submit(self._copy, task.value), None

    @staticmethod
    def _copy(batch: Any) -> Any:
        return cuda.driver.pin_copy(batch)

    def prepare(self, task: Task) -> None:
        self._submit(task)
        if (job := task.copy) is None:
            self._pin_here(task, self._copy)
        elif isinstance(job, Job) and self._thread is not None:
            self._thread.wait(job, self._config.timeout)
            if job.error is None:
                task.copy, task.value = _PINNED, job.result
                self.stats.pin_s += job.seconds
            else:
                task.outcome, task.value, task.copy, job.error = Outcome.ERROR, job.error, None, None

    def _pin_here(self, task: Task, pin: Callable[[Any], Any]) -> None:
        try:
            began = time.perf_counter()
            task.copy, task.value = _PINNED, pin(task.value)
            self.stats.pin_s += time.perf_counter() - began
        except Exception as error:
            if is_from_a_handler(error):
                raise
            task.outcome, task.value = Outcome.ERROR, error


class PinnedInPlace(CopiedToPinned):
    """It copies where slabs cannot be registered, and from the first batch on that needs a copy."""

    _needs_copies = False

    def keep_pace(self) -> None:
        pinner.collect()

    def _copies(self) -> bool:
        return self._needs_copies or not pinner.can_register

    def batches_ahead(self) -> int:
        return super().batches_ahead() if self._copies() else 0

    def prepare(self, task: Task) -> None:
        if task.copy is None and not self._copies():
            if not _needs_a_copy(tensors_of(task.value)):
                self._pin_here(task, pinner.pin)
                return
            self._needs_copies = True
        super().prepare(task)

    @staticmethod
    def _copy(batch: Any) -> Any:
        if _needs_a_copy(tree := tensors_of(batch)):
            _leave_registered_slabs(tree)
        return cuda.driver.pin_copy(batch)


def _slab_under(tensor: torch.Tensor) -> int | None:
    field = getattr(storage_of(tensor), "slab_field", None)
    return None if field is None or field.nbytes <= SMALL_BYTES else int(field.address)


def _needs_a_copy(tree: Tree) -> bool:
    """Torch's pinning gives each field its own memory, and a batch's own method may make fields of views."""
    slabs = [slab for slab in map(_slab_under, tree.leaves) if slab is not None]
    return bool(slabs) and (
        len(slabs) > len(set(slabs))
        or tree.repeated(lambda leaf: _slab_under(leaf) is not None)
        or any(hasattr(kind, "pin_memory") for kind in tree.holder_types())
    )


def _leave_registered_slabs(tree: Tree) -> None:
    """Torch does not copy what is pinned already, so such tensors move to ordinary memory, still aliased."""
    slabs = [_slab_under(tensor) for tensor in tree.leaves]
    registered, copies = pinner.leave_unregistered({slab for slab in slabs if slab is not None}), {}
    for tensor, slab in zip(tree.leaves, slabs, strict=True):
        if slab in registered:
            if slab not in copies:
                copies[slab] = tensor.untyped_storage().clone()
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.set_(copies[slab], tensor.storage_offset(), tensor.shape, tensor.stride())
