"""Slabs are pinned where they lie, and stay out of use until the GPU's copies from them have finished.

Torch guards a `non_blocking` copy only if the memory is from its own allocator. So a pinned slab that is
dropped is merely noted, from any thread. The next batch puts a fence behind all the GPU's work, with
`cuCtxRecordEvent`, and the slab is free once that has passed. With more than eight fences outstanding the
trainer waits for the oldest, which bounds the pinned memory. The driver is called only as a batch is
delivered or a pool closes: never while signals are held back, and never while the consumer captures a graph.

Pinning a slab is slow, so a pinned pool keeps as many as were ever in use at once. They are unpinned when
their owner goes, or else at the next pinned batch of any loader. Making a loader or a Collator does not start
CUDA.

With an older driver, another accelerator, no `cuda-bindings`, or a driver that refuses the fence or a slab,
there is one warning, and batches are copied into torch's pinned memory. Fields of up to 64 KiB always are.
With no accelerator, or MPS, nothing is pinned, as in torch.

Limits:

- A graph capture in another thread cannot be seen, so do not fetch batches during one. Before torch 2.11, a
  batch that is fetched during a capture may be partly unpinned, with a warning.
- A graph that captured a copy from a batch reads that address at each replay. Keep that batch, or copy into a
  static tensor outside the graph.
- A kernel that cannot end until the trainer has fetched more batches, such as a receive that was posted far
  ahead, stalls the fence. Use torch's own `pin_memory` with a Collator there.
"""

import collections
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from slabloader import messages
from slabloader.slabs import cuda
from slabloader.torch_internals import in_pin_thread

if TYPE_CHECKING:
    from slabloader.slabs._pool import Lease, Mapping

_MAX_FENCES = 8  # a trainer that runs far ahead of its GPU would otherwise pin a new slab for each batch

_NOT_PINNED_IN_A_CAPTURE = (
    "A batch was fetched during a CUDA graph capture, and pinning memory would break that capture before "
    "torch 2.11. Some of its tensors may not be pinned. Fetch the batch before the capture, or upgrade torch."
)


class Pinner:
    """One for each process: a slab may outlive its pool, and must still be fenced and unregistered."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._arrived: list[weakref.ref[Mapping]] = []  # held by the consumer, and not registered
        self._registered: dict[int, Mapping] = {}  # holding a mapping keeps it mapped
        self._released: list[Lease] = []
        self._fenced: collections.deque[tuple[Any, list[Lease]]] = collections.deque()
        self._registers: bool | None = None
        self._collecting = self._has_warned_of_a_capture = False
        self._consumer = 0  # the thread that last took a batch

    @property
    def registers(self) -> bool:
        """Whether slabs are pinned where they lie, as opposed to copied."""
        return bool(self._registers)

    def note_arrival(self, mapping: "Mapping") -> None:
        """Called by a pool for each slab that the consumer takes hold of, unless it is registered."""
        if self._pid != os.getpid():
            self._reset()
        if self._registers is not False:
            self._arrived = [*map(weakref.ref, self._held_arrivals()), weakref.ref(mapping)]

    def _held_arrivals(self) -> list["Mapping"]:
        return [mapping for each in self._arrived if (mapping := each()) is not None and mapping.held]

    def pin(self, batch: Any) -> Any:
        """The batch in pinned memory. Only what lies in no registered slab is copied."""
        if not cuda.driver.capturing():
            self.register_arrivals()
        elif not cuda.PINS_IN_A_CAPTURE:
            if not self._has_warned_of_a_capture:
                self._has_warned_of_a_capture = True
                messages.warn(_NOT_PINNED_IN_A_CAPTURE)
            return batch
        return cuda.driver.pin_copy(batch)

    def register_arrivals(self) -> None:
        if self._pid != os.getpid():
            self._reset()
        self._consumer = threading.get_ident()
        if self._arrived:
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
            # In this order, so that no Ctrl-C can leave a slab registered without its fence.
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
        if self._pid != os.getpid() or not self._registered or cuda.driver.capturing():
            return
        with self._lock:
            if self._collecting:  # the garbage collector ran a finalizer in the middle of this
                return
            try:
                self._collecting = True
                self._collect(wait)
            finally:
                self._collecting = False

    def _collect(self, wait: bool) -> None:
        if count := len(self._released):  # other threads may append meanwhile
            try:
                self._fenced.append((cuda.driver.fence(), self._released[:count]))
                del self._released[:count]
            except cuda.DriverError as error:  # those slabs stay out of use until a fence succeeds
                what = f"The driver cannot tell when copies have finished ({error})."
                self._copy_from_now_on(what, "Check it with nvidia-smi.")
        while self._fenced:
            if not cuda.driver.has_passed(self._fenced[0][0], wait or len(self._fenced) > _MAX_FENCES):
                break
            self._fenced.popleft()
        for address in [address for address, mapping in self._registered.items() if mapping.retired]:
            cuda.driver.unregister(address)
            del self._registered[address]

    def after_close(self) -> None:
        """Called by a pool that is dropped, and so has no next batch at which to unpin its slabs.

        Any thread may drop it, and only the consumer can tell whether it is capturing.
        """
        if threading.get_ident() == self._consumer:
            self.collect(wait=True)


pinner = Pinner()


def can_pin(stacklevel: int) -> bool:
    """Warns, in torch's words, when pin_memory cannot be honoured. Asking starts the CUDA driver."""
    if cuda.driver.available():
        return True
    warnings.warn(
        "'pin_memory' argument is set as true but no accelerator is found, "
        "then device pinned memory won't be used.",
        stacklevel=stacklevel + 1,
    )
    return False


def pin_received(rebuild: Callable[..., Any], arguments: tuple[Any, ...], may_warn: bool) -> Any:
    """Rebuilds a tensor from one of torch's workers, in pinned memory. Torch's pin thread does its own."""
    tensor = rebuild(*arguments)
    if in_pin_thread() or not (can_pin(stacklevel=1) if may_warn else cuda.driver.available()):
        return tensor
    pinner.collect()
    return pinner.pin(tensor)
