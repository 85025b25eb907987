"""Pins slabs where they lie, and keeps each out of use until the GPU has finished with it.

Torch guards a `non_blocking` copy only if the memory is from its own allocator. So a pinned slab that is
dropped is merely noted, from any thread. The next batch puts a fence behind all the GPU's work, and the slab
is free once that has passed. The driver is called only on the main thread, as a batch is delivered or a pool
closes: never while signals are held back, and never during a graph capture.
"""

import collections
import copy
import os
import threading
import warnings
import weakref
from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any

import torch

from slabloader import messages
from slabloader.slabs import cuda
from slabloader.torch_internals import in_pin_thread

if TYPE_CHECKING:
    from slabloader.slabs._pool import Lease, Mapping

_MAX_FENCES = 8  # A trainer that runs far ahead of its GPU would otherwise pin a new slab for each batch.

_NOT_PINNED_IN_A_CAPTURE = (
    "A batch was fetched during a CUDA graph capture, and pinning memory would break that capture before "
    "torch 2.11. Some of its tensors may not be pinned. Fetch the batch before the capture, or upgrade torch."
)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Pinner:
    """Each process has one, since a slab may outlive its pool and must still be fenced and unregistered."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._arrived: list[weakref.ref[Mapping]] = []  # These are held, and not yet registered.
        self._registered: dict[int, Mapping] = {}  # Holding a mapping keeps it mapped.
        self._released: list[Lease] = []
        self._fenced: collections.deque[tuple[Any, list[Lease]]] = collections.deque()
        self._registers: bool | None = None
        self._collecting = self._has_warned_of_a_capture = False

    @property
    def can_register(self) -> bool:
        """Tells whether a batch that this thread takes may be pinned where it lies."""
        return self._registers is not False and _is_main_thread()

    def note_arrival(self, mapping: "Mapping") -> None:
        """A pool calls this for each slab that the consumer takes hold of, unless it is registered."""
        if self._pid != os.getpid():
            self._reset()
        if self._registers is not False:
            with self._lock:
                self._arrived = [*map(weakref.ref, self._held_arrivals()), weakref.ref(mapping)]

    def _held_arrivals(self) -> list["Mapping"]:
        return [mapping for each in self._arrived if (mapping := each()) is not None and mapping.held]

    def pin(self, batch: Any) -> Any:
        """Returns the batch in pinned memory. Only what lies in no registered slab is copied."""
        if not cuda.driver.capturing():
            self.register_arrivals()
        elif not cuda.PINS_IN_A_CAPTURE:
            if not self._has_warned_of_a_capture:
                self._has_warned_of_a_capture = True
                messages.warn(_NOT_PINNED_IN_A_CAPTURE)
            return batch
        return cuda.driver.pin_copy(batch)

    def leave_unregistered(self, addresses: set[int]) -> set[int]:
        """Sees that these slabs are not registered while they are held. Returns those that already are."""
        with self._lock:
            self._arrived = [
                weakref.ref(each) for each in self._held_arrivals() if each.address not in addresses
            ]
            return addresses & self._registered.keys()

    def register_arrivals(self) -> None:
        if self._pid != os.getpid():
            self._reset()
        if self._arrived and _is_main_thread():
            with self._lock:
                for mapping in self._held_arrivals():
                    self._register(mapping)
                self._arrived = []

    def _register(self, mapping: "Mapping") -> None:
        if self._registers is None:
            if reason := cuda.driver.why_no_fence():
                self._copy_from_now_on(f"Slabs cannot be pinned, because {reason}.", cuda.TO_PIN_IN_PLACE)
            self._registers = not reason
        if self._registers and mapping.address not in self._registered:
            # In this order, no Ctrl-C can leave a slab registered without its fence.
            mapping.release_into = self._released
            self._registered[mapping.address] = mapping
            try:
                cuda.driver.register(mapping.address, mapping.size)
            except cuda.DriverError as error:
                del self._registered[mapping.address]
                mapping.release_into = None
                self._copy_from_now_on(f"Pinning a slab failed ({error}).", cuda.TO_PIN_MORE)

    def _copy_from_now_on(self, what: str, advice: str) -> None:
        if self._registers is not False:
            self._registers = False
            messages.warn(f"{what} Batches are copied into torch's pinned memory, which takes time. {advice}")

    def collect(self, wait: bool = False) -> None:
        """Frees the slabs that the GPU has finished with, and unpins those that no pool will use again."""
        self._exclusively(lambda: self._collect(wait))

    def after_close(self) -> None:
        """Unpins the slabs of a pool that is closed or dropped, and so has no next batch at which to do so.

        It never waits, since the GPU may be stuck in a collective that another rank has left.
        """
        self._exclusively(self._collect_if_idle)

    def _exclusively(self, step: Callable[[], None]) -> None:
        """Only the main thread calls the driver, because another cannot tell whether that one captures."""
        if self._pid != os.getpid() or not self._registered or not _is_main_thread():
            return
        if self._collecting or cuda.driver.capturing():  # The garbage collector may interrupt a step.
            return
        with self._lock:
            try:
                self._collecting = True
                step()
            finally:
                self._collecting = False

    def _collect(self, wait: bool) -> None:
        if self._released:
            self._fence_released()
        while self._fenced and cuda.driver.has_passed(
            self._fenced[0][0], wait or len(self._fenced) > _MAX_FENCES
        ):
            self._fenced.popleft()
        self._unregister_retired()

    def _collect_if_idle(self) -> None:
        """Unregistering may itself wait for the GPU, so it takes a fence that has passed at once."""
        has_fenced = self._fence_released()
        while self._fenced and cuda.driver.has_passed(self._fenced[0][0], False):
            self._fenced.popleft()
        if has_fenced and not self._fenced:
            self._unregister_retired()

    def _fence_released(self) -> bool:
        count = len(self._released)  # Other threads may append meanwhile.
        try:
            self._fenced.append((cuda.driver.fence(), self._released[:count]))
        except cuda.DriverError as error:  # Those slabs stay out of use until a fence succeeds.
            what = f"The driver cannot tell when copies have finished ({error})."
            self._copy_from_now_on(what, "Check it with nvidia-smi.")
            return False
        del self._released[:count]
        return True

    def _unregister_retired(self) -> None:
        for address in [address for address, mapping in self._registered.items() if mapping.retired]:
            cuda.driver.unregister(address)
            del self._registered[address]


pinner = Pinner()


def can_pin(stacklevel: int) -> bool:
    """Warns, in torch's words, when pin_memory cannot be honoured. Asking starts the CUDA driver."""
    if cuda.driver.available():
        return True
    if torch.accelerator.is_available():
        why = "not supported on MPS now, "
    else:
        why = "no accelerator is found, then "
    warnings.warn(
        f"'pin_memory' argument is set as true but {why}device pinned memory won't be used.",
        stacklevel=stacklevel + 1,
    )
    return False


def storage_of(value: Any) -> torch.UntypedStorage | None:
    """Returns None for anything but a tensor that is one view of one storage."""
    is_dense = (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and value.layout is torch.strided
        and not value.is_nested
    )
    return value.untyped_storage() if is_dense else None


def separated(batch: Any) -> Any:
    """Clones each field that lies on an earlier one's storage, as torch's pinning would part them.

    It looks into dicts, lists and tuples, and copies only those in which something changes.
    """
    return _separated(batch, set(), ())


def _separated(value: Any, seen: set[torch.UntypedStorage], holders: tuple[int, ...]) -> Any:
    if (storage := storage_of(value)) is not None:
        is_repeat = storage in seen
        seen.add(storage)
        return value.clone() if is_repeat else value
    if not isinstance(value, MutableMapping | list | tuple) or id(value) in holders:
        return value
    items = value.items() if isinstance(value, MutableMapping) else enumerate(value)
    holders = (*holders, id(value))
    changed = {
        key: new
        for key, item in items
        if not isinstance(item, str | int | float) and (new := _separated(item, seen, holders)) is not item
    }
    if not changed:
        return value
    if isinstance(value, tuple):
        fields = [changed.get(at, item) for at, item in enumerate(value)]
        return type(value)(*fields) if hasattr(value, "_fields") else type(value)(fields)
    value = copy.copy(value)
    for key, item in changed.items():
        value[key] = item
    return value


def pin_received(rebuild: Callable[..., Any], arguments: tuple[Any, ...], may_warn: bool) -> Any:
    """Rebuilds a tensor from one of torch's workers, in pinned memory. Torch's pin thread does its own."""
    tensor = rebuild(*arguments)
    if in_pin_thread() or not (can_pin(stacklevel=1) if may_warn else cuda.driver.available()):
        return tensor
    pinner.collect()
    return pinner.pin(tensor)
