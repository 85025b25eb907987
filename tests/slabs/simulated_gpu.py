"""Stands in for slabs.cuda.driver: a GPU whose copies happen late, and that notes every misuse."""

import ctypes
import os
import threading
import types

import torch
from torch.utils._pytree import tree_map_only

from slabloader.slabs.cuda import DriverError
from slabloader.torch_internals import pin_in_torch

_CLONE = torch.Tensor.clone


class SimulatedGpu:
    def __init__(self):
        self.missing = None
        self.registrations_allowed = 1000
        self.is_capturing = False
        self.registered = {}
        self.registrations = self.staged_bytes = self.waits = 0
        self.misuses = []
        self.results = []
        self.staged_on = []  # the thread of each copy into pinned memory, and its device
        self._devices = threading.local()
        self._pid = os.getpid()
        self._queue = []

    def install(self, monkeypatch):
        """Has torch's own pinning, and so its loader too, run on this GPU."""
        monkeypatch.setattr(self, "pin_copy", pin_in_torch)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._pinned(tensor))
        names = {
            "is_available": self.available,
            "current_accelerator": lambda check_available=False: torch.device("cuda"),
            "current_device_index": self.current_device,
            "set_device_index": self.use_device,
        }
        loader = types.SimpleNamespace(**vars(torch) | {"accelerator": types.SimpleNamespace(**names)})
        monkeypatch.setattr(torch.utils.data.dataloader, "torch", loader)
        monkeypatch.setattr(torch.utils.data._utils.pin_memory, "torch", loader)

    # What a trainer does

    def is_pinned(self, tensor):
        return hasattr(tensor.untyped_storage(), "in_torchs_allocator") or self.in_registered_slab(tensor)

    def in_registered_slab(self, tensor):
        return self._covers(tensor.data_ptr(), tensor.nbytes)

    def copy_later(self, tensor):
        """A non_blocking copy. Like CUDA's, it keeps only an address; torch guards its own memory."""
        assert self.is_pinned(tensor)
        source = (tensor.data_ptr(), tensor.nbytes) if self.in_registered_slab(tensor) else tensor
        self._queue.append((source, tensor.shape))

    def run(self, copies=None):
        """Carries out the oldest queued copies, or all."""
        for source, shape in self._queue[len(self.results) :][:copies]:
            if isinstance(source, tuple):
                assert self._covers(*source), "a slab was unregistered under a copy"
                source = torch.frombuffer(bytearray(ctypes.string_at(*source)), dtype=torch.float32)
            self.results.append(source.reshape(shape).clone())

    # The seam

    def available(self):
        return True

    def current_device(self):
        return getattr(self._devices, "index", 0)

    def use_device(self, index):
        self._devices.index = index

    def why_no_fence(self):
        self._called("why_no_fence")
        return self.missing

    def capturing(self):
        return self.is_capturing

    def register(self, address, size):
        self._called("register")
        if self.registrations == self.registrations_allowed:
            raise DriverError("cuMemHostRegister failed with CUDA_ERROR_OUT_OF_MEMORY")
        if any(
            address < start + length and start < address + size for start, length in self.registered.items()
        ):
            self.misuses.append("a range was registered twice")
        self.registered[address] = size
        self.registrations += 1

    def unregister(self, address):
        self._called("unregister")
        del self.registered[address]

    def fence(self):
        self._called("fence")
        return len(self._queue)

    def has_passed(self, fence, wait):
        self._called("has_passed")
        if wait and fence > len(self.results):
            self.waits += 1
            self.run(fence - len(self.results))
        return fence <= len(self.results)

    def pin_copy(self, batch):
        return tree_map_only(torch.Tensor, self._pinned, batch)

    def _pinned(self, tensor):
        if not self.is_pinned(tensor):
            self.staged_on.append((threading.current_thread(), self.current_device()))
            tensor = _CLONE(tensor)
            tensor.untyped_storage().in_torchs_allocator = True
            self.staged_bytes += tensor.nbytes
        return tensor

    def _covers(self, address, size):
        return any(start <= address <= start + length - size for start, length in self.registered.items())

    def _called(self, name):
        assert os.getpid() == self._pid, f"{name} in a worker"
        if self.is_capturing:
            self.misuses.append(f"{name} during a capture")
        if name != "a stream" and threading.current_thread() is not threading.main_thread():
            self.misuses.append(f"{name} off the main thread")
