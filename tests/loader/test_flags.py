"""The options of install() give torch's own loader what the drop-in's arguments give it, or are left out."""

import json
import os
import signal
import threading
import time

import numpy as np
import pytest
import threadpoolctl
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import slabloader
from slabloader.integrations import registry, trace
from slabloader.integrations.closing_report import closing_report


@pytest.fixture(autouse=True)
def install():
    yield slabloader.install
    slabloader.uninstall()


class Rows:
    scale = 1

    def __len__(self):
        return 12

    def __getitem__(self, index):
        info = get_worker_info()
        return index * self.scale, torch.rand(()), info.num_workers if info else 0, os.getpid()


def columns(loader):
    return [torch.cat(column).tolist() for column in zip(*loader, strict=True)]


def left_out():
    return slabloader.report()[-1]["left_out"]


@pytest.mark.parametrize(
    ("flags", "own", "arguments"),
    [
        ({"workers": 2}, {}, {"num_workers": 2}),
        ({"workers": "0"}, {"num_workers": 1, "persistent_workers": True}, {}),
        ({"persistent_workers": True}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}),
        ({"seeding": "sample", "prefetch_memory": "1MiB"}, {"num_workers": 2}, {"seeding": "sample"}),
        ({"workers": "auto"}, {}, {"seeding": "sample"}),
        (
            {"prefetch_next_epoch": True, "worker_memory_limit": "9GiB"},
            {"num_workers": 2},
            {"seeding": "sample"},
        ),
    ],
)
def test_the_batches_are_those_of_the_same_arguments(install, flags, own, arguments):
    def epochs(loader):
        torch.manual_seed(0)
        return [columns(loader)[:2] for _ in range(3)]

    expected = epochs(slabloader.DataLoader(Rows(), 4, True, **arguments))
    install(**flags)
    loader = DataLoader(Rows(), 4, True, **own)
    assert epochs(loader) == expected and left_out() == {}
    assert loader.num_workers == own.get("num_workers", 0)


def test_samples_are_loaded_at_once(install):
    class Meeting(Rows):
        def __getitem__(self, index):
            return barrier.wait(20)

    barrier = threading.Barrier(4)
    install(concurrency=4)
    assert [sorted(batch.tolist()) for batch in DataLoader(Meeting(), 4)] == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize("flag", ["persistent_workers", "prefetch_next_epoch"])
def test_kept_workers_go_on_only_where_new_ones_would_load_the_same(install, flag, monkeypatch):
    install(**{flag: True})
    loader = DataLoader(dataset := Rows(), 4, num_workers=1)
    first, second = columns(loader), columns(loader)
    assert first[3] == second[3]
    dataset.scale = 2
    third = columns(loader)
    assert third[0] == list(range(0, 24, 2)) and third[3] != second[3]
    assert "has changed" in left_out()[flag]
    monkeypatch.setenv("A_SETTING", "1")
    assert columns(loader)[3] != third[3]
    pairs = [(one[0].tolist(), other[0].tolist()) for one, other in zip(loader, loader, strict=True)]
    assert len(pairs) == 3 and all(one == other for one, other in pairs)


class Told(Rows):
    def set_epoch(self, epoch):
        self.scale = epoch


class Stream(IterableDataset):
    def __iter__(self):
        return map(Rows().__getitem__, range(12))


class Reading(Rows):
    def __init__(self):
        self.numbers = iter(range(12))

    def __getitem__(self, index):
        return super().__getitem__(next(self.numbers))


class Together(Rows):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize(
    ("dataset", "workers", "flags", "words"),
    [
        (Told, 1, {"persistent_workers": True, "prefetch_next_epoch": True}, "set_epoch"),
        (Stream, 1, {"workers": 2}, "repeat or lose"),
        (Stream, 1, {"seeding": "sample", "concurrency": 2, "prefetch_next_epoch": True}, "no positions"),
        (Stream, 1, {"persistent_workers": True}, "started over"),
        (Reading, 0, {"concurrency": 2, "workers": 2}, "an iterator"),
        (Together, 0, {"concurrency": 2}, "__getitems__"),
        (Rows, 0, {"persistent_workers": True, "worker_threads": 1}, "no workers"),
    ],
)
def test_what_would_give_wrong_data_is_left_out_with_the_reason(install, dataset, workers, flags, words):
    def epoch():
        torch.manual_seed(0)
        return columns(DataLoader(dataset(), 4, num_workers=workers))[:3]

    expected = epoch()
    install(**flags)
    assert epoch() == expected
    assert set(left_out()) == set(flags) and all(words in reason for reason in left_out().values())
    assert f"--{next(iter(flags)).replace('_', '-')} was left out, because" in closing_report(
        registry.records()[-1:]
    )


@pytest.mark.parametrize(
    "bad",
    [{"workers": -1}, {"workers": "many"}, {"worker_threads": 0}, {"seeding": "torch", "concurrency": 2}],
)
def test_a_bad_option_is_refused_at_once(install, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        install(**bad)


def test_loaders_from_one_line_are_reported_apart_and_can_be_named(install):
    def make():
        return DataLoader(Rows(), 4)

    install()
    loaders = [make() for _ in range(2)]
    loaders.append(make())
    for loader in loaders:
        columns(loader)
    names = [each["name"] for each in slabloader.report()[-3:]]
    assert [name.rpartition("#")[2] for name in names] == ["1", "2", "3"]
    assert closing_report(registry.records()[-3:]).count("Its loop spent") == 3
    for name, expected in (
        (names[1], [0, 1, 0]),
        (names[0].rpartition("#")[0], [1, 1, 1]),
        ("a.py:1", [0, 0, 0]),
    ):
        install(workers=1, loader=name)
        assert [columns(loader)[2][0] for loader in loaders] == expected
    assert "No loader is named a.py:1" in closing_report(registry.records()[-3:], None, "a.py:1")


def test_a_loader_that_is_made_in_each_epoch_keeps_its_name(install):
    install()
    for _ in range(3):
        loader = DataLoader(Rows(), 4)
        columns(loader)
    assert "made 3 times" in closing_report(registry.records()[-3:])


def test_threads_are_capped_in_the_workers_alone(install):
    def threads(_):
        return max(each["num_threads"] for each in threadpoolctl.threadpool_info()), os.environ[
            "OMP_NUM_THREADS"
        ]

    install(worker_threads=1)
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert list(DataLoader([0], num_workers=1, collate_fn=threads)) == [(1, "1")]
        assert max(each["num_threads"] for each in threadpoolctl.threadpool_info()) > 1


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Planted(Rows):
    def __getitem__(self, index):
        np.ones(100).sum()
        time.sleep(0.02)
        spin(0.06)
        return index


@pytest.mark.parametrize("flags", [{}, {"workers": 1}])
def test_the_profile_names_a_planted_step_and_tells_waiting_from_computing(install, flags):
    install(profile=True, **flags)
    list(DataLoader(Planted(), 4))
    parts = slabloader.report()[-1]["profile"]
    spinning = [part for part in parts if part["name"].startswith("spin (")]
    (sleeping,) = [
        part for part in parts if f":{Planted.__getitem__.__code__.co_firstlineno + 2})" in part["name"]
    ]
    assert parts[0] in spinning and parts[0]["computing_s"] > parts[0]["waiting_s"]
    assert sleeping["waiting_s"] > sleeping["computing_s"] and signal.getitimer(signal.ITIMER_PROF) == (0, 0)
    assert "spin (tests/loader/test_flags.py:" in closing_report(registry.records()[-1:])


def test_the_trace_has_each_batch_and_is_bounded(install, tmp_path, monkeypatch, caplog):
    install(trace=(path := tmp_path / "trace.json"), workers=2)
    columns(DataLoader(Rows(), 4))
    slabloader.uninstall()
    events = json.loads(path.read_text())
    for name in ("load", "wait for data", "step"):
        assert sorted(each["args"]["batch"] for each in events if each["name"] == name) == [0, 1, 2]
    assert len({each["tid"] for each in events if each["name"] == "load"}) == 2
    monkeypatch.setattr(trace, "MOST_BYTES", 2000)
    install(trace=path)
    list(DataLoader(range(200)))
    slabloader.uninstall()
    assert json.loads(path.read_text()) and path.stat().st_size <= 2000 and "ends here" in caplog.text
    path.write_text("a week of work")
    with pytest.raises(ValueError, match="not an earlier trace"):
        install(trace=path)
    assert path.read_text() == "a week of work"


def test_computing_in_the_trainer_is_not_taken_for_waiting(install):
    class Computing(Rows):
        def __getitem__(self, index):
            return spin(0.01) or index

    install()
    list(DataLoader(Computing(), 4))
    assert slabloader.report()[-1]["cpu_share"] > 0.05
