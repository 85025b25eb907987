"""A writable file that workers read through one offset, and the ways to hold one that are right."""

import contextlib
import fcntl
import itertools
import mmap
import multiprocessing
import os
import threading
import zipfile

import numpy as np
import pytest
from torch.utils.data import get_worker_info

import slabloader
from tests.checks.helpers import Rows, Stream, in_each_worker

WIDTH = 10_000  # more than a buffer


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "records").write_bytes(b"".join(b"%09999d\n" % index for index in range(200)))
    return path


def seek_and_read(rows, index):
    rows.file.seek(index * WIDTH)
    return len(rows.file.read(WIDTH))


def from_file(rows, index):
    rows.file.seek(index * WIDTH)
    with contextlib.suppress(OSError, ValueError):  # NumPy may notice that the offset moves
        np.fromfile(rows.file, np.uint8, 8)
    return index


@pytest.mark.parametrize("read", [seek_and_read, from_file])
@pytest.mark.parametrize("buffering", [-1, 0])
def test_a_shared_offset_is_named_with_its_line(warnings_of, path, buffering, read):
    with open(path, "r+b", buffering) as file:
        (warning,) = warnings_of(Rows(read, file=file))
    assert f"dataset.file ({file.name!r})" in warning and "os.pread" in warning
    assert any(f"{__file__}:{read.__code__.co_firstlineno + line} " in warning for line in (1, 2, 3))


def test_the_lines_of_a_shared_text_file(warnings_of, path):
    def lines(stream, worker, workers):
        return map(len, itertools.islice(stream.file, 20))

    with open(path, "r+") as file:
        (warning,) = warnings_of(Stream(lines, file=file))
    assert "one offset in dataset.file (" in warning


def test_an_archive_that_a_library_keeps_open(warnings_of, tmp_path):
    def member(rows, index):
        with contextlib.suppress(Exception):  # its checksums often notice
            rows.archive.read(str(index))
        return index

    with zipfile.ZipFile(tmp_path / "archive", "w") as archive:
        for index in range(32):
            archive.writestr(str(index), bytes(WIDTH))
    with zipfile.ZipFile(tmp_path / "archive", "a") as archive:
        (warning,) = warnings_of(Rows(member, archive=archive))
    assert "dataset.archive.fp" in warning and __file__ in warning


def by_pread(rows, index):
    return len(os.pread(rows.file.fileno(), WIDTH, index * WIDTH))


def by_mmap(rows, index):
    with mmap.mmap(rows.file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
        return memory[index * WIDTH] + int(np.memmap(rows.file, mode="r")[index])


def on_first_use(rows, index):
    if rows.pid != os.getpid():
        rows.pid = os.getpid()
        reopen(rows, None)
    return seek_and_read(rows, index)


def under_a_lock(rows, index):
    with rows.lock:
        return seek_and_read(rows, index)


def under_a_file_lock(rows, index):
    fcntl.lockf(rows.file, fcntl.LOCK_EX)
    try:
        return seek_and_read(rows, index)
    finally:
        fcntl.lockf(rows.file, fcntl.LOCK_UN)


def in_one_worker(rows, index):
    return 0 if get_worker_info().id else seek_and_read(rows, index)


def in_turn(rows, index):
    return len(rows.file.read(WIDTH))


@pytest.mark.parametrize(
    "read", [by_pread, by_mmap, on_first_use, under_a_lock, under_a_file_lock, in_one_worker, in_turn]
)
def test_right_ways_to_use_an_inherited_file(warnings_of, path, read):
    with open(path, "r+b", 0) as file:
        assert warnings_of(Rows(read, file=file, pid=os.getpid(), lock=multiprocessing.Lock())) == []


def test_under_a_managers_lock(warnings_of, path):
    with open(path, "rb", 0) as file, multiprocessing.get_context("fork").Manager() as manager:
        assert warnings_of(Rows(under_a_lock, file=file, lock=manager.Lock()), epochs=1) == []


def test_a_file_that_is_left_shared_for_a_lock_that_nobody_takes(warnings_of, path):
    with open(path, "rb", 0) as file:
        assert len(warnings_of(Rows(seek_and_read, file=file, lock=multiprocessing.Lock()), epochs=1)) == 1


def test_a_read_only_file_needs_no_warning(warnings_of, path):
    with open(path, "rb") as file:
        assert warnings_of(Rows(seek_and_read, file=file), epochs=1) == []


def test_a_threads_lock_keeps_no_worker_out(warnings_of, path):
    with open(path, "r+b", 0) as file:
        assert len(warnings_of(Rows(under_a_lock, file=file, lock=threading.Lock()), epochs=1)) == 1


def reopen(rows, info):
    rows.file.close()  # so the new one gets the same descriptor
    rows.file = open(rows.file.name, "rb")  # noqa: SIM115


def reopen_underneath(rows, info):
    os.dup2(os.open(rows.file.name, os.O_RDONLY), rows.file.fileno())


def pick_own(rows, info):
    rows.file = [rows.file, rows.other][info.id]


@pytest.mark.parametrize("change", [reopen, reopen_underneath, pick_own])
def test_each_worker_with_a_file_of_its_own(warnings_of, path, change):
    with open(path, "r+b") as file, open(path, "r+b") as other:
        rows = Rows(seek_and_read, file=file, other=other)
        assert warnings_of(rows, worker_init_fn=in_each_worker(change)) == []


def test_a_file_that_only_the_trainer_reads_and_a_log(said, path, tmp_path):
    def logged(rows, index):
        print(index, file=rows.log, flush=True)
        return by_pread(rows, index)

    with open(path, "r+b") as file, open(tmp_path / "log", "a+") as log:
        rows = Rows(logged, file=file, log=log)
        for step, _ in enumerate(slabloader.DataLoader(rows, 2, num_workers=2)):
            assert seek_and_read(rows, step) == WIDTH
    assert said() == []
