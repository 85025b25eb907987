"""An idle loader gives its slabs back. The minute is shortened, or the clock is the test's."""

import contextlib
import itertools
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import slabloader
from slabloader import DataLoader
from slabloader.loader import idle
from tests.faults.helpers import Trainer
from tests.leaks import wait_until

ROWS = [np.full(100_000, index, np.uint8) for index in range(24)]


@pytest.fixture(autouse=True)
def watchers(monkeypatch):
    """Gives the test a watcher of its own. Returns a function that lists the threads of that."""

    def running():
        found = set()
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                found |= {task.name} if (task / "comm").read_text() == "slabloader idle\n" else set()
        return found

    others = running()
    monkeypatch.setattr("slabloader.loader.runtime.watcher", type(idle.watcher)())
    yield lambda: running() - others
    assert wait_until(lambda: running() <= others)


@pytest.fixture
def short_minute(monkeypatch):
    monkeypatch.setattr(idle, "IDLE_S", 0.03)


def firsts(batches):
    assert all((batch == batch[:, :1]).all() for batch in batches)
    return [row for batch in batches for row in batch[:, 0].tolist()]


@pytest.mark.native
@pytest.mark.parametrize(
    "settings", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_slabs_go_back_but_held_batches_stay(short_minute, settings):
    loader = DataLoader(ROWS, 4, **settings)
    for _ in range(2):
        batches = list(loader)
        whole = loader.stats()["pool_bytes"]
        del batches[1:]
        assert wait_until(lambda whole=whole: loader.stats()["pool_bytes"] <= whole // 6)
        assert firsts(batches) == [0, 1, 2, 3]
        del batches
        assert wait_until(lambda: loader.stats()["pool_bytes"] == 0)


def test_torchs_class_gives_back_an_abandoned_epoch(short_minute):
    slabloader.install()
    try:
        loader = torch.utils.data.DataLoader(ROWS, 4, num_workers=2)
        assert firsts(list(itertools.islice(loader, 2))) == list(range(8))
        assert wait_until(lambda: slabloader.report()[-1]["pool_bytes"] == 0)
    finally:
        slabloader.uninstall()


@pytest.mark.native
def test_trimming_in_mid_epoch_changes_no_batch(monkeypatch, short_minute):
    monkeypatch.setattr(idle, "IDLE_S", 0.0)
    loader = DataLoader(ROWS, 4, num_workers=2, persistent_workers=True)
    for _ in range(5):
        assert [row for batch in loader for row in firsts([batch])] == list(range(24))


@pytest.mark.parametrize("how", ["close", "drop"])
def test_one_thread_serves_all_and_ends_with_the_last_loader(how, watchers):
    loaders = [DataLoader(ROWS, 4), DataLoader(ROWS, 4)]
    assert [len(list(loader)) for loader in loaders] == [6, 6]
    assert len(wait_until(watchers)) == 1
    if how == "close":
        loaders[0].close(), loaders[1].close()
    else:
        loaders.clear()
    assert wait_until(lambda: not watchers())


def test_a_forked_child_watches_its_own_loaders_and_leaves_the_parents(monkeypatch):
    loader = DataLoader(ROWS, 4, num_workers=1)
    list(loader)
    held = loader.stats()["pool_bytes"]

    def child(pipe):
        idle.IDLE_S = 0.03
        assert firsts(list(loader)) == list(range(24))
        pipe.send((wait_until(lambda: loader.stats()["pool_bytes"] == 0), os.getpid()))

    with Trainer(child) as trainer:
        assert trainer.hear() == (True, trainer.pid)
    assert loader.stats()["pool_bytes"] == held > 0


def test_training_and_validation_pay_once_however_long_their_epochs():
    loaders = {name: DataLoader(ROWS, 4) for name in ("train", "validate", "finished")}
    watched, clock, cold_starts = [], itertools.count(10, 10), []

    def work(name, seconds):
        if not (runtime := loaders[name]._runtime).stats.epochs:
            watched.append(idle.Watched(weakref.ref(runtime), runtime.stats, next(clock)))
        if not loaders[name].stats()["pool_bytes"]:
            cold_starts.append(name)
        for _ in range(seconds // 10):
            next(iter(loaders[name]))
            idle.sweep(watched, next(clock))

    work("finished", 10)
    for seconds in (300, 280, 450, 300, 600):
        work("train", seconds)
        work("validate", 90)
    assert cold_starts == ["finished", "train", "validate", "train", "validate"]
    assert [each.stats()["pool_bytes"] > 0 for each in loaders.values()] == [True, True, False]
    for _ in range(6):
        idle.sweep(watched, next(clock))
    assert [each.stats()["pool_bytes"] for each in loaders.values()] == [0, 0, 0]


@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_latest_loaders_keep_their_slabs(workers, monkeypatch):
    monkeypatch.setattr("slabloader.loader.runtime._MOST_WITH_POOLS", 2)
    running, *loaders = [DataLoader(ROWS[:4], 2, num_workers=workers) for _ in range(5)]
    iterator = iter(running)
    held = [list(loader) for loader in loaders]
    assert [loader.stats()["pool_bytes"] > 0 for loader in loaders] == [False, False, True, True]
    for batches in (*held, list(iterator), list(loaders[0])):
        assert torch.equal(torch.cat(batches), torch.from_numpy(np.stack(ROWS[:4])))
