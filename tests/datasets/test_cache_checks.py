"""Comparing samples is thorough, and leaves no trace in the trainer."""

import multiprocessing
import os
import time

import pytest

from slabloader.datasets import SharedCache, comparison, read_through
from tests.datasets.test_cache_identity import Computed, filled


class Lazy:
    file = None

    def __init__(self, path):
        self.path = path
        path.write_bytes(bytes(range(200)))

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.file = self.file or self.path.open("rb", buffering=0)
        self.file.seek(index)
        return self.file.read(1)[0]

    def __del__(self):
        if self.file:
            self.file.close()


def test_joining_filling_and_hits_open_no_file_in_the_trainer(key, tmp_path, caplog):
    with SharedCache(Lazy(tmp_path / "data"), key=key) as first:
        first[0]
        second = SharedCache(Lazy(tmp_path / "data"), key=key)
        second.dataset.epoch = 1
        assert list(second.fill(2, progress=False)) == list(range(200))
        assert second.dataset.file is None and not caplog.records


def test_a_file_that_is_open_keeps_its_place(key, tmp_path):
    (dataset := Lazy(tmp_path / "data"))[150]
    with filled(Lazy(tmp_path / "data"), key=key):
        SharedCache(dataset, key=key)
    assert dataset.file.tell() == 151


@pytest.mark.parametrize("differing", [range(100, 300), range(299, 300), range(140, 146)])
def test_a_late_difference_is_refused_at_once(differing, key):
    with filled(Computed(abs, 300), key=key), pytest.raises(ValueError, match="different dataset"):
        SharedCache(Computed(lambda index: -1 if index in differing else index, 300), key=key)


def test_a_daemonic_process_is_refused_too(key):
    def join():
        with pytest.raises(ValueError, match="different dataset"):
            SharedCache(Computed(str), key=key)

    with filled(Computed(abs), key=key):
        process = multiprocessing.get_context("fork").Process(target=join, daemon=True)
        process.start()
        process.join()
    assert process.exitcode == 0
    process.close()


def test_a_fork_that_hangs_leaves_the_comparison_to_the_first_read(key, monkeypatch):
    monkeypatch.setattr(comparison, "_patience", lambda store: 0.05)
    trainer = os.getpid()
    with filled(Computed(abs), key=key):
        other = SharedCache(Computed(lambda index: os.getpid() == trainer or time.sleep(100)), key=key)
        with pytest.raises(ValueError, match="different dataset"):
            other[0]


@pytest.mark.parametrize("stamp", [os.getpid, lambda: time.time() // 3600])
def test_a_sample_with_a_process_id_or_a_time_is_not_refused(stamp, key, caplog):
    with filled(Computed(lambda index: (index, stamp() - 1)), key=key) as first:
        assert list(SharedCache(Computed(lambda index: (index, stamp())), key=key)) == list(first)
    assert ["cannot tell" in message for message in caplog.messages] == [True]


def test_a_run_of_hits_sees_a_near_change_at_once_and_a_far_one_after_len(monkeypatch):
    monkeypatch.setattr(read_through, "_MOMENT_S", 1000)
    for is_far in (False, True):
        config = dict.fromkeys(range(90), 0)
        dataset = Computed(lambda index, config=config: config[0])
        dataset.config = config
        cache = filled(dataset)
        assert {cache[0] for _ in range(200)} == {0}
        config[0] = 1
        if is_far:
            len(cache)
        else:
            dataset.epoch = 1
        assert cache[0] == 1
