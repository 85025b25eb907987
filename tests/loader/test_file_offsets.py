"""Each worker has its own offset in the read-only files that it inherits, whoever holds them."""

import fcntl
import itertools
import multiprocessing
import os
import signal
import time
import zipfile

import numpy as np
import pytest

import slabloader
from slabwatch.workers import WorkerGroup
from tests.checks.helpers import Rows, Stream
from tests.supervisor import targets
from tests.supervisor.groups import ask, await_events

WIDTH = 3000  # so that records straddle buffers
EXPECTED = list(range(Rows.length))


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "records").write_bytes(b"".join(b"%02999d\n" % index for index in EXPECTED))
    return path


def load(dataset, **options):
    return list(slabloader.DataLoader(dataset, None, num_workers=2, **options))


def seek_and_read(rows, index):
    rows.file.seek(index * WIDTH)
    time.sleep(0.001)
    return int(rows.file.read(WIDTH))


@pytest.mark.parametrize("buffering", [-1, 0])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_records_are_right_for_the_workers_and_for_the_trainer(path, buffering, is_deleted):
    with open(path, "rb", buffering) as file:
        if is_deleted:
            path.unlink()
        rows = Rows(seek_and_read, file=file, epoch=multiprocessing.Value("i"))
        assert rows[1] == 1
        for index, record in enumerate(slabloader.DataLoader(rows, None, num_workers=2)):
            assert record == index and rows[31 - index] == 31 - index


def test_a_stream_goes_on_from_its_buffer_in_every_worker_and_epoch(path):
    def lines(stream, worker, workers):
        return map(int, itertools.islice(stream.file, worker, None, workers))

    with open(path) as file:
        file.readline()
        assert [load(Stream(lines, file=file)) for _ in range(2)] == [EXPECTED[1:]] * 2
        assert int(file.readline()) == 1


def test_a_replacement_starts_where_the_first_worker_did(path):
    with open(path, "rb", 0) as file:
        file.seek(WIDTH)
        group = WorkerGroup(targets.serve, 1, start_method="fork", title="test")
        file.seek(9 * WIDTH)
        for _ in range(2):
            assert ask(group, 0, f"int(os.read({file.fileno()}, {WIDTH}))") == 1
            assert ask(group, 0, f"os.get_inheritable({file.fileno()})") is False
            os.kill(group.pids()[0], signal.SIGKILL)
            await_events(group)
            group.restart(0)
        group.close()


def test_workers_that_take_records_in_turn_under_a_lock_still_get_each_once(path):
    def next_record(rows, index):
        with rows.lock:
            return int(rows.file.read(WIDTH))

    with open(path, "rb", 0) as file:
        assert sorted(load(Rows(next_record, file=file, lock=multiprocessing.Lock()))) == EXPECTED


def test_workers_that_only_read_on_in_an_unbuffered_file_get_each_record_once_as_under_torch(path):
    with open(path, "rb", 0) as file:
        assert sorted(load(Rows(lambda rows, index: int(rows.file.read(WIDTH)), file=file))) == EXPECTED


def test_a_managers_lock_keeps_a_file_shared_across_a_seek(path):
    def next_record(rows, index):
        with rows.lock:
            rows.file.seek(0, os.SEEK_CUR)
            return int(rows.file.read(WIDTH))

    with open(path, "rb", 0) as file, multiprocessing.get_context("fork").Manager() as manager:
        assert sorted(load(Rows(next_record, file=file, lock=manager.Lock()))) == EXPECTED


def test_a_lone_worker_reads_an_unbuffered_file_on_from_epoch_to_epoch(path):
    with open(path, "rb", 0) as file:
        rows = Rows(lambda rows, index: int(rows.file.read(WIDTH)), file=file)
        loader = slabloader.DataLoader(rows, None, sampler=range(4), num_workers=1)
        assert [*loader, *loader, rows[0]] == EXPECTED[:9]


def test_workers_still_write_one_after_the_other(path):
    with open(path, "w+b", 0) as file:
        load(Rows(lambda rows, index: rows.file.write(b"%d\n" % index), file=file))
    assert sorted(map(int, path.read_text().split())) == EXPECTED


def test_a_file_lock_of_the_trainers_is_still_the_workers_too(path):
    def lock(rows, index):
        fcntl.flock(rows.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return index

    with open(path, "rb") as file:
        assert lock(rows := Rows(lock, file=file), 0) == 0
        assert load(rows) == EXPECTED


def test_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "archive", "w") as archive:
        for index in EXPECTED:
            archive.writestr(str(index), b"%020000d" % 0 + bytes([index]))
    with zipfile.ZipFile(tmp_path / "archive") as archive:
        assert load(Rows(lambda rows, index: rows.archive.read(str(index))[-1], archive=archive)) == EXPECTED


def test_a_sound_file(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(tmp_path / "sound.wav", np.repeat(np.int16(EXPECTED), WIDTH), 8000)

    def clip(rows, index):
        rows.sound.seek(index * WIDTH)
        time.sleep(0.001)
        return np.unique(rows.sound.read(WIDTH, "int16")).tolist()

    with soundfile.SoundFile(tmp_path / "sound.wav") as sound:
        assert load(Rows(clip, sound=sound)) == [[index] for index in EXPECTED]


def test_a_video(tmp_path):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "video.avi", "w") as video:
        stream = video.add_stream("rawvideo", 1, width=256, height=256, pix_fmt="gray")
        for index in EXPECTED:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((256, 256), index, np.uint8), "gray")))

    def frames(stream, worker, workers):
        for packet in itertools.islice(stream.video.demux(), worker, len(EXPECTED), workers):
            time.sleep(0.001)
            yield sorted(set(bytes(packet)))

    with av.open(tmp_path / "video.avi") as video:
        assert load(Stream(frames, video=video)) == [[index] for index in EXPECTED]
