import contextlib
import functools
import gc

import pytest

from slabloader.loader.device import _side_stream
from slabloader.slabs import cuda
from slabloader.slabs.pinning import pinner
from tests.slabs.helpers import drop_in, plug_in
from tests.slabs.simulated_device import SimulatedDevice
from tests.slabs.simulated_gpu import SimulatedGpu


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """GCC's AddressSanitizer can deadlock a child that is forked while one of torch's queue threads ends."""
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("way") is plug_in:
            item.own_markers = [mark for mark in item.own_markers if mark.name != "native"]


@pytest.fixture(params=[plug_in, drop_in])
def way(request):
    return request.param


@pytest.fixture(params=[0, 2], ids=["alone", "workers"])
def load(request, way):
    """Makes a loader of each kind. Its workers persist to spare their start, and its depth is fixed."""
    options = {"persistent_workers": True, "prefetch_factor": 2} if request.param else {}
    return functools.partial(way, num_workers=request.param, **options)


@contextlib.contextmanager
def driven_by(driver, monkeypatch):
    monkeypatch.setattr(cuda, "driver", driver)
    pinner._reset()
    yield driver
    gc.collect()
    pinner.collect(wait=True)
    pinner._reset()


@pytest.fixture
def gpu(monkeypatch):
    with driven_by(SimulatedGpu(), monkeypatch) as gpu:
        yield gpu
    assert not gpu.misuses and not gpu.registered


@pytest.fixture
def device(monkeypatch):
    with driven_by(SimulatedDevice(), monkeypatch) as device:
        device.install(monkeypatch)
        yield device
    _side_stream.cache_clear()
    assert not device.misuses and not device.registered
