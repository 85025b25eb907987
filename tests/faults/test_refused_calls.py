"""What sandboxes lack. Here a seccomp filter has the kernel refuse it; `make test-gvisor` needs none."""

import ctypes
import errno
import mmap
import os
import platform
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from slabloader import DataLoader
from slabwatch.workers import WorkerGroup
from tests.faults.helpers import FORK
from tests.leaks import wait_until
from tests.slabs.helpers import BATCH_BYTES, Ramp, churn, drop_in, in_child, is_batch, pool_bytes
from tests.supervisor import targets
from tests.supervisor.groups import ask, await_events
from tests.supervisor.programs import running

NUMBERS = {"x86_64": (285, 28, 72, 157), "aarch64": (47, 233, 25, 167)}
FALLOCATE, MADVISE, FCNTL, PRCTL = NUMBERS[platform.machine()]
HOLES = [(FALLOCATE, 1, 3), (MADVISE, 2, mmap.MADV_REMOVE)]  # the call, an argument's position, its value
OPEN_FILE_LOCKS = [(FCNTL, 1, 36), (FCNTL, 1, 37)]
SUBREAPERS = [(PRCTL, 0, 36)]


def refuse(calls):
    """From now on, in this process and all that it starts."""
    load, skip_unless, answer = 0x20, 0x15, 0x06
    program = []
    for number, position, value in calls:
        program += [(load, 0, 0, 0), (skip_unless, 0, 3, number)]
        program += [(load, 0, 0, 16 + 8 * position), (skip_unless, 0, 1, value)]
        program.append((answer, 0, 0, 0x50000 | errno.EOPNOTSUPP))
    program.append((answer, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    prctl, no_new_privileges, seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert not prctl(no_new_privileges, *map(ctypes.c_long, (1, 0, 0, 0)))
    assert not prctl(seccomp, ctypes.c_long(2), struct.pack("HP", len(program), ctypes.addressof(code)))


def trim(loader):
    for pool in loader._runtime._pools.values():
        pool.trim()


def pool_file():
    (path,) = [path for path in Path("/proc/self/fd").iterdir() if "slabloader" in os.path.realpath(path)]
    return path


@pytest.mark.native
def test_without_open_file_locks_a_forks_batch_stays_as_long_as_the_fork_and_no_longer():
    def check():
        refuse(OPEN_FILE_LOCKS)
        loader, go = drop_in(Ramp(2), num_workers=1), FORK.Event()
        held = [rows for rows, _ in loader]
        reader = FORK.Process(target=lambda: go.wait() and os._exit(not is_batch(held[1], 1)))
        reader.start()
        address = held[1].data_ptr()
        held.clear()
        for _ in range(8):  # each epoch's workers are forked while a batch is held
            for rows, _ in loader:
                assert rows.fill_(-1).data_ptr() != address
        assert pool_bytes(loader) <= 7 * BATCH_BYTES
        go.set()
        reader.join()
        assert reader.exitcode == 0
        churn(loader)
        del rows
        trim(loader)
        assert pool_bytes(loader) == 0

    in_child(check)


class Waves:
    """Batches that grow and shrink, so that the file is cut off while workers extend it."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return np.broadcast_to(np.uint8(index), int(100_000 * 1.7 ** (index % 10)))


@pytest.mark.native
def test_without_holes_the_pool_counts_what_it_keeps_and_gives_back_the_files_end():
    def check():
        refuse(HOLES)
        loader = drop_in(Waves(), 1, num_workers=2)
        batches = list(loader)
        with open(pool_file()) as file:
            full = os.fstat(file.fileno()).st_blocks * 512
            del batches[1:-1]
            trim(loader)
            assert full / 2 < pool_bytes(loader) <= os.fstat(file.fileno()).st_blocks * 512
            del batches[1]
            trim(loader)
            assert pool_bytes(loader) < full / 10
            for index, batch in enumerate(loader):
                trim(loader)
                assert batch.numpy().min() == batch.numpy().max() == index
            del batch
            loader.close()
            assert os.fstat(file.fileno()).st_blocks * 512 < full / 10
        assert not batches[0].any()

    in_child(check)


def test_without_subreapers_a_dead_workers_daemons_end_and_a_living_ones_stay(tmp_path):
    def check():
        refuse(SUBREAPERS)
        group = WorkerGroup(targets.serve, 2, start_method="fork", title="test")
        doomed, spared = (ask(group, index, "start_daemons()") for index in range(2))
        os.kill(ask(group, 0, "os.getpid()"), signal.SIGKILL)
        await_events(group)
        assert not any(map(running, doomed)) and all(map(running, spared))
        group.close()
        assert all(map(running, spared))
        (tmp_path / "spared").write_text(" ".join(map(str, spared)))

    in_child(check)
    assert wait_until(lambda: not any(running(int(pid)) for pid in (tmp_path / "spared").read_text().split()))


def test_without_subreapers_a_jobs_daemon_ends_with_it(tmp_path):
    def check():
        refuse(SUBREAPERS)
        program = "setsid sleep 60 >&- & echo $!"
        job = [sys.executable, "-m", "slabwatch", "run", "--grace", "0.1", "--", "sh", "-c", program]
        environment = {**os.environ, "SLABWATCH_DIR": str(tmp_path)}
        assert not running(int(subprocess.check_output(job, env=environment)))

    in_child(check)


def test_without_subreapers_the_program_below_a_wrapper_script_gets_its_grace(tmp_path):
    def check():
        refuse(SUBREAPERS)
        # It signals the wrapper itself, and saves for longer than leftovers get.
        program = "trap 'sleep 0.7; echo saved; exit' TERM; kill $PPID; sleep 60 >&- & wait"
        job = [sys.executable, "-m", "slabwatch", "run", "--", "sh", "-c", 'sh -c "$0"; echo never', program]
        environment = {**os.environ, "SLABWATCH_DIR": str(tmp_path)}
        assert subprocess.run(job, env=environment, stdout=subprocess.PIPE, timeout=20).stdout == b"saved\n"

    in_child(check)


def test_what_a_worker_shares_with_the_trainer_is_not_its_own():
    dataset = np.ones((8, 20_000_000), np.uint8)[:, :4]
    loader = DataLoader(dataset, 2, num_workers=1, worker_memory_limit="100 MB")
    assert len(list(loader)) == 4
    assert loader.stats()["restarts"] == 0
