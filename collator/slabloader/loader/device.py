"""Moves batches to the device of `device=`, two ahead on a side stream where the device has streams.

A batch counts as delivered only when it is handed over, so a copy that is made ahead changes no checkpoint.
"""

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from slabloader.errors import is_from_a_handler
from slabloader.loader.batch_tensors import Tree, copy_around_tensors
from slabloader.loader.config import Config
from slabloader.loader.destination import CopiedToPinned, Destination, PinnedInPlace
from slabloader.loader.execution.executor import Task
from slabloader.loader.pin_thread import Job, PinThread
from slabloader.loader.progress import Outcome
from slabloader.slabs import cuda
from slabloader.slabs.pinning import pinner, separated, storage_of
from slabloader.system.native import NATIVE, gate

_BATCHES_AHEAD = 2
# A trainer may queue steps far ahead of the device, and each would keep its batch's memory.
_STEPS_QUEUED = 2

_EXAMPLES = 'Use a name such as "cuda", "cuda:1" or "cpu", or a torch.device.'
_IN_A_CAPTURE = (
    "next() was called during a CUDA graph capture, where a loader with device= cannot copy. No batch is "
    "lost. Fetch it before the capture, and copy it into the graph's static input before each replay."
)


def find_device(given: Any) -> torch.device | None:
    """Returns None for the CPU. A number is the accelerator with that index, as in LOCAL_RANK."""
    if given is None:
        return None
    name = given.strip().lower() if isinstance(given, str) else given
    name = int(name) if isinstance(name, str) and name.isdecimal() else name
    if type(name) is int and name >= 0:
        name = f"{(cuda.driver.available() and torch.accelerator.current_accelerator()) or 'cuda'}:{name}"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ValueError(f"device={given!r} is not a device that torch knows. {_EXAMPLES}") from None
    if device.type == "cpu":
        return None
    if device.type != "meta":
        _require(given, device.type, int(str(name).partition(":")[2] or 0))  # Torch's own index wraps at 128.
    return device


def _require(given: Any, kind: str, index: int) -> None:
    module: Any = getattr(torch, kind, None)
    count = module.device_count() if hasattr(module, "device_count") and module.is_available() else 0
    if not count:
        raise RuntimeError(
            f"device={given!r} is not available: torch {torch.__version__} finds no {kind} device on "
            "this machine. Check the driver and torch's build (slabloader doctor), or leave device out."
        )
    if not 0 <= index < count:
        raise RuntimeError(
            f"device={given!r} is not available: this process sees {count}, the last of which is "
            f"{kind}:{count - 1}. Count only the devices that are visible, as by CUDA_VISIBLE_DEVICES."
        )


def has_streams(device: torch.device | None) -> bool:
    return device is not None and hasattr(getattr(torch, device.type, None), "current_stream")


class Device(Destination):
    """Serves a device that has no streams, such as MPS."""

    def __init__(self, config: Config, loads_ahead: bool, device: torch.device) -> None:
        super().__init__(config, loads_ahead)
        self._device, self._has_workers = device, config.workers > 0

    def deliver(self, task: Task) -> Any:
        tree = Tree(task.value)
        return separated(tree.with_leaves([self._moved(leaf, may_be_late=False) for leaf in tree.leaves]))

    def _moved(self, leaf: Any, may_be_late: bool) -> Any:
        """Moves a leaf on the trainer's own stream."""
        if isinstance(leaf, torch.Tensor):
            return leaf.to(self._device)
        options = {"non_blocking": True} if may_be_late and _takes_non_blocking(type(leaf).to) else {}
        # Without workers, `to` could change the dataset's own object.
        own = leaf if self._has_workers else copy_around_tensors(leaf)
        return own if (moved := own.to(self._device, **options)) is None else moved


class Staged(NamedTuple):
    tree: Tree
    sources: dict[int, tuple[torch.Tensor, bool]]  # Each leaf's number gives what _pinned() returned.


class Copy(NamedTuple):
    tree: Tree  # It is of the task's value, which changes if the batch is loaded again.
    moved: dict[int, torch.Tensor]  # The side stream moves these leaves. The rest go at delivery.
    done: Any  # This event follows the copies.


class StreamedDevice(Device):
    """A task's `copy` is a Copy, and before that a Job if its slabs cannot be pinned in place."""

    def __init__(self, config: Config, loads_ahead: bool, device: torch.device) -> None:
        super().__init__(config, loads_ahead, device)
        self._module = getattr(torch, device.type)
        self._steps: collections.deque[Any] = collections.deque()  # Each of these events ends a step.

    def keep_pace(self) -> None:
        if cuda.driver.capturing():
            raise RuntimeError(_IN_A_CAPTURE)
        # This is asked late, so that the workers were forked before CUDA began.
        if self._device.index is None:
            self._device = torch.device(self._device.type, self._module.current_device())
        if self._loads_ahead and self._thread is None:
            self._thread = PinThread(self._device.index)
        # A blocking event does not spin while it waits.
        event = self._module.Event(blocking=True) if self._device.type == "cuda" else None
        self._steps.append(self._module.current_stream(self._device).record_event(event))
        while len(self._steps) > _STEPS_QUEUED:
            self._steps.popleft().synchronize()
        pinner.collect()

    def deliver(self, task: Task) -> Any:
        copied, stream = self._copy_of(task), self._module.current_stream(self._device)
        stream.wait_event(copied.done)
        # Otherwise its memory could take another copy while a step reads it.
        for tensor in copied.moved.values():
            torch.Tensor.as_subclass(tensor, torch.Tensor).record_stream(stream)
        # Without workers, an object's tensors may be pinned buffers that the dataset fills again.
        leaves = [
            copied.moved[at] if at in copied.moved else self._moved(leaf, may_be_late=self._has_workers)
            for at, leaf in enumerate(copied.tree.leaves)
        ]
        return separated(copied.tree.with_leaves(leaves))

    def batches_ahead(self) -> int:
        """One more is with the thread while two go to the device."""
        return _BATCHES_AHEAD + (not pinner.can_register) if self._loads_ahead else 0

    def copy_ahead(self, tasks: list[Task], unpack: Callable[[Task], None]) -> None:
        room = _BATCHES_AHEAD - sum(isinstance(task.copy, Copy) for task in tasks)
        waiting = [
            task for task in tasks if not isinstance(task.copy, Copy) and task.outcome is Outcome.BATCH
        ]
        for at, task in enumerate(waiting[: room + (not pinner.can_register)]):
            try:
                with torch.inference_mode(False):  # The next() that delivers it may be a training step's.
                    unpack(task)
                    if task.outcome is Outcome.BATCH and self._is_staged(task) and at < room:
                        self._copy_of(task)
            except Exception as error:  # The device may be full. If that lasts, the batch's next() raises.
                if is_from_a_handler(error):
                    raise
                return

    def _is_staged(self, task: Task) -> bool:
        """Tells whether its copy to the device can start. If it needs one on the CPU, the thread makes it."""
        if task.copy is None and self._thread is not None and not pinner.can_register:
            task.copy = self._thread.submit(_staged, task.value)
        return not isinstance(job := task.copy, Job) or job.is_done

    def _copy_of(self, task: Task) -> Copy:
        if isinstance(copied := task.copy, Copy) and copied.tree.batch is task.value:
            return copied
        if isinstance(copied, Job) and self._thread is not None:
            self._thread.wait(copied, self._config.timeout)
        pinner.register_arrivals()
        # What has failed on the thread is tried again here, where it raises.
        tree, sources = (isinstance(copied, Job) and copied.result) or _staged(task.value)
        module, device = self._module, self._device
        side, own = _side_stream(module, device), module.current_stream(device)
        # No signal handler may run on the side stream, or leave it current by raising. torch's own
        # context for streams would also make a CUDA context on the current device, which may be unused.
        with gate, module.device(device):
            module.set_stream(side)
            try:
                moved = {at: each.to(device, non_blocking=guarded) for at, (each, guarded) in sources.items()}
            finally:
                module.set_stream(own)
        task.copy = copied = Copy(tree, moved, side.record_event())
        return copied


def _staged(batch: Any) -> Staged:
    tree = Tree(batch)
    return Staged(
        tree, {at: _pinned(leaf) for at, leaf in enumerate(tree.leaves) if _is_dense_on_the_cpu(leaf)}
    )


def _pinned(leaf: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """Also tells whether its copy may end later. Pinned memory that came from the dataset has no fence."""
    can_be_pinned = type(leaf) is torch.Tensor and 0 not in leaf.stride()  # An expanded tensor cannot be.
    pinned = cuda.driver.pin_copy(leaf) if can_be_pinned else leaf
    return pinned, pinned is not leaf or hasattr(leaf.untyped_storage(), "slab_field")


@functools.cache
def _side_stream(module: Any, device: torch.device) -> Any:
    """The process has only one, because torch keeps the freed memory of each stream apart."""
    return module.Stream(device)


def _is_dense_on_the_cpu(leaf: Any) -> bool:
    """Tells whether one copy of one storage moves it, so that record_stream can cover the result."""
    return storage_of(leaf) is not None and leaf.is_cpu and not (leaf.is_quantized or leaf.requires_grad)


@functools.lru_cache(maxsize=64)
def _takes_non_blocking(to: Callable[..., Any]) -> bool:
    return "non_blocking" in inspect.signature(to).parameters


def destination_for(
    config: Config, device: torch.device | None, pins: bool, loads_ahead: bool
) -> Destination | None:
    if device is not None:
        return (StreamedDevice if has_streams(device) else Device)(config, loads_ahead, device)
    if not pins or (config.workers and not loads_ahead):  # Outside Linux, torch's own thread has pinned it.
        return None
    return (PinnedInPlace if config.pins_in_place and NATIVE else CopiedToPinned)(config, loads_ahead)
