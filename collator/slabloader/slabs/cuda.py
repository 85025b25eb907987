"""This is the one seam to the accelerator. Tests put a simulated driver in its place."""

import contextlib
import importlib.metadata
from collections.abc import Iterator
from typing import Any

import torch
from torch.torch_version import TorchVersion

from slabloader.torch_internals import pin_in_torch

_FENCE_VERSION = 12050  # This version of the driver brought cuCtxRecordEvent.
_LEAST_BINDINGS = "12.9.1"  # Earlier ones keep the GIL while they wait, which stops every other thread.

# Earlier, torch's pinned allocator queries events and calls cudaHostAlloc, which both end a capture.
PINS_IN_A_CAPTURE = torch.__version__ >= "2.11"

TO_PIN_MORE = "Run `ulimit -l unlimited`, or docker run --ulimit memlock=-1."
TO_PIN_IN_PLACE = (
    "Pinning in place needs an NVIDIA driver for CUDA 12.5 or later, and slabloader's `cuda` extra, which is "
    '`pip install "cuda-bindings>=12.9.1"`.'
)


class DriverError(RuntimeError):
    """The driver has refused a call."""


class CudaDriver:
    """Uses the driver API, whose errors are not sticky: torch's next call never sees one of ours.

    During a graph capture, only `capturing` may be called, and `pin_copy` if PINS_IN_A_CAPTURE.
    """

    _api: Any

    def __init__(self) -> None:
        self._registered_on: dict[int, int] = {}  # This has the device that registered each address.

    def available(self) -> bool:
        """Tells whether there is an accelerator that pinned memory helps."""
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        return accelerator is not None and accelerator.type != "mps"

    def current_device(self) -> int:
        return torch.accelerator.current_device_index()

    def use_device(self, index: int) -> None:
        """A new thread calls this, or it would make a context on the first device."""
        torch.accelerator.set_device_index(index)

    def why_no_fence(self) -> str | None:
        """Says what is missing, or returns None if slabs can be registered and fenced."""
        if not torch.cuda.is_available() or torch.version.hip:
            return "the accelerator is not a CUDA device"
        try:
            from cuda.bindings import driver as api

            version = importlib.metadata.version("cuda-bindings")
        except ImportError:
            return "the cuda-bindings package is not installed"
        if TorchVersion(version) < _LEAST_BINDINGS:
            return f"cuda-bindings {version} is older than {_LEAST_BINDINGS}"
        self._api = api
        torch.cuda.init()
        try:
            if self._call("cuDriverGetVersion") < _FENCE_VERSION:
                return "the NVIDIA driver is older than CUDA 12.5"
            self._home_device()
            self._destroy(self.fence())  # A sandbox or a virtual GPU may refuse what the version promises.
        except DriverError as error:
            return f"the driver cannot tell when copies have finished ({error})"
        return None

    def capturing(self) -> bool:
        return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()

    def _home_device(self) -> int:
        """A registration ends with its context, so it needs one that torch keeps."""
        # Torch makes one for pinned memory only if it has none, and the current device may have none.
        torch.empty(1, device="cpu", pin_memory=True)
        in_use, current = self._devices_in_use(), torch.cuda.current_device()
        if not in_use:
            raise DriverError("torch has no CUDA context")
        return current if current in in_use else in_use[0]

    def register(self, address: int, size: int) -> None:
        ordinal = self._home_device()
        with self._context(ordinal):
            self._registered_on[address] = ordinal
            self._call("cuMemHostRegister", address, size, self._api.CU_MEMHOSTREGISTER_PORTABLE)

    def unregister(self, address: int) -> None:
        """Also takes an address whose registration a Ctrl-C cut short."""
        if (ordinal := self._registered_on.get(address)) is not None:
            with self._context(ordinal):
                self._call("cuMemHostUnregister", address, harmless="CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED")
            del self._registered_on[address]

    def fence(self) -> list[tuple[int, Any]]:
        """Marks all work queued so far, on every stream of every device in use."""
        events, flags = [], int(self._api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            for ordinal in self._devices_in_use():
                with self._context(ordinal) as context:
                    events.append((ordinal, event := self._call("cuEventCreate", flags)))
                    self._call("cuCtxRecordEvent", context, event)
        except BaseException:
            self._destroy(events)
            raise
        return events

    def has_passed(self, fence: list[tuple[int, Any]], wait: bool) -> bool:
        """Once this is true, the fence is used up."""
        for ordinal, event in fence:
            with self._context(ordinal):
                if not wait and self._api.cuEventQuery(event)[0] == self._api.CUresult.CUDA_ERROR_NOT_READY:
                    return False
                self._call("cuEventSynchronize", event)
        self._destroy(fence)
        return True

    def _destroy(self, fence: list[tuple[int, Any]]) -> None:
        while fence:
            ordinal, event = fence.pop()
            with self._context(ordinal):
                self._call("cuEventDestroy", event)

    def pin_copy(self, batch: Any) -> Any:
        return pin_in_torch(batch)

    def _devices_in_use(self) -> list[int]:
        return [
            ordinal
            for ordinal in range(torch.cuda.device_count())
            if self._call("cuDevicePrimaryCtxGetState", self._call("cuDeviceGet", ordinal))
        ]

    @contextlib.contextmanager
    def _context(self, ordinal: int) -> Iterator[Any]:
        device = self._call("cuDeviceGet", ordinal)
        context = self._call("cuDevicePrimaryCtxRetain", device)
        self._call("cuCtxPushCurrent", context)
        try:
            yield context
        finally:
            self._call("cuCtxPopCurrent")
            self._call("cuDevicePrimaryCtxRelease", device)

    def _call(self, name: str, *arguments: Any, harmless: str = "") -> Any:
        """Returns the last result of the call, and raises DriverError if that failed."""
        try:
            status, *results = getattr(self._api, name)(*arguments)
        except RuntimeError as error:  # The driver lacks the function.
            raise DriverError(str(error)) from error
        if status != self._api.CUresult.CUDA_SUCCESS and status.name != harmless:
            raise DriverError(f"{name} failed with {status.name}")
        return results[-1] if results else None


driver = CudaDriver()
