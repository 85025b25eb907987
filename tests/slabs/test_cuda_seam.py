"""CudaDriver against a model of the driver API's rules for contexts, events and registrations."""

import collections
import enum
import sys
import types

import pytest
import torch

from slabloader.slabs.cuda import CudaDriver

Result = enum.Enum(
    "Result",
    "CUDA_SUCCESS CUDA_ERROR_NOT_READY CUDA_ERROR_OUT_OF_MEMORY CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
)
OK = Result.CUDA_SUCCESS


class Api:
    """Each call returns (status, *results). A device's number also stands for its primary context."""

    CUresult = Result
    CUevent_flags = types.SimpleNamespace(CU_EVENT_DISABLE_TIMING=2)
    CU_MEMHOSTREGISTER_PORTABLE = 1

    def __init__(self):
        self.version, self.busy, self.refuses = 12080, set(), False
        self.references, self.stack, self.pinned, self.events = collections.Counter(), [], {}, {}

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDevicePrimaryCtxGetState(self, device):
        return OK, 0, int(self.references[device] > 0)

    def cuDevicePrimaryCtxRetain(self, device):
        assert self.references[device], "a context was made on a device that torch does not use"
        self.references[device] += 1
        return OK, device

    def cuDevicePrimaryCtxRelease(self, device):
        self.references[device] -= 1
        return (OK,)

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.stack.pop()

    def cuMemHostRegister(self, address, size, flags):
        if self.refuses:
            return (Result.CUDA_ERROR_OUT_OF_MEMORY,)
        self.pinned[address] = self.stack[-1], flags
        return (OK,)

    def cuMemHostUnregister(self, address):
        if address not in self.pinned:
            return (Result.CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,)
        assert self.pinned.pop(address)[0] == self.stack[-1]
        return (OK,)

    def cuEventCreate(self, flags):
        self.events[event := object()] = self.stack[-1]
        return OK, event

    def cuCtxRecordEvent(self, context, event):
        assert self.events[event] == context
        return (OK,)

    def cuEventQuery(self, event):
        return (Result.CUDA_ERROR_NOT_READY if self.events[event] in self.busy else OK,)

    def cuEventSynchronize(self, event):
        self.busy.discard(self.events[event])
        return (OK,)

    def cuEventDestroy(self, event):
        assert self.events.pop(event) == self.stack[-1]
        return (OK,)


@pytest.fixture
def api(monkeypatch):
    """Four devices, of which torch uses 1 and 3 without having made either the current one."""
    api = Api()
    api.references.update([1, 3])
    monkeypatch.setitem(sys.modules, "cuda", types.ModuleType("cuda"))
    monkeypatch.setitem(sys.modules, "cuda.bindings", types.SimpleNamespace(driver=api))
    for name, answer in {"is_available": True, "init": None, "device_count": 4, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch, "empty", lambda *shape, device, pin_memory: None)
    yield api
    assert not api.stack and not api.events and +api.references == {1: 1, 3: 1}


@pytest.fixture
def driver(api):
    driver = CudaDriver()
    assert driver.why_no_fence() is None
    return driver


def test_a_slab_is_registered_portably_in_a_context_that_torch_keeps(api, driver):
    driver.register(4096, 8192)
    assert api.pinned == {4096: (1, api.CU_MEMHOSTREGISTER_PORTABLE)}
    driver.unregister(4096)
    assert not api.pinned


def test_a_refusal_is_named_and_leaves_nothing_to_undo(api, driver):
    api.refuses = True
    with pytest.raises(RuntimeError, match="cuMemHostRegister failed with CUDA_ERROR_OUT_OF_MEMORY"):
        driver.register(4096, 8192)
    driver.unregister(4096)


@pytest.mark.parametrize("busy", [1, 3])
def test_a_fence_covers_every_device_in_use(api, driver, busy):
    api.busy.add(busy)
    fence = driver.fence()
    assert not driver.has_passed(fence, wait=False)
    assert driver.has_passed(fence, wait=True) and not api.busy


def test_what_is_missing_is_named(api, monkeypatch):
    api.version = 12040
    assert "older than 12.5" in CudaDriver().why_no_fence()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert "cuda-bindings package is not installed" in CudaDriver().why_no_fence()
