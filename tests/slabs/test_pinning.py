"""The pinning logic against a simulated GPU. tools/gpu_check.py is its counterpart on hardware."""

import copy
import functools
import os
import signal
import threading

import pytest
import torch

from slabloader.loader.execution.process import crew, round_robin, schedule
from slabloader.slabs import cuda, pinning
from tests.slabs.helpers import (
    BATCH,
    BATCH_BYTES,
    Ramp,
    churn,
    drop_in,
    in_child,
    is_batch,
    most_slabs,
    plug_in,
    pool_bytes,
)
from tests.slabs.test_memory import IN_FLIGHT, Growing

LABEL_BYTES = BATCH * 8


def all_right(gpu, count):
    gpu.run()
    return [is_batch(rows, at) for at, rows in enumerate(gpu.results)] == [True] * count


@pytest.mark.native
def test_slabs_are_pinned_once_where_they_lie(gpu, load):
    loader = load(Ramp(50), pin_memory=True)
    for rows, labels in loader:
        assert gpu.in_registered_slab(rows) and gpu.is_pinned(labels)
        gpu.copy_later(rows)
        gpu.run()
    assert all_right(gpu, 50)
    assert gpu.staged_bytes == 50 * LABEL_BYTES
    assert gpu.registrations <= IN_FLIGHT and not gpu.waits
    assert not any("pin" in thread.name for thread in threading.enumerate())


@pytest.mark.native
@pytest.mark.parametrize("lag", [3, 1000])
def test_a_slab_is_not_reused_under_a_late_copy(gpu, load, lag):
    loader = load(Ramp(60), pin_memory=True)
    for at, (rows, _) in enumerate(loader):
        gpu.copy_later(rows)
        gpu.run(1 if at >= lag else 0)
    assert bool(gpu.waits) == (lag > 8)
    assert all_right(gpu, 60)
    assert pool_bytes(loader) <= most_slabs(loader) * BATCH_BYTES


@pytest.mark.parametrize("workers", [0, 1])
def test_registered_slabs_keep_their_fence_when_pin_memory_is_turned_off(gpu, workers):
    with drop_in(Ramp(30), num_workers=workers, pin_memory=True) as loader:
        held = [rows for rows, _ in loader]
        loader.pin_memory = False
        batches = iter(loader)
        while held:
            gpu.copy_later(held.pop(0))
        assert not any(gpu.is_pinned(rows.fill_(-1)) for rows, _ in batches)
    assert all_right(gpu, 30)


def test_a_fence_outlasts_the_collators_pin_memory(gpu):
    loader = plug_in(Ramp(30), num_workers=1, pin_memory=True)
    held = [rows for rows, _ in loader]
    loader.collate_fn.pin_memory = False
    while held:
        gpu.copy_later(held.pop(0))
    churn(loader)
    assert all_right(gpu, 30)


@pytest.mark.parametrize(("sync_every", "held"), [(1, 1), (10, 1), (25, 1), (20, 20)])
def test_a_warm_loop_pins_and_unpins_nothing(gpu, load, sync_every, held):
    """Batches of 4 MiB, since a pool keeps 32 MiB in any case. Gradient accumulation holds many."""
    kept = []
    for at, (rows, _) in enumerate(loader := load(Ramp(75, 1 << 18), pin_memory=True), 1):
        gpu.copy_later(rows[0, :1])
        kept = [*kept, rows] if at % held else []
        if not at % sync_every:
            gpu.run()
        assert len(gpu.registered) == gpu.registrations
    assert gpu.registrations * 4 * 2**20 <= pool_bytes(loader) <= (most_slabs(loader) + 2 * held) * 4 * 2**20


def test_the_driver_is_not_called_in_the_signal_gate(gpu, monkeypatch):
    class Gate:
        def __enter__(self):
            gpu.is_capturing = True  # so any call is a misuse

        def __exit__(self, *exception):
            gpu.is_capturing = False

    for module in (schedule, round_robin, crew):
        monkeypatch.setattr(module, "gate", Gate())
    monkeypatch.setattr(gpu, "capturing", lambda: False)
    for rows, _ in drop_in(Ramp(20), num_workers=2, pin_memory=True):
        gpu.copy_later(rows)
    assert all_right(gpu, 20) and gpu.registrations


@pytest.mark.parametrize("make", [plug_in, drop_in, functools.partial(drop_in, device="cuda")])
def test_making_a_loader_asks_nothing_of_the_driver(make, monkeypatch):
    """Asking whether there is a GPU starts the driver, after which a forked child cannot use it."""
    asked = []
    for module in (torch.cuda, torch.accelerator):
        monkeypatch.setattr(module, "is_available", lambda: asked.append(True))
    copy.deepcopy(make(Ramp(), pin_memory=True))
    assert not asked


def test_a_copy_that_is_queued_long_after_the_batch_came(gpu, load):
    loader = load(Ramp(), pin_memory=True)
    batches = list(loader)
    while batches:
        gpu.copy_later(batches.pop(0)[0])
    for rows, _ in loader:
        rows.fill_(-1)
    assert all_right(gpu, 8)


def test_a_loader_that_is_dropped_on_an_idle_gpu_unpins(gpu, load):
    loader = load(Ramp(), pin_memory=True)
    for rows, _ in loader:
        gpu.copy_later(rows)
    gpu.run()
    del rows, loader
    assert not gpu.registered
    assert all_right(gpu, 8)


@pytest.mark.parametrize("closes", [False, True])
def test_a_loader_that_ends_on_a_busy_gpu_waits_for_nothing(gpu, load, closes):
    loader = load(Ramp(20), pin_memory=True)
    for rows, _ in loader:
        gpu.copy_later(rows)
    waits, registered = gpu.waits, dict(gpu.registered)
    del rows
    if closes and hasattr(loader, "close"):
        loader.close()
    del loader
    assert gpu.waits == waits and gpu.registered == registered  # Unregistering may wait too.
    assert all_right(gpu, 20)
    for _ in load(Ramp(1), pin_memory=True):
        assert len(gpu.registered) == 1


def test_a_batch_that_outlives_its_loader_is_still_fenced(gpu, load):
    rows = next(iter(load(Ramp(), pin_memory=True)))[0]
    gpu.copy_later(rows)
    del rows
    assert len(list(load(Ramp(), pin_memory=True))) == 8
    assert all_right(gpu, 1)


@pytest.mark.parametrize("allowed", [0, 2])
def test_a_refused_registration_warns_once_and_copies(gpu, load, allowed, caplog):
    gpu.registrations_allowed = allowed
    for rows, _ in load(Ramp(30), pin_memory=True):
        gpu.copy_later(rows)
    assert all_right(gpu, 30)
    assert caplog.text.count("Pinning a slab failed") == 1 and "OUT_OF_MEMORY" in caplog.text


def test_without_a_fence_batches_are_copied(gpu, load, caplog):
    gpu.missing = "the cuda-bindings package is not installed"
    for rows, _ in load(Ramp(), pin_memory=True):
        gpu.copy_later(rows)
    assert all_right(gpu, 8) and not gpu.registrations
    assert caplog.text.count(gpu.missing) == caplog.text.count("`cuda` extra") == 1


def test_an_old_torch_pins_nothing_during_a_graph_capture(gpu, load, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "PINS_IN_A_CAPTURE", False)
    gpu.is_capturing = True
    assert [is_batch(rows, at) for at, (rows, _) in enumerate(load(Ramp(3), pin_memory=True))] == [True] * 3
    gpu.is_capturing = False
    assert not gpu.staged_bytes and caplog.text.count("before torch 2.11") == 1


@pytest.mark.parametrize("start", [0, 5])
def test_no_driver_call_during_a_graph_capture(gpu, load, start, monkeypatch):
    monkeypatch.setattr(cuda, "PINS_IN_A_CAPTURE", True)
    gpu.is_capturing = start == 0
    for at, (rows, _) in enumerate(load(Ramp(30), pin_memory=True)):
        gpu.copy_later(rows)
        gpu.is_capturing = start <= at < 15
    assert all_right(gpu, 30) and gpu.registrations


def test_slabs_that_the_pool_gives_back_are_unpinned(gpu, load):
    for batch in load(Growing(), 1, pin_memory=True):
        assert gpu.in_registered_slab(batch)
        assert sum(gpu.registered.values()) < 160e6


def test_a_functions_tensors_are_pinned(gpu, load):
    def collate(samples):
        return {"rows": torch.stack([torch.from_numpy(row) for row, _ in samples])}

    for batch in load(Ramp(20), collate_fn=collate, pin_memory=True):
        gpu.copy_later(batch["rows"])
    assert all_right(gpu, 20)


@pytest.mark.parametrize("is_a_view", [False, True])
def test_fields_that_share_memory_get_their_own(gpu, load, is_a_view):
    def collate(samples):
        rows, _ = torch.utils.data.default_collate(samples)
        return {"inputs": rows, "labels": [rows[:, 1:] if is_a_view else rows]}

    for batch in load(Ramp(), collate_fn=collate, pin_memory=True):
        assert gpu.is_pinned(batch["labels"][0].fill_(-100))
        gpu.copy_later(batch["inputs"])
    assert all_right(gpu, 8)


def test_torchs_pin_thread_makes_no_driver_call_and_pinned_slabs_stay_fenced(gpu, monkeypatch):
    loader = plug_in(Ramp(30), num_workers=1, pin_memory=True)
    assert sum(1 for _ in loader) == 30
    registrations = gpu.registrations
    pinning.pinner.collect(wait=True)
    monkeypatch.setattr(pinning, "in_pin_thread", lambda: True)
    for rows, _ in loader:
        gpu.copy_later(gpu.pin_copy(rows))
    assert all_right(gpu, 30) and gpu.registrations == registrations


def test_a_finalizer_in_the_middle_of_a_collection_frees_nothing_unfenced(gpu, monkeypatch):
    loader, fence = plug_in(Ramp(), pin_memory=True), gpu.fence
    held = [rows for rows, _ in loader]

    def interrupted_fence():
        monkeypatch.setattr(gpu, "fence", fence)
        pinning.pinner.collect()
        mark = fence()
        gpu.copy_later(held.pop(0))
        return mark

    monkeypatch.setattr(gpu, "fence", interrupted_fence)
    del held[1:]
    for rows in [rows for rows, _ in loader]:
        rows.fill_(-1)
    assert all_right(gpu, 1)


def test_a_forked_child_leaves_the_driver_alone(gpu, load):
    batches = list(load(Ramp(), pin_memory=True))

    def drop():
        batches.clear()
        pinning.pinner.collect(wait=True)

    in_child(drop)
    assert all(gpu.in_registered_slab(rows) and is_batch(rows, at) for at, (rows, _) in enumerate(batches))


class Fatal(Ramp):
    def __init__(self, fuse):
        super().__init__(30)
        self.fuse = fuse

    def __getitem__(self, index):
        if index == 15 * BATCH + 1 and not self.fuse.exists():
            self.fuse.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


def test_a_worker_replaced_after_registration(gpu, tmp_path):
    loader = drop_in(Fatal(tmp_path / "fuse"), num_workers=2, pin_memory=True)
    for rows, _ in loader:
        assert gpu.in_registered_slab(rows)
        gpu.copy_later(rows)
    assert all_right(gpu, 30)
    assert loader.stats()["restarts"] == 1 and loader.stats()["pinned"]


without_a_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has an accelerator")


@without_a_gpu
def test_without_an_accelerator_it_warns_and_goes_on(load):
    with pytest.warns(UserWarning, match="no accelerator is found"):
        batches = list(load(Ramp(2), pin_memory=True))
    assert [is_batch(rows, at) and not rows.is_pinned() for at, (rows, _) in enumerate(batches)] == [True] * 2
