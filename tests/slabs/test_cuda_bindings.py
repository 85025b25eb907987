"""CudaDriver and the real cuda-bindings, over a stand-in for NVIDIA's library."""

import collections
import ctypes
import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from slabloader.cli import doctor
from slabloader.slabs import cuda
from tests.slabs.conftest import driven_by
from tests.slabs.helpers import BATCH, Ramp, drop_in, most_slabs

pytestmark = pytest.mark.skipif(bool(torch.version.cuda), reason="this torch may have loaded the real driver")
OUT_OF_MEMORY, NOT_SUPPORTED = 2, 801
IN_USE = [0, 1, 0, 1]  # torch has a context on two of four devices, and the current one is neither


class State(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_long) for name in ("version", "refuse_register", "refuse_record")),
        *((name, ctypes.c_long) for name in ("breaches", "depth", "events", "ranges", "registrations")),
        *((name, ctypes.c_long * len(IN_USE)) for name in ("references", "queued", "done")),
    ]


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    built, source = (
        tmp_path_factory.mktemp("cuda") / "libcuda.so.1",
        Path(__file__).parent / "stand_in_libcuda.c",
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", built, source], check=True)
    library = ctypes.CDLL(built)  # the bindings take the one that is loaded
    library.registered_on.argtypes = [ctypes.c_void_p]
    return library


@pytest.fixture
def state(library, monkeypatch):
    state, empty = State.in_dll(library, "state"), torch.empty
    ctypes.memset(ctypes.byref(state), 0, ctypes.sizeof(state))
    state.version, state.references[:] = 12080, IN_USE
    answers = {"is_available": True, "init": None, "device_count": len(IN_USE), "current_device": 0}
    for name, answer in (answers | {"is_current_stream_capturing": False}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))
    monkeypatch.setattr(cuda.CudaDriver, "available", lambda self: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(cuda, "pin_in_torch", lambda batch: batch)
    with driven_by(cuda.CudaDriver(), monkeypatch):
        yield state
        state.refuse_record = 0
    assert (state.breaches, state.depth, state.events, state.ranges) == (0, 0, 0, 0)
    assert list(state.references) == IN_USE


def train(library, state, loader, lag=4):
    """Each batch is copied to device 3, which runs `lag` copies behind. Returns how many were registered."""
    copies, registered = collections.deque(), 0
    for at, (rows, _) in enumerate(loader):
        state.queued[3] += 1
        if library.registered_on(rows.data_ptr()) >= 0:
            registered += 1
            copies.append((state.queued[3], rows.data_ptr(), at * BATCH))
        state.done[3] = max(state.done[3], state.queued[3] - lag)
        assert all(
            ctypes.c_float.from_address(start).value == first
            for nth, start, first in copies
            if nth > state.done[3]
        )
    return registered


@pytest.mark.parametrize("lag", [4, 1000])
def test_no_slab_is_reused_before_its_copy(library, state, load, lag):
    assert train(library, state, loader := load(Ramp(60), pin_memory=True), lag) == 60
    assert 0 < state.registrations <= most_slabs(loader)


def test_a_slab_is_registered_in_a_context_that_torch_keeps(library, state):
    assert cuda.driver.why_no_fence() is None
    cuda.driver.register(4096, 8192)
    assert library.registered_on(4096) == 1
    cuda.driver.unregister(4096)


@pytest.mark.parametrize("busy", [1, 3])
def test_a_fence_covers_every_device_in_use(state, busy):
    assert cuda.driver.why_no_fence() is None
    state.queued[busy] = 1
    fence = cuda.driver.fence()
    assert not cuda.driver.has_passed(fence, wait=False)
    assert cuda.driver.has_passed(fence, wait=True) and state.done[busy] == 1


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("version", 12040, "driver is older than CUDA 12.5"),
        ("refuse_record", NOT_SUPPORTED, "cuCtxRecordEvent failed with CUDA_ERROR_NOT_SUPPORTED"),
        ("refuse_register", OUT_OF_MEMORY, "cuMemHostRegister failed with CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
def test_a_driver_that_refuses_costs_a_copy_and_one_warning(library, state, load, name, value, cause, caplog):
    setattr(state, name, value)
    assert train(library, state, load(Ramp(), pin_memory=True)) == 0
    assert caplog.text.count(cause) == caplog.text.count("copied into torch's pinned memory") == 1


def test_a_fence_that_is_refused_later_keeps_its_slabs_out_of_use(library, state, load, caplog):
    loader = load(Ramp(60), pin_memory=True)
    train(library, state, loader)
    state.refuse_record = NOT_SUPPORTED
    assert 0 < train(library, state, loader, lag=1000) <= state.registrations <= most_slabs(loader)
    assert caplog.text.count("CUDA_ERROR_NOT_SUPPORTED") == 1


def test_without_the_extra_the_warning_and_the_doctor_name_it(library, state, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert train(library, state, drop_in(Ramp(), pin_memory=True)) == 0
    finding = doctor._pinning()
    for text in (caplog.text, f"{finding.detail} {finding.fix}"):
        assert (
            "cuda-bindings package is not installed" in text and "`cuda` extra" in text and "copied" in text
        )


@pytest.mark.parametrize(("version", "is_refused"), [("12.9.0", True), ("12.9.1", False), ("12.10.0", False)])
def test_bindings_that_keep_the_gil_are_refused(state, monkeypatch, version, is_refused):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    assert cuda.driver.why_no_fence() == (
        f"cuda-bindings {version} is older than 12.9.1" if is_refused else None
    )


def test_a_function_that_the_driver_lacks_is_a_refusal(state):
    assert cuda.driver.why_no_fence() is None
    with pytest.raises(cuda.DriverError, match="cuCtxSynchronize"):
        cuda.driver._call("cuCtxSynchronize")
