"""A batch that several workers fill equals the one that a single process loads, whatever happens to them."""

import collections
import contextlib
import gc
import os
import random
import signal
import time
import weakref

import numpy as np
import psutil
import pytest
import torch

from slabloader import CollateError, WorkerError
from tests.collate.helpers import assert_same
from tests.faults.helpers import Trainer, titled
from tests.leaks import wait_until
from tests.loader import datasets
from tests.loader.datasets import Augmented, Calls, Trouble, Troubled
from tests.loader.helpers import epochs, indices_of, logged
from tests.sharing.helpers import FORK, WIDE, Loads, always_split, by_sample

pytestmark = pytest.mark.native
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def split(monkeypatch):
    always_split(monkeypatch)


def test_all_workers_are_inside_one_batch_at_once():
    together, met = FORK.Barrier(3), set()

    def load(index):
        if not met:
            met.add(together.wait(30))
        return os.getpid()

    (batch,) = by_sample(Calls(load, 24), 24, num_workers=3)
    assert batch.unique().numel() == 3


def test_a_slow_sample_holds_up_no_other_and_order_stays():
    loads = Loads(40)

    def load(index):
        assert index or wait_until(lambda: loads.total() >= 30)
        loads(index)
        return index

    assert torch.cat(list(by_sample(Calls(load, 40), 2, shuffle=False, num_workers=2))).tolist() == [
        *range(40)
    ]
    assert set(loads.counts) == {1}


def test_prefetch_memory_does_not_grow_with_the_workers():
    def slabs(workers):
        with by_sample(Augmented(1024, WIDE), 128, num_workers=workers, prefetch_memory="32MiB") as loader:
            collections.deque(loader, 0)
            return loader.stats()["pool_bytes"]

    assert slabs(8) <= 7 * 128 * 4 * WIDE  # torch would have 16 batches ahead


SAMPLES = {
    "nested": lambda i: {
        "a": [torch.full((WIDE,), i), i / 2],
        "b": Pair(f"n{i}", np.int16(i)),
        "c": b"%d" % i,
    },
    "channels last": lambda i: torch.rand(1, 3, 50, 60).contiguous(memory_format=torch.channels_last),
    "strided": lambda i: np.random.rand(70, 80).T[::2],
    "empty": lambda i: (torch.zeros(0, 3), i % 2 == 0),
    "long text": lambda i: (str(i) * 9000, i),
    "width by batch": lambda i: torch.full((WIDE + i // 12,), i),
    "dtype by batch": lambda i: np.full(WIDE, i, [np.float32, np.int32][i // 12 % 2]),
    "dtype by row": lambda i: torch.full((WIDE,), i, dtype=[torch.int32, torch.float64][i % 12 > 8]),
    "number by row": lambda i: [i, i + 0.5][i % 12 > 8],
    "keys in another order": lambda i: dict(
        [("a", i), ("b", torch.full((WIDE,), i))][:: 1 if i % 12 < 6 else -1]
    ),
    "ordered": lambda i: collections.OrderedDict(x=torch.full((WIDE,), i)),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_any_sample(kind):
    def loaded(workers):
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        return epochs(by_sample(Calls(SAMPLES[kind], 41), 12, shuffle=False, **options))

    assert_same(loaded(3), loaded(1 if kind == "channels last" else 0))  # Only the trainer keeps that.


def test_a_misfit_is_the_error_of_the_whole_batch():
    iterator = iter(
        by_sample(Calls(lambda i: torch.ones(WIDE + (i == 20)), 36), 12, shuffle=False, num_workers=3)
    )
    next(iterator)
    with pytest.raises(CollateError, match=r"sample 20 has shape \(20001,\), but sample 12"):
        next(iterator)
    assert next(iterator).shape == (12, WIDE)


@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize(
    "bad", [{0}, {3, 4, 5, 6, 23}, {*range(12, 24), 35}], ids=["first", "some", "a batch"]
)
def test_bad_samples(policy, bad, tmp_path):
    def run(workers):
        dataset = Troubled(Trouble(tmp_path, bad, datasets.fail, times=10**6), 48, WIDE)
        loader = by_sample(
            dataset, 12, shuffle=False, num_workers=workers, on_error=policy, max_bad_fraction=1
        )
        return epochs(loader), sorted({each.index for each in loader.bad_samples})

    (found, blamed), (expected, _) = run(3), run(0)
    assert_same(found, expected)
    assert blamed == sorted(bad) and not bad & set(indices_of(found[0]))
    assert len(indices_of(found[0])) == 48 - len(bad) * (policy == "skip")


@pytest.mark.parametrize(
    "act", [datasets.kill, datasets.segfault, datasets.sleep], ids=lambda act: act.__name__
)
def test_a_death_halfway_through_a_shared_batch(act, tmp_path, caplog):
    dataset = Troubled(Trouble(tmp_path, [22], act), 48, WIDE)
    loader = by_sample(dataset, 16, num_workers=3, sample_timeout=1 if act is datasets.sleep else None)
    assert_same(epochs(loader), epochs(by_sample(Augmented(48, WIDE), 16)))
    (warning,) = logged(caplog)
    assert "sample 22 (file-22.jpg)" in warning


def test_a_sample_that_always_kills(tmp_path):
    def loader(act, **options):
        return by_sample(Troubled(Trouble(tmp_path, [22], act, 10**6), 48, WIDE), 16, **options)

    with pytest.raises(WorkerError, match="sample 22"):
        list(loader(datasets.kill, num_workers=2))
    for policy in ("skip", "replace"):
        found = list(loader(datasets.kill, num_workers=2, on_error=policy, max_retries=0))
        assert_same(found, list(loader(datasets.fail, on_error=policy)))


@pytest.mark.parametrize(("seed", "batch_size"), [(0, 40), (1, 16)])
def test_under_random_kills(seed, batch_size):
    choose = random.Random(seed)

    def load(index):
        time.sleep(0.0005)
        return datasets.augmented(index, WIDE)

    found = []
    options = {"persistent_workers": True, "prefetch_next_epoch": seed % 2, "prefetch_factor": 1}
    with by_sample(Calls(load, 160), batch_size, num_workers=3, max_retries=99, **options) as loader:
        for _ in range(3):
            for batch in loader:
                found.append(batch)  # held to the end, so that a late writer would show
                for victim in titled(
                    "slabloader supervisor" if choose.random() < 0.1 else "slabloader worker"
                ):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        if choose.random() < 0.3:
                            victim.kill()
        assert loader.stats()["restarts"] > 0
    whole = epochs(by_sample(Calls(load, 160), batch_size), 3)
    assert_same(found, [batch for epoch in whole for batch in epoch])


def test_ctrl_c_inside_a_shared_batch_loses_nothing():
    stuck, go_on = FORK.Event(), FORK.Event()

    def program(pipe):
        def load(index):
            if index == 5:
                stuck.set()
                go_on.wait()
            return datasets.augmented(index, WIDE)

        iterator = iter(by_sample(Calls(load, 32), 16, shuffle=False, num_workers=2))
        with pytest.raises(KeyboardInterrupt):
            pipe.send("waiting")
            next(iterator)
        go_on.set()
        assert_same(list(iterator), list(by_sample(Augmented(32, WIDE), 16, shuffle=False)))
        pipe.send("equal")
        pipe.recv()

    with Trainer(program) as trainer:
        assert trainer.hear() == "waiting" and stuck.wait(30)
        assert wait_until(lambda: psutil.Process(trainer.pid).status() == psutil.STATUS_SLEEPING)
        trainer.signal_everyone(signal.SIGINT)
        assert trainer.hear() == "equal"


def test_a_killed_trainer_leaves_no_worker_inside_its_batch():
    stuck = FORK.Event()

    def load(index):
        if index == 20:
            stuck.set()
            datasets.sleep()
        return datasets.augmented(index, WIDE)

    with Trainer(lambda _: list(by_sample(Calls(load, 32), 16, shuffle=False, num_workers=2))) as trainer:
        assert stuck.wait(30) and len(titled("slabloader worker", trainer.pid)) == 2


def test_a_half_filled_batch_is_freed_without_the_garbage_collector():
    may_go_on = FORK.Event()

    def load(index):
        if index == 11:
            may_go_on.wait(30)
        return np.full(WIDE, index, np.float32)

    def has_an_answered_part():
        batches._executor.answered(1)
        return any(job.outcome for job in batches._executor._tasks[0].jobs)

    gc.disable()
    try:
        batches = iter(by_sample(Calls(load, 12), 6, num_workers=3, shuffle=False))
        next(batches)
        assert wait_until(has_an_answered_part)
        task = weakref.ref(batches._executor._tasks[0])
        may_go_on.set()
        batches = None
        assert task() is None
    finally:
        gc.enable()
