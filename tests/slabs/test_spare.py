"""Loaders at rest give their slabs back. The minute is shortened, or the clock is the test's."""

import contextlib
import itertools
import os
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import slabloader
from slabloader import Collator, DataLoader
from slabloader.loader.execution.process import memory_limits
from slabloader.slabs import spare
from slabloader.slabs._field import allocate
from slabloader.slabs._pool import Pool
from tests.faults.helpers import Trainer
from tests.leaks import wait_until

ROWS = [np.full(100_000, index, np.uint8) for index in range(24)]
LARGE = [np.broadcast_to(np.uint8(index), 5 << 20) for index in range(4)]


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
    watcher = type(spare.watcher)()
    for module in ("loader.runtime", "collate.collator"):
        monkeypatch.setattr(f"slabloader.{module}.watcher", watcher)
    yield lambda: running() - others
    assert wait_until(lambda: running() <= others)


@pytest.fixture
def short_minute(monkeypatch):
    monkeypatch.setattr(spare, "IDLE_S", 0.03)
    monkeypatch.setattr(spare, "LOOK_S", 0.002)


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


def test_a_collator_gives_its_slabs_back(short_minute):
    loader = torch.utils.data.DataLoader(ROWS, 4, num_workers=1, collate_fn=Collator())
    assert firsts(list(loader)) == list(range(24))
    assert wait_until(lambda: loader.collate_fn.stats()["pool_bytes"] == 0)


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
    monkeypatch.setattr(spare, "IDLE_S", 0.0)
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
        spare.IDLE_S, spare.LOOK_S = 0.03, 0.002
        assert firsts(list(loader)) == list(range(24))
        pipe.send((wait_until(lambda: loader.stats()["pool_bytes"] == 0), os.getpid()))

    with Trainer(child) as trainer:
        assert trainer.hear() == (True, trainer.pid)
    assert loader.stats()["pool_bytes"] == held > 0


def held(loaders):
    return [loader.stats()["pool_bytes"] // LARGE[0].nbytes for loader in loaders]


def run(loader):
    assert [int(batch[0, -1]) for batch in loader] == list(range(len(LARGE)))


@pytest.mark.native
@pytest.mark.parametrize("workers", [0, 1])
def test_finished_loaders_keep_8_mib_between_them(workers):
    loaders = [DataLoader(LARGE, num_workers=workers) for _ in range(4)]
    for loader in loaders:
        run(loader)
    assert held(loaders[:-1]) == [0, 0, 1]


def test_a_loader_in_mid_epoch_keeps_its_spare_slabs_when_another_starts(monkeypatch):
    monkeypatch.setattr(spare, "LOOK_S", 1000.0)
    training = DataLoader(LARGE * 4, num_workers=1)
    batches = iter(training)
    step = list(itertools.islice(batches, 5))
    assert wait_until(lambda: held([training]) == [7])
    step.clear()
    run(DataLoader(LARGE))
    assert held([training]) == [7]


def test_a_pool_at_rest_keeps_8_mib_for_a_minute_and_a_pinned_one_all():
    class Holder:
        def __init__(self, pinner):
            self.pool = Pool(False)
            self.pool.pinner = pinner
            self.pool.note_batch(LARGE[0].nbytes)
            [allocate(self.pool, LARGE[0].shape, torch.uint8) for _ in range(5)]

        def pools(self):
            return [self.pool]

    pinner = types.SimpleNamespace(note_arrival=id, after_close=int)
    holders = [Holder(None), *map(Holder, [pinner] * 3)]
    watched = [spare.Watched(weakref.ref(holder), 0) for holder in holders]
    for now, expected in ((1, [5, 5, 5, 5]), (2, [1, 5, 5, 0]), (61, [0, 0, 0, 0])):
        spare.sweep(watched, now)
        assert [holder.pool.total_bytes // LARGE[0].nbytes for holder in holders] == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_latest_loaders_keep_a_pool(workers, monkeypatch):
    monkeypatch.setattr(spare, "_MOST_POOLS", 2)
    running, *loaders = [DataLoader(ROWS[:4], 2, num_workers=workers) for _ in range(5)]
    iterator = iter(running)
    kept = [list(loader) for loader in loaders]
    assert [loader.stats()["pool_bytes"] > 0 for loader in loaders] == [False, False, True, True]
    for batches in (*kept, list(iterator), list(loaders[0])):
        assert torch.equal(torch.cat(batches), torch.from_numpy(np.stack(ROWS[:4])))


def test_ranks_divide_the_memory_that_is_free(monkeypatch):
    def depth(ranks, is_installed=False):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        config = types.SimpleNamespace(prefetch_memory=None, is_installed=is_installed, seeding="torch")
        window = memory_limits.Window(config, Pool(False), 64, 64)
        window.note(8 << 20)
        return window.size

    monkeypatch.setattr(memory_limits, "available_memory", lambda: 1 << 30)
    assert [depth(1), depth(8), depth(8, is_installed=True)] == [32, 4, 16]
