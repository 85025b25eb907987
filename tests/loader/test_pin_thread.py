"""Pinning by a copy, beside torch's own loader. Both run torch's pinning, on a simulated GPU."""

import collections
import concurrent.futures
import contextlib
import gc
import re
import signal
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch

import slabloader
from tests.leaks import wait_until
from tests.slabs.conftest import driven_by
from tests.slabs.helpers import BATCH, Ramp, churn, drop_in, in_child, is_batch, pool_bytes
from tests.slabs.simulated_gpu import SimulatedGpu
from tests.slabs.test_device import let_the_workers_finish
from tests.slabs.test_pinning import all_right


@pytest.fixture
def gpu(monkeypatch):
    with driven_by(SimulatedGpu(), monkeypatch) as gpu:
        gpu.install(monkeypatch)
        yield gpu
        slabloader.uninstall()
    assert not gpu.misuses and not gpu.registered


def stock(dataset, **options):
    slabloader.uninstall()
    return torch.utils.data.DataLoader(dataset, BATCH, pin_memory=True, **options)


def installed(dataset, pin=None, **options):
    slabloader.install(pin=pin)
    return torch.utils.data.DataLoader(dataset, BATCH, pin_memory=True, **options)


def in_place(dataset, **options):
    return drop_in(dataset, pin_memory=True, **options)


def pin_threads():
    return [thread for thread in threading.enumerate() if thread.name == "slabloader pin"]


@pytest.mark.parametrize("workers", [0, 2])
def test_install_copies_where_torch_does_and_on_its_device(gpu, workers):
    def epoch(make):
        gpu.staged_on.clear()
        for rows, _ in make(Ramp(), num_workers=workers):
            gpu.copy_later(rows)
        return [(thread is threading.main_thread(), device) for thread, device in gpu.staged_on]

    gpu.use_device(3)
    assert epoch(installed) == [(not workers, 3)] * 16 and all_right(gpu, 8)
    assert epoch(stock) == [(not workers, 3)] * 16
    assert not gpu.registrations and not pin_threads()


def test_install_pins_in_place_when_asked(gpu):
    assert all(gpu.in_registered_slab(rows) for rows, _ in installed(Ramp(), "in-place", num_workers=1))


def test_batches_are_copied_while_the_step_runs(gpu):
    batches = iter(installed(Ramp(), num_workers=2))
    let_the_workers_finish(batches)
    next(batches)
    assert wait_until(lambda: len(gpu.staged_on) >= 6)


Pair = collections.namedtuple("Pair", "first second")


class Shifted:
    def __init__(self, rows):
        self.rows = rows

    def pin_memory(self):
        return {"inputs": self.rows[:, :-1].pin_memory(), "labels": self.rows[:, 1:].pin_memory()}


SHARING = {
    "twice": lambda rows: {"inputs": rows, "labels": rows},
    "views": lambda rows: collections.OrderedDict(inputs=rows[:, :-1], labels=rows[:, 1:]),
    "one list twice": lambda rows: dict.fromkeys(("inputs", "labels"), Pair(rows, "text")),
    "own method": Shifted,
}


@pytest.mark.parametrize("share", SHARING.values(), ids=SHARING)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [installed, in_place])
def test_each_field_gets_its_own_memory(gpu, make, workers, share):
    """The first batches share nothing, so that the later ones lie in slabs that are pinned already."""

    def collate(samples):
        rows = torch.utils.data.default_collate(samples)[0]
        return share(rows) if rows[0, 0] >= 5 * BATCH else {"inputs": rows, "labels": torch.ones(1)}

    def epoch(make):
        for batch in make(Ramp(10), num_workers=workers, collate_fn=collate):
            inputs, labels = (each[0] if isinstance(each, Pair) else each for each in batch.values())
            labels.fill_(-100)
            assert gpu.is_pinned(labels) and (gpu.is_pinned(inputs) or not inputs.is_contiguous())
            yield type(batch), type(batch["inputs"]), inputs.sum(1).tolist()

    assert list(epoch(make)) == list(epoch(stock))
    assert bool(gpu.registrations) == (make is in_place and workers > 0)


def test_fields_that_a_transform_shares_get_their_own_memory_without_workers(gpu):
    def share(batch):
        return batch[0], batch[0] if batch[1][0] else torch.ones(1)

    for at, (rows, labels) in enumerate(in_place(Ramp(4), batch_transform=share)):
        labels.fill_(-100)
        assert is_batch(rows, at) and gpu.is_pinned(rows) and gpu.is_pinned(labels)
    assert gpu.registrations


class Refuses:
    def __init__(self, samples):
        self.first = samples[0][1]

    def pin_memory(self):
        if self.first == BATCH:
            raise KeyError("no room")
        return self.first


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_is_torchs_and_the_next_batch_follows(gpu, workers):
    def epoch(make):
        batches = iter(make(Ramp(3), num_workers=workers, collate_fn=Refuses))
        first = next(batches)
        with pytest.raises(KeyError) as caught:
            next(batches)
        lines = str(caught.value).splitlines()
        return first, lines[0], lines[-1], list(batches)

    assert epoch(installed) == epoch(stock)


class Stuck:
    released, masks = threading.Event(), []

    def __init__(self, samples):
        self.first = samples[0][1]

    def pin_memory(self):
        self.masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        self.released.wait()
        return self.first


@pytest.fixture
def stuck():
    Stuck.released.clear()
    yield Stuck
    Stuck.released.set()
    Stuck.masks.clear()


def test_the_timeout_covers_the_copy_and_loses_no_batch(gpu, stuck):
    batches = iter(installed(Ramp(2), num_workers=1, collate_fn=stuck, timeout=0.05))
    while not stuck.masks:
        with pytest.raises(RuntimeError, match=re.escape("timed out after 0.05 seconds")):
            next(batches)
    stuck.released.set()
    got = []
    while len(got) < 2:
        with contextlib.suppress(RuntimeError):
            got.append(next(batches))
    assert got == [0, BATCH] and {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1} <= stuck.masks[0]


def test_a_loader_that_is_dropped_in_a_copy_goes_at_once(gpu, stuck):
    batches = iter(loader := installed(Ramp(), num_workers=1, collate_fn=stuck, timeout=0.05))
    while not stuck.masks:
        with pytest.raises(RuntimeError, match="timed out"):
            next(batches)
    gone = weakref.ref(loader), weakref.ref(batches)
    del loader, batches
    gc.collect()
    assert [each() for each in gone] == [None, None]
    stuck.released.set()
    assert wait_until(lambda: not pin_threads()) and len(stuck.masks) == 1


def test_the_thread_ends_with_close_and_starts_again(gpu):
    gpu.missing = "the driver is old"
    loader = in_place(Ramp(), num_workers=1, persistent_workers=True)
    for _ in range(2):
        batches = iter(loader)
        assert [is_batch(next(batches)[0], at) for at in range(3)] == [True] * 3 and len(pin_threads()) == 1
        loader.close()
        assert not pin_threads()
    assert sum(thread is threading.main_thread() for thread, _ in gpu.staged_on) == 2  # the first batch


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_pins_on_a_thread_of_its_own(gpu):
    batches = iter(loader := installed(Ramp(), num_workers=1))
    next(batches)

    def epoch():
        found = [is_batch(rows, at) and gpu.is_pinned(rows) for at, (rows, _) in enumerate(loader)]
        assert found == [True] * 8

    in_child(epoch)
    assert [is_batch(rows, at) for at, (rows, _) in enumerate(batches, 1)] == [True] * 7


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_prefetch_thread_puts_up_no_fence(gpu, workers, is_warm):
    """The simulated GPU notes each call from another thread as a misuse."""

    def epoch():
        for rows, _ in loader:
            gpu.copy_later(rows)

    with in_place(Ramp(40), num_workers=workers) as loader, concurrent.futures.ThreadPoolExecutor(1) as other:
        if is_warm:
            churn(loader)
        registrations = gpu.registrations
        other.submit(epoch).result()
        assert gpu.registrations == registrations and pool_bytes(loader) < 12 * 2**17
        churn(loader)
        assert all_right(gpu, 40) and gpu.registrations


def test_a_discarded_batch_is_not_delivered_from_its_pinned_copy(gpu):
    gpu.missing, data = "the driver is old", torch.zeros(40, 8192).share_memory_()
    with in_place(data, num_workers=2, seeding="sample") as loader:
        batches = iter(loader)
        let_the_workers_finish(batches)
        next(batches)
        data += 1
        loader.discard_prefetched()
        assert [float(rows.min()) for rows in batches] == [1] * 9


@pytest.mark.parametrize("accelerator", [None, torch.device("mps")])
def test_the_warning_without_pinned_memory_is_torchs(monkeypatch, accelerator):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: accelerator is not None)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: accelerator)

    def said(make):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert len(list(make(Ramp(1)))) == 1
        return [(each.category, str(each.message)) for each in caught]

    assert said(installed) == said(stock) != []


EXITS_IN_A_COPY = """
import threading, torch, slabloader
from slabloader.slabs import cuda
from tests.slabs.simulated_gpu import SimulatedGpu

def pin_copy(batch):
    if batch:
        copying.set()
        for _ in range(200):
            torch.ones(1 << 18).clone()
        print("copied")
    return batch

cuda.driver, copying = SimulatedGpu(), threading.Event()
cuda.driver.pin_copy = pin_copy
slabloader.install()
batches = iter(torch.utils.data.DataLoader(range(2), num_workers=1, pin_memory=True))
while len(batches._executor.answered(2)) < 2:
    pass
next(batches)
copying.wait()
"""


def test_python_exits_only_after_the_copy_in_hand():
    done = subprocess.run(
        [sys.executable, "-c", EXITS_IN_A_COPY], capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stdout) == (0, "copied\n"), done.stderr
