"""The pool holds what is needed and no more, and a shortage is an error."""

import ctypes
import itertools
import multiprocessing.reduction
import os
import resource
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from slabloader.slabs._field import allocate
from slabloader.slabs._pool import Pool
from tests.leaks import resources
from tests.slabs.helpers import (
    BATCH,
    BATCH_BYTES,
    Ramp,
    drop_in,
    in_child,
    in_shared_slab,
    is_batch,
    pool_bytes,
)

CLONE_NEWNS, MS_REC_PRIVATE = 0x20000, 0x44000
IN_FLIGHT = 12  # two workers' prefetch, what they have not yet dropped, and the batches in hand


def count_of(kind):
    return sum(entry.startswith(kind) for entry in resources())


def file_bytes():
    """What the kernel, and not the pool, says that the pools' files hold."""
    paths = [path for path in Path("/proc/self/fd").iterdir() if "slabloader" in os.path.realpath(path)]
    return sum(path.stat().st_blocks * 512 for path in paths)


def refuse(*arguments):
    raise AssertionError("a descriptor was passed")


def test_the_steady_state_allocates_nothing_and_passes_no_descriptor(load, monkeypatch):
    loader = load(Ramp(100), timeout=20 if load.keywords["num_workers"] else 0)
    monkeypatch.setattr(multiprocessing.reduction, "DupFd", refuse)
    places = set()
    for at, (rows, labels) in enumerate(loader):
        assert is_batch(rows, at) and is_batch(labels, at)
        places.add(rows.data_ptr())
    places.update(rows.data_ptr() for rows, _ in loader)
    assert in_shared_slab(rows) == bool(loader.num_workers)
    assert len(places) <= IN_FLIGHT
    assert 0 < pool_bytes(loader) <= IN_FLIGHT * BATCH_BYTES


@pytest.mark.parametrize("label_bytes", [8, 20_000])
def test_keeping_the_labels_keeps_no_images(load, label_bytes):
    image = np.zeros(1 << 18, np.uint8)
    loader = load([(image, np.full(label_bytes, row, np.uint8)) for row in range(60 * BATCH)])
    kept = [labels for _, labels in loader]
    assert all(is_batch(labels, at) for at, labels in enumerate(kept))
    assert pool_bytes(loader) <= IN_FLIGHT * BATCH * image.nbytes + 80 * BATCH * label_bytes * 1.1


def keep_many(loader):
    free = sorted(set(range(1000)) - set(map(int, os.listdir("/proc/self/fd"))))
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(128, free[64]), max(128, free[64])))
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    kept = list(loader)
    assert len(Path("/proc/self/maps").read_text().splitlines()) < maps + 1500
    return kept


def test_keeping_100_000_batches_with_few_descriptors(way):
    def check():
        kept = keep_many(way(range(100_000), 1))
        assert np.array_equal(np.concatenate(kept), np.arange(100_000))

    in_child(check)


def test_keeping_more_batches_than_there_are_leases(way):
    def check():
        loader = way(Ramp(1200, row=4200), num_workers=2)
        kept = keep_many(loader)
        assert all(is_batch(rows, at) for at, (rows, _) in enumerate(kept))
        batches = iter(loader)  # its workers are forked while every lease is in use
        kept.clear()
        assert all(in_shared_slab(next(batches)[0]) for _ in range(4))

    in_child(check)


@pytest.mark.parametrize("persistent", [False, True])
def test_abandoned_epochs_give_their_slabs_back(way, persistent):
    loader = way(Ramp(20), num_workers=2, persistent_workers=persistent)
    for _ in range(8):
        assert is_batch(next(iter(loader))[0], 0)
    assert pool_bytes(loader) <= IN_FLIGHT * BATCH_BYTES


def test_memory_is_flat_over_200_epochs(load):
    loader = load(Ramp(1))
    assert len(list(loader)) == 1
    descriptors = count_of("descriptor")
    for _ in range(200):
        ((rows, _),) = loader
    assert is_batch(rows, 0)
    assert pool_bytes(loader) <= 4 * BATCH_BYTES
    assert count_of("descriptor") == descriptors


class Growing:
    """No batch fits an earlier one's slab. They come to 350 MB, and the largest is 7 MB."""

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return np.broadcast_to(np.uint8(index), (1, 70_000 * (index + 1)))


@pytest.mark.native
def test_memory_is_bounded_when_shapes_keep_changing(load):
    loader, before = load(Growing(), 1), file_bytes()
    for at, batch in enumerate(loader):
        assert batch[0, 0, 0] == batch[0, 0, -1] == at
        assert max(pool_bytes(loader), file_bytes() - before) < 90e6


@pytest.mark.native
def test_spare_slabs_of_other_sizes_make_room_for_a_new_one():
    pool, mib = Pool(True), 1 << 20
    for size in (5, 11, 23):
        held = allocate(pool, (size * mib,), torch.uint8)
        assert pool.total_bytes <= (size + 8) * mib
        del held


def test_a_pinned_pool_keeps_the_slabs_that_were_taken_after_the_last_arrival():
    """Workers that lag take their slabs while the trainer holds a whole step's batches, and takes no more."""
    pool, shape = Pool(True), (5 << 20,)
    pool.pinner = types.SimpleNamespace(note_arrival=id, after_close=int)
    pool.note_batch(*shape)
    held = [allocate(pool, shape, torch.uint8) for _ in range(12)]
    in_child(lambda: [allocate(pool, shape, torch.uint8) for _ in range(4)])
    held.clear()
    assert pool.total_bytes == 16 * shape[0]


@pytest.mark.native
def test_a_dropped_loader_gives_its_memory_back_though_a_child_has_the_file(way):
    loader = way(Ramp(), num_workers=1)
    held = list(loader)[3][0]
    (path,) = [path for path in Path("/proc/self/fd").iterdir() if "slabloader" in os.path.realpath(path)]
    with open(path) as file:
        full = os.fstat(file.fileno()).st_blocks * 512
        del loader
        assert os.fstat(file.fileno()).st_blocks * 512 <= full - 7 * BATCH_BYTES
        assert is_batch(held, 3)
        del held
        assert os.fstat(file.fileno()).st_blocks * 512 < BATCH_BYTES


def shrink_dev_shm():
    libc = ctypes.CDLL(None)
    assert not libc.unshare(CLONE_NEWNS)
    assert not libc.mount(None, b"/", None, MS_REC_PRIVATE, None)
    assert not libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=16m")


def stacks_by_itself(samples):
    return torch.utils.data.default_collate(samples)


@pytest.mark.parametrize("collate", ["ours", "fallback", "function"])
def test_100_mb_batches_with_a_16_mb_dev_shm(way, collate):
    try:
        in_child(shrink_dev_shm)
    except AssertionError:
        pytest.skip("a mount namespace cannot be made here")

    def check():
        shrink_dev_shm()
        samples = [np.full(6_250_000, row, np.float32) for row in range(BATCH)]
        if collate == "fallback":
            samples[-1] = samples[-1].astype(np.uint8)
        function = stacks_by_itself if collate == "function" else None
        (batch,) = way(samples, num_workers=1, collate_fn=function, timeout=60)
        assert batch.nbytes == 100_000_000 and is_batch(batch[:, ::1000], 0)

    in_child(check)


@pytest.mark.native
def test_a_batch_that_cannot_fit_is_a_memory_error_with_the_numbers(load):
    huge, small = torch.zeros(1).expand(1 << 40), torch.ones(20_000)
    batches = iter(load([huge] * BATCH + [small] * BATCH))
    with pytest.raises(MemoryError, match=r"needs 16(\.0+)? ?TiB.* of memory is available"):
        next(batches)
    assert [batch.sum() for batch in batches] == [BATCH * 20_000]
    if hasattr(batches, "_shutdown_workers"):
        batches._shutdown_workers()  # torch's iterator takes 10 s over it when the garbage collector asks


@pytest.mark.parametrize(("batches", "row"), [(1, 1 << 19), (12, 1 << 16)])
def test_batches_past_the_file_size_limit_still_arrive(way, batches, row):
    def check():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20))
        kept = list(way(Ramp(batches, row), num_workers=1))
        assert len(kept) == batches and all(is_batch(rows, at) for at, (rows, _) in enumerate(kept))

    in_child(check)


def test_epochs_that_are_held_whole_fit_the_file_size_limit_again_and_again(way):
    def check():
        resource.setrlimit(resource.RLIMIT_FSIZE, (80 << 20, 80 << 20))
        loader = way(Ramp(64, row=1 << 16), num_workers=2, persistent_workers=True)
        for _ in range(3):
            assert all(is_batch(rows, at) for at, (rows, _) in enumerate(list(loader)))

    in_child(check)


def test_prefetch_memory_is_kept():
    loader = drop_in(Ramp(30), num_workers=2, prefetch_factor=8, prefetch_memory=2 * BATCH_BYTES)
    assert all(is_batch(rows, at) for at, (rows, _) in enumerate(loader))
    assert pool_bytes(loader) <= 6 * BATCH_BYTES


@pytest.mark.native
def test_a_few_batches_that_are_held_together_reuse_their_slabs_and_many_go_back():
    loader = drop_in([np.broadcast_to(np.uint8(0), 4 << 20)] * 16, 1)
    batches, mappings = iter(loader), []
    for _ in range(4):
        step = list(itertools.islice(batches, 4))
        mappings += [each.untyped_storage().slab_field.lease.mapping for each in step]
        step.clear()
    assert len(set(mappings)) == 4
    count = len(list(loader))
    assert count == 16 and pool_bytes(loader) <= 11 * (4 << 20)
