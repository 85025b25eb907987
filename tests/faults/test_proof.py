"""A new worker goes on only if it loads what the old one did. Otherwise the death is an error."""

import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from slabloader import DataLoader, WorkerError
from slabloader.loader.execution.process import proof, recovery
from slabwatch import beats
from tests.collate.helpers import assert_same
from tests.faults.helpers import FORK, is_gone, the
from tests.leaks import wait_until
from tests.loader import datasets
from tests.loader.datasets import Augmented, Calls, Trouble, Troubled
from tests.loader.helpers import epochs, indices_of, logged, seeded
from tests.sharing.helpers import WIDE, always_split

both_seedings = pytest.mark.parametrize("seeding", ["torch", "sample"])
WAY_ON = 'on_worker_death="replace"'


def load(dataset, **options):
    return DataLoader(dataset, 4, **{"num_workers": 1, "generator": seeded(), **options})


def until_it_fails(loader, match):
    found = []
    with pytest.raises(WorkerError, match=f"(?s){match}"):
        for batch in loader:
            found.append(batch)
    return found


def kill_the_worker():
    (worker := the("slabloader worker 0")).kill()
    assert wait_until(lambda: is_gone(worker))


def calm(index):
    pass


class Mosaic:
    def __init__(self, trouble=calm):
        self.trouble, self.buffer = trouble, []

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.trouble(index)
        self.buffer.append(index)
        return index, sum(random.choices(self.buffer, k=3))


@both_seedings
def test_private_state_is_an_error_before_any_wrong_batch(seeding, tmp_path, caplog):
    loader = load(Mosaic(Trouble(tmp_path, [22], datasets.kill)), seeding=seeding, persistent_workers=True)
    found = until_it_fails(loader, f"SIGKILL while loading sample 22.*got other content.*{WAY_ON}")
    assert_same(found, list(load(Mosaic(), seeding=seeding))[:5])
    assert "goes on only if it is confirmed" in logged(caplog)[0]
    assert indices_of(loader) == list(range(40))


def test_a_worker_whose_whole_past_is_loaded_again_keeps_its_state(tmp_path):
    assert_same(list(load(Mosaic(Trouble(tmp_path, [6], datasets.kill)))), list(load(Mosaic())))


def test_the_batches_after_the_latest_evidence_are_loaded_too(tmp_path, monkeypatch):
    monkeypatch.setattr(proof, "_PAUSE", 1e12)
    monkeypatch.setattr(proof, "_ALWAYS_FIRST", 1)
    assert_same(list(load(Mosaic(Trouble(tmp_path, [22], datasets.kill)))), list(load(Mosaic())))


@both_seedings
@pytest.mark.parametrize("left", [False, True], ids=["after an epoch", "in one that was left"])
def test_between_epochs(seeding, left):
    loader = load(Mosaic(), seeding=seeding, persistent_workers=True)
    list(itertools.islice(loader, 3 if left else None))
    kill_the_worker()
    with pytest.raises(WorkerError, match="got other content"):
        list(loader)
    assert indices_of(loader) == list(range(40))


def test_a_failure_that_no_batch_tells_of_is_raised_by_the_next_iter(tmp_path):
    loader = load(Mosaic(Trouble(tmp_path, [14], datasets.kill)), persistent_workers=True)
    list(itertools.islice(loader, 2))
    with pytest.raises(WorkerError, match="got other content"):
        list(loader)


@both_seedings
@pytest.mark.parametrize("at", [2, 6, 22])
def test_items_that_the_lost_batch_has_used_up(seeding, at, tmp_path):
    tries, trouble = datasets.Tries(tmp_path), Trouble(tmp_path, [at], datasets.kill)
    queue = Calls(lambda index: [tries.add("taken") - 1, trouble(index)][0], 40)
    found = until_it_fails(load(queue, seeding=seeding), "got other content")
    assert [item for batch in found for item in batch.tolist()] == list(range(at - 2))


def test_a_count_that_would_steer_the_dataset_later(tmp_path):
    class Curriculum(Troubled):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            return super().__getitem__(index), self.loads > 30

    loader = load(Curriculum(Trouble(tmp_path, [22], datasets.kill)))
    until_it_fails(loader, f"dataset.loads changes with each batch.*{WAY_ON}")


def test_a_state_that_could_not_be_taken(tmp_path):
    class Unsaved(Troubled):
        def state_dict(self):
            raise OSError("the disk is full")

        def load_state_dict(self, state):
            pass

    until_it_fails(load(Unsaved(Trouble(tmp_path, [22], datasets.kill))), f"the disk is full.*{WAY_ON}")


@pytest.mark.parametrize("at", [2, 22])
def test_batches_that_cannot_be_compared(at, tmp_path):
    trouble = Trouble(tmp_path, [at], datasets.kill)
    loader = load(Calls(lambda index: trouble(index) or slice(index), 40), collate_fn=list)
    until_it_fails(loader, f"nothing that can be compared.*{WAY_ON}")


class Lazy(Troubled):
    """It has a cache, and opens a file and makes a generator on first use."""

    opened, generator = 0, None

    def __getitem__(self, index):
        if not self.opened:
            self.opened, self.cache, self.generator = os.getpid(), {}, np.random.default_rng(1)
        return *super().__getitem__(index), self.cache.setdefault(index, index), self.generator.random()


@both_seedings
@pytest.mark.parametrize("at", [2, 6, 22])
def test_state_that_changes_no_sample_survives(seeding, at, tmp_path, caplog):
    options = {"seeding": seeding, "persistent_workers": True}
    loader = load(Lazy(Trouble(tmp_path, [at], datasets.kill)), **options)
    assert_same(epochs(loader), epochs(load(Lazy(calm), **options)))
    assert loader.stats()["restarts"] == len(logged(caplog)) == 1


@pytest.mark.parametrize("at", [2, 6, 22])
def test_generators_that_worker_init_fn_seeds_from_entropy(at, tmp_path):
    loader = load(Troubled(Trouble(tmp_path, [at], datasets.kill)), worker_init_fn=lambda _: np.random.seed())
    assert indices_of(loader) == list(range(40))


def test_a_generator_that_the_new_worker_has_not_made(tmp_path):
    class Late(Troubled):
        def __getitem__(self, index):
            if index == 0:
                self.generator = random.Random(1)
            return super().__getitem__(index)

    until_it_fails(load(Late(Trouble(tmp_path, [22], datasets.kill))), "generator.*cannot be restored")
    loader = load(Late(calm))
    list(itertools.islice(loader, 3))
    (resumed := load(Late(calm))).load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="Make it in __init__"):
        next(iter(resumed))


@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize("sampler", [range, lambda size: (index for index in range(size))], ids=["", "own"])
@both_seedings
def test_parts_and_bad_samples(seeding, sampler, policy, tmp_path, monkeypatch):
    def run(trouble):
        dataset = Troubled(lambda index: datasets.fail() if index % 3 == 1 else trouble(index), width=WIDE)
        options = {"on_error": policy, "max_bad_fraction": 1, "seeding": seeding, "num_workers": 2}
        return list(load(dataset, sampler=sampler(40), **options))

    always_split(monkeypatch)
    assert_same(run(Trouble(tmp_path, [21, 35], datasets.kill)), run(calm))


def test_a_known_dataset_is_not_loaded_again(monkeypatch):
    monkeypatch.setattr(proof, "evidence", lambda batch: os.getpid())
    iterator = iter(load(TensorDataset(torch.arange(40))))
    first = next(iterator)
    kill_the_worker()
    assert indices_of([first, *iterator]) == list(range(40))


@both_seedings
def test_replace_takes_it_on_trust(seeding, tmp_path, caplog):
    loader = load(Mosaic(Trouble(tmp_path, [22], datasets.kill)), seeding=seeding, on_worker_death="replace")
    assert indices_of(loader) == list(range(40))
    assert "taken on trust" in logged(caplog)[0]


@both_seedings
@pytest.mark.parametrize(
    ("act", "options", "told"),
    [
        (datasets.kill, {"on_error": "skip"}, "SIGKILL while loading sample 22"),
        (datasets.sleep, {"sample_timeout": 0.5}, "sample_timeout"),
        (lambda: None, {"worker_memory_limit": "1 B"}, "worker_memory_limit"),
    ],
    ids=["killed", "stuck", "large"],
)
def test_raise_replaces_nobody(seeding, act, options, told, tmp_path):
    loader = load(Troubled(Trouble(tmp_path, [22], act)), seeding=seeding, on_worker_death="raise", **options)
    until_it_fails(loader, f'{told}.*on_worker_death="raise"')
    assert loader.stats()["restarts"] == 0


def test_after_the_error_a_state_goes_on_with_the_lost_batch(tmp_path):
    loader = load(Troubled(Trouble(tmp_path, [22], datasets.kill)), on_worker_death="raise")
    found = until_it_fails(loader, "SIGKILL")
    loader.load_state_dict(loader.state_dict())
    assert_same([*found, *loader], list(load(Augmented())))


@pytest.fixture
def short_deadline(monkeypatch):
    monkeypatch.setattr(recovery, "_LEAST_S", 0.3)


@both_seedings
@pytest.mark.parametrize("at", [1, 21])
def test_a_lock_that_the_dead_worker_held(seeding, at, tmp_path, short_deadline):
    lock, trouble = FORK.Lock(), Trouble(tmp_path, [at], datasets.kill)

    def locked(index):
        with lock:
            return trouble(index) or index

    until_it_fails(load(Calls(locked, 40), seeding=seeding, num_workers=2), "no progress.*a lock.*in locked")


def test_a_barrier_that_the_others_have_passed(tmp_path, short_deadline):
    barrier = FORK.Barrier(2)

    class Meeting(datasets.TroubledStream):
        def __iter__(self):
            barrier.wait()
            return super().__iter__()

    stream = Meeting(Trouble(tmp_path, [10], datasets.kill))
    until_it_fails(load(stream, num_workers=2), "no progress.*at a barrier")


def test_the_deadline_grows_with_the_slowest_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(recovery, "_LEAST_S", 0.0)
    trouble = Trouble(tmp_path, [5], datasets.kill)
    dataset = Calls(lambda index: time.sleep(0.5 * (index == 0)) or trouble(index) or index)
    assert len(list(load(dataset))) == 2


def test_a_replay_that_moves_is_a_heartbeat(tmp_path, monkeypatch):
    class Slow(datasets.TroubledStream):
        def load(self, index):
            if self.trouble.tries.count(10) and not self.trouble.tries.count("beat"):
                time.sleep(0.2)
            return super().load(index)

    trouble = Trouble(tmp_path, [10], datasets.kill)
    monkeypatch.setattr(beats, "heartbeat", lambda: trouble.tries.add("beat"))
    assert indices_of(load(Slow(trouble))) == list(range(23))
    assert trouble.tries.count("beat")
