"""num_workers="auto". The policy reads no clock, so it is tested on a model, and its wiring on processes."""

import copy
import itertools
import pickle
import random
import time

import pytest

from slabloader import DataLoader
from slabloader.loader import config
from slabloader.loader.execution.autoscale import Autoscaler, first_count
from slabloader.loader.execution.process import shared_queue
from tests.collate.helpers import assert_same
from tests.faults.helpers import titled
from tests.loader.datasets import Augmented, Calls, Stream, augmented
from tests.loader.helpers import TorchLoader, seeded
from tests.sharing.helpers import FORK, by_sample


def counts_for(needed, useful=99, ceiling=16, running=None):
    """For each 0.1 s of a trainer that `needed` workers keep fed. Beyond `useful`, more do not help."""
    scaler, running, counts = Autoscaler(ceiling), running or first_count(ceiling), []
    for _ in range(1200):
        working = min(running, useful, needed)
        for _ in range(10 * working):
            scaler.note_job(1, 0.01 * (running / working if working < needed else 1))
        scaler.note_starving(0.1 * (1 - working / needed))
        running = scaler.decide(running) if scaler.is_due(0.1) else running
        counts.append(running)
    return counts


@pytest.mark.parametrize("start", [2, 16])
@pytest.mark.parametrize("needed", [1, 3, 6, 11])
def test_it_settles_a_little_above_what_is_needed(needed, start):
    (settled,) = set(counts_for(needed, running=start)[60:])
    assert needed <= settled <= 1.3 * needed + 1


def test_it_stays_within_its_share_of_the_cores():
    assert set(counts_for(40, ceiling=6)[10:]) == {6}


def test_workers_that_bring_nothing_are_seldom_tried_again():
    counts = counts_for(12, useful=8)
    assert counts.count(8) > 0.98 * len(counts)


def test_uneven_samples_are_not_taken_for_workers_that_hinder_one_another():
    for seed in range(100):
        scaler, running, costs = Autoscaler(64), 2, random.Random(seed)
        for _ in range(5):
            for _ in range(4 * running):
                scaler.note_job(1, costs.expovariate(20))
            scaler.note_starving(0.02)
            assert scaler.is_due(0.2)
            running = scaler.decide(running)
        assert running == 16


@pytest.fixture
def six_cores(monkeypatch):
    monkeypatch.setattr(config, "cpus_of_this_rank", lambda: 6)


def test_workers_come_and_go_and_no_batch_changes(six_cores, caplog):
    cost = FORK.RawValue("d", 0.01)
    dataset = Calls(lambda index: time.sleep(cost.value) or augmented(index), 100_000)
    with by_sample(dataset, num_workers="auto") as loader:
        iterator, found = iter(loader), []
        while loader.stats()["workers"] < 6:
            found.append(next(iterator))
        cost.value = 0
        while len(titled("slabloader worker")) > 2:
            found.append(next(iterator))
            time.sleep(0.02)
        assert loader.stats()["restarts"] == 0 and not caplog.records
    assert_same(found, list(itertools.islice(by_sample(Augmented(100_000)), len(found))))


def test_no_worker_is_added_that_memory_has_no_room_for(six_cores, monkeypatch):
    asked = []
    monkeypatch.setattr(shared_queue, "workers_that_fit", lambda pid: asked.append(pid) or 0)
    with by_sample(Calls(lambda index: time.sleep(0.01) or index, 100_000), num_workers="auto") as loader:
        iterator = iter(loader)
        while len(asked) < 2:
            next(iterator)
        assert loader.stats()["workers"] == 2


def test_a_stream_gets_a_fixed_count(six_cores):
    expected = list(TorchLoader(Stream(50), 4, num_workers=6, generator=seeded()))
    assert_same(list(DataLoader(Stream(50), 4, num_workers="auto", generator=seeded())), expected)


def test_it_survives_copies_and_rebuilds(six_cores):
    loader = DataLoader(Augmented(), 4, num_workers=" Auto", generator=seeded())
    rebuilt = DataLoader(loader.dataset, 4, num_workers=loader.num_workers, generator=seeded())
    for each in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)), rebuilt):
        assert each.num_workers == 6
        assert_same(list(each), list(by_sample(Augmented(), shuffle=False)))
