"""Pins slabs where they lie, and keeps each out of use until the GPU's copies from it have finished.

Torch guards a non_blocking copy only if the memory is from its own allocator. So a pinned slab that
is released is merely noted, from any thread. The consumer's next batch puts a fence behind all the
GPU's work, and the slab is free once that has passed. A fence would break a graph capture, so no
driver call happens at release, or while the consumer captures.
"""

import collections
import os
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from slabloader import messages
from slabloader.slabs import cuda
from slabloader.torch_internals import in_pin_thread

if TYPE_CHECKING:
    from slabloader.slabs._pool import Lease, Mapping

_MAX_FENCES = 8  # a trainer that runs far ahead of its GPU would otherwise pin a new slab for each batch


class Pinner:
    """One for each process: a slab may outlive its pool, and must still be fenced and unregistered."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._registered: dict[int, Mapping] = {}  # holding a mapping keeps it mapped
        self._released: list[Lease] = []
        self._fenced: collections.deque[tuple[Any, list[Lease]]] = collections.deque()
        self._registers: bool | None = None
        self._collecting = False
        self._consumer = 0  # the thread that last took a batch

    @property
    def registers(self) -> bool:
        """Whether slabs are pinned where they lie, as opposed to copied."""
        return bool(self._registers)

    def pin(self, lease: "Lease") -> None:
        """Called by a pool for each slab that is about to reach the consumer."""
        if self._pid != os.getpid():
            self._reset()
        with self._lock:
            if not in_pin_thread() and cuda.driver.available() and not cuda.driver.capturing():
                self._consumer = threading.get_ident()
                self.collect()
                self._register(lease.mapping)
            # Also in torch's pin thread, which passes a slab on as it is if it was pinned earlier.
            if lease.mapping.address in self._registered:
                lease.release_into = self._released

    def _register(self, mapping: "Mapping") -> None:
        if self._registers is None:
            self._registers = (reason := cuda.driver.why_no_fence()) is None
            if reason:
                messages.warn(f"Batches are copied into torch's pinned memory, because {reason}.")
        if self._registers and mapping.address not in self._registered:
            try:
                self._registered[mapping.address] = mapping  # first, so that Ctrl-C cannot leave it unfenced
                cuda.driver.register(mapping.address, mapping.size)
            except RuntimeError as error:
                del self._registered[mapping.address]
                self._registers = False
                messages.warn(
                    f"Pinning a slab failed ({error}). Batches are copied into torch's pinned memory."
                )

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
            leases = self._released[:count]
            self._fenced.append((cuda.driver.fence(), leases))
            del self._released[:count], leases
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


def can_pin() -> bool:
    """Warns, in torch's words, when pin_memory cannot be honoured."""
    if cuda.driver.available():
        return True
    warnings.warn(
        "'pin_memory' argument is set as true but no accelerator is found, "
        "then device pinned memory won't be used.",
        stacklevel=4,
    )
    return False


def pin_received(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Rebuilds a tensor from one of torch's workers, and pins it if its slab is not."""
    tensor = rebuild(*arguments)
    return cuda.driver.pin_copy(tensor) if not in_pin_thread() and cuda.driver.available() else tensor
