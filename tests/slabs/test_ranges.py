"""The pool reuses the ranges of its file, and no two live slabs ever share a byte."""

import mmap
import os
import pickle
import random
import resource
import signal

import pytest
import torch

from slabloader.slabs._field import allocate, received
from slabloader.slabs._pool import Pool
from tests.leaks import wait_until
from tests.slabs.helpers import forked, in_child

pytestmark = pytest.mark.native

MIB = 1 << 20


def filled(pool, size, value):
    field = allocate(pool, (size,), torch.uint8)
    field.array()[:] = value
    return field


def holds(field, value):
    return bool((field.array() == value).all())


def sent_by_a_worker(pool, size, value):
    """The arguments for `received`, from a process that has ended since."""
    with mmap.mmap(-1, 1024) as message:
        in_child(lambda: message.write(pickle.dumps(filled(pool, size, value).travel(pool))))
        return pickle.loads(message)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def test_free_ranges_join_and_split_around_a_held_slab():
    def check():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        limit_files(10 * MIB)
        pool = Pool(True)
        held = filled(pool, MIB, 255)
        for count in (8, 1, 32, 2, 16, 1):
            fields = [filled(pool, 8 * MIB // count, value) for value in range(count)]
            assert all(map(holds, fields, range(count))) and holds(held, 255)
            assert all(field.lease for field in fields) and filled(pool, MIB, 0).lease is None
            fields.clear()

    in_child(check)


def test_a_limit_too_small_for_any_pool_is_named():
    def check():
        limit_files(4096)
        with pytest.raises(OSError, match=r"file size limit of 4.*ulimit -f"):
            Pool(True)

    in_child(check)


def test_a_cached_mapping_is_not_taken_for_the_next_slab_at_its_index_and_offset():
    def check():
        limit_files(5 * MIB)
        pool = Pool(True)
        old = filled(pool, MIB, 1).lease.mapping
        field = received(*sent_by_a_worker(pool, 4 * MIB, 2))
        assert field.lease.mapping.size == 4 * MIB
        assert old.retired and holds(field, 2)  # being retired is what unpins it

    in_child(check)


def test_a_range_that_a_forked_child_can_read_is_not_reused():
    def check():
        limit_files(5 * MIB)
        pool = Pool(True)
        fields = [filled(pool, MIB, 1)]

        def still_right():
            assert holds(fields[0], 1)

        with forked(still_right):
            fields.clear()
            assert filled(pool, 4 * MIB, 2).lease is None
        assert filled(pool, 4 * MIB, 2).lease is not None

    in_child(check)


def test_writers_that_race_for_ranges_and_are_killed_at_any_moment():
    pool, rounds = Pool(True), memoryview(mmap.mmap(-1, 8 * 256)).cast("Q")
    held = [filled(pool, 70_000, 255) for _ in range(200)]  # these make the search for a range long

    def write_until_killed(value):
        limit_files(os.fstat(pool.handle[0]).st_size)
        sizes, fields = random.Random(value), []
        while True:
            fields.append(filled(pool, sizes.randrange(70_000, 400_000), value))
            if fields[-1].lease is None:  # the file is full
                assert all(holds(field, value) for field in fields)
                fields.clear()
                # This gives back every spare slab, so the next ones are new.
                assert allocate(pool, (64 * MIB,), torch.uint8).lease is None
                rounds[value] += 1

    def start(value):
        if not (pid := os.fork()):
            try:
                write_until_killed(value)
            finally:
                rounds[value] = 1 << 32
                os._exit(1)
        return pid

    os.ftruncate(pool.handle[0], os.fstat(pool.handle[0]).st_size + 3 * MIB)
    for values in ((1, 2, 3), (4, 5, 6), (7, 8, 9)):
        pids = list(map(start, values))
        try:
            assert wait_until(lambda values=values: all(rounds[value] >= 20 for value in values))
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            statuses = [os.waitpid(pid, 0)[1] for pid in pids]
        assert statuses == [signal.SIGKILL] * 3 and max(rounds) < 1 << 32
        pool.reclaim_from_dead(())
        assert all(holds(field, 255) for field in held) and not pool.bytes_in_flight


def test_a_late_message_cannot_claim_a_slab_that_has_been_reused():
    pool = Pool(True)
    late = sent_by_a_worker(pool, MIB, 1)
    pool.reclaim_from_dead(())
    current = sent_by_a_worker(pool, MIB, 2)
    with pytest.raises(RuntimeError, match="taken back"):
        received(*late)
    assert holds(received(*current), 2) and pool.total_bytes == MIB
