"""A worker's death changes no bit of the epoch, or ends in an error that explains itself."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

from slabloader import DataLoader, WorkerError
from slabloader.loader.execution.process import recovery, start_method, worker
from slabwatch.workers import tells_shared_pages
from tests.collate.helpers import assert_same
from tests.faults.helpers import FORK, is_gone, the, titled
from tests.leaks import SLOWNESS, wait_until
from tests.loader import datasets
from tests.loader.datasets import (
    Augmented,
    Calls,
    StatefulStream,
    Stream,
    Tries,
    Trouble,
    Troubled,
    TroubledStatefulStream,
    TroubledStream,
    TroubledTogether,
)
from tests.loader.helpers import TorchLoader, epochs, indices_of, logged, seeded

WIDE = 20_000  # so that batches lie in slabs
DEATHS = [datasets.kill, datasets.segfault, datasets.exit_at_once, datasets.exit_politely]
HANGS = [datasets.sleep, datasets.hold_the_gil, datasets.stop]


def ours(dataset, **options):
    return DataLoader(dataset, 4, **{"num_workers": 2, "generator": seeded(), **options})


def undisturbed(dataset, count=2, **options):
    return epochs(TorchLoader(dataset, 4, num_workers=2, generator=seeded(), **options), count)


@pytest.mark.parametrize("act", DEATHS + HANGS, ids=lambda act: act.__name__)
def test_halfway_through_a_slab(act, tmp_path, caplog, capfd):
    options = {"shuffle": True, "persistent_workers": True}
    dataset = Troubled(Trouble(tmp_path, [22], act), width=WIDE)
    loader = ours(dataset, sample_timeout=SLOWNESS if act in HANGS else None, **options)
    assert_same(epochs(loader), undisturbed(Augmented(width=WIDE), **options))
    (warning,) = logged(caplog)
    assert "sample 22 (file-22.jpg)" in warning
    assert loader.stats()["restarts"] == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("index", [0, 7, 39])
@pytest.mark.parametrize("kind", [Troubled, TroubledTogether])
def test_as_often_as_max_retries_allows(kind, index, tmp_path):
    loader = ours(kind(Trouble(tmp_path, [index], datasets.kill, times=2)), worker_init_fn=np.random.seed)
    assert_same(epochs(loader, 1), undisturbed(Augmented(), 1, worker_init_fn=np.random.seed))


def test_under_forkserver(tmp_path):
    loader = ours(
        Troubled(Trouble(tmp_path, [22], datasets.kill), width=WIDE), multiprocessing_context="forkserver"
    )
    assert_same(epochs(loader, 1), undisturbed(Augmented(width=WIDE), 1))


def test_while_its_reply_is_pickled(tmp_path):
    trouble = Trouble(tmp_path, [8], datasets.kill)

    class Last:
        def __init__(self, index):
            self.index = index

        def __reduce__(self):
            trouble(self.index)
            return int, (self.index,)

    loader = ours(Augmented(width=WIDE), batch_transform=lambda batch: [*batch, Last(int(batch[0][0]))])
    assert_same([[batch[:3] for batch in loader]], undisturbed(Augmented(width=WIDE), 1))
    assert loader.stats()["restarts"] == 1


@pytest.mark.parametrize("victim", ["worker 1", "supervisor"])
@pytest.mark.parametrize("dataset", [Augmented(60, WIDE), StatefulStream(60)], ids=["map", "stream"])
def test_from_outside_within_and_between_epochs(victim, dataset, caplog):
    def strike():
        doomed = [the(f"slabloader {victim}"), the("slabloader worker 1")]
        doomed[0].kill()
        assert wait_until(lambda: all(map(is_gone, doomed)))

    loader = ours(dataset, persistent_workers=True)
    iterator = iter(loader)
    first = [next(iterator) for _ in range(3)]
    strike()
    first += iterator
    strike()
    assert_same([first, list(loader)], undisturbed(dataset, persistent_workers=True))
    assert len(logged(caplog)) == 2


def test_a_replacement_sees_the_dataset_as_it_was_at_iter(tmp_path):
    trouble = Trouble(tmp_path, [6], datasets.kill)
    dataset = Calls(lambda index: trouble(index) or dataset.version)
    dataset.version = 1
    iterator = iter(DataLoader(dataset, None, num_workers=1))
    dataset.version = 2
    assert list(iterator) == [1] * 8


def test_out_of_order(tmp_path):
    loader = ours(Troubled(Trouble(tmp_path, [3, 22], datasets.kill)), in_order=False)
    assert sorted(indices_of(loader)) == list(range(40))


@pytest.mark.parametrize(
    ("kind", "act", "told"),
    [
        (Troubled, datasets.segfault, ["SIGSEGV", "in segfault"]),
        (Troubled, datasets.kill, ["SIGKILL", "no out-of-memory kill"]),
        (Troubled, datasets.exit_at_once, ["exited with code 3"]),
        (Troubled, datasets.hold_the_gil, ["sample_timeout", "in hold_the_gil"]),
        (TroubledTogether, datasets.segfault, ["SIGSEGV", "in __getitems__"]),
    ],
)
def test_a_sample_that_keeps_killing(kind, act, told, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    trouble = Trouble(tmp_path, [13], act, times=3)
    timeout = 0.4 * SLOWNESS if act in HANGS else None
    loader = ours(kind(trouble), persistent_workers=True, sample_timeout=timeout)
    iterator = iter(loader)
    assert indices_of(next(iterator) for _ in range(3)) == list(range(12))
    with pytest.raises(WorkerError) as caught:
        next(iterator)
    for part in ("sample 13 (file-13.jpg)", "worker process 1 of rank 5", *told):
        assert part in str(caught.value)
    assert trouble.tries.count(13) == 3
    assert indices_of(iterator) == list(range(16, 40))
    assert indices_of(loader) == list(range(40))


def test_a_collate_function_that_keeps_killing_is_not_a_bad_sample():
    loader = ours(range(8), collate_fn=lambda _: datasets.kill(), on_error="skip", max_retries=0)
    with pytest.raises(WorkerError, match=r"preparing the batch of samples \[0, 1, 2, 3\]"):
        list(loader)


@pytest.mark.parametrize("act", [datasets.fail, datasets.segfault, datasets.exit_at_once])
def test_a_failure_to_start_is_reported_at_once(act, tmp_path):
    trouble = Trouble(tmp_path, [1], act)
    loader = ours(Augmented(), worker_init_fn=trouble, persistent_workers=True)
    with pytest.raises((WorkerError, ValueError), match="worker_init_fn"):
        list(loader)
    assert trouble.tries.count(1) == 1
    assert indices_of(loader) == list(range(40))


@pytest.mark.parametrize("times", [1, 99])
def test_a_kill_while_starting_is_tried_again_within_max_retries(times, tmp_path):
    trouble = Trouble(tmp_path, [1], datasets.kill, times)
    loader = ours(Augmented(), worker_init_fn=trouble)
    if times == 1:
        assert_same(epochs(loader, 1), undisturbed(Augmented(), 1))
    else:
        with pytest.raises(WorkerError, match="while starting"):
            list(loader)
        assert trouble.tries.count(1) == 3


@pytest.mark.parametrize("seeding", ["torch", "sample"])
@pytest.mark.parametrize("times", [1, 99])
def test_sample_timeout_covers_worker_init_fn(times, seeding, tmp_path):
    trouble, options = Trouble(tmp_path, [0], datasets.sleep, times), {"num_workers": 1, "seeding": seeding}
    loader = ours(Augmented(), worker_init_fn=trouble, sample_timeout=0.4, max_retries=1, **options)
    if times == 1:
        assert indices_of(loader) == list(range(40))
    else:
        with pytest.raises(WorkerError, match=r"(?s)in worker_init_fn.*Raise it.*in sleep"):
            list(loader)
    assert trouble.tries.count(0) == 2


@pytest.mark.parametrize("index", [0, 10, 115])
def test_a_stream_with_a_state_is_replayed(index, tmp_path):
    loader = ours(TroubledStatefulStream(Trouble(tmp_path, [index], datasets.kill)), persistent_workers=True)
    assert_same(epochs(loader), undisturbed(StatefulStream(), persistent_workers=True))
    assert loader.stats()["restarts"] == 1


def test_a_replaced_worker_repeats_its_streams_shuffle(tmp_path):
    expected = undisturbed(datasets.ShuffledStatefulStream(), 1)
    late = indices_of(expected[0][4:5])[:1]
    loader = ours(datasets.TroubledShuffledStream(Trouble(tmp_path, late, datasets.kill)))
    assert_same([list(loader)], expected)
    assert loader.stats()["restarts"] == 1


def test_a_stream_goes_on_from_an_abandoned_epoch_when_its_worker_dies(tmp_path):
    def second_epoch(loader):
        next(iter(loader))
        return list(loader)

    options = {"num_workers": 1, "persistent_workers": True}
    expected = second_epoch(TorchLoader(datasets.CountingStream(), 4, generator=seeded(), **options))
    stream = datasets.TroubledCountingStream(Trouble(tmp_path, indices_of(expected)[:1], datasets.kill))
    loader = DataLoader(stream, 4, generator=seeded(), **options)
    assert_same(second_epoch(loader), expected)
    assert loader.stats()["restarts"] == 1


def test_a_stream_keeps_its_state_when_its_worker_is_recycled_at_its_end():
    loader = ours(datasets.CountingStream(10), persistent_workers=True, worker_memory_limit="1 B")
    assert_same(epochs(loader), undisturbed(datasets.CountingStream(10), persistent_workers=True))


def test_a_stream_with_no_state_is_read_again(tmp_path):
    loader = ours(TroubledStream(Trouble(tmp_path, [10], datasets.kill)), persistent_workers=True)
    assert_same(epochs(loader), undisturbed(Stream(), persistent_workers=True))
    assert loader.stats()["restarts"] == 1


def test_without_a_timeout_a_stuck_worker_is_reported_and_left(monkeypatch, caplog):
    monkeypatch.setattr(start_method, "REPORT_AFTER_S", 0.3)
    go = FORK.Event()
    caplog.handler.addFilter(lambda record: ("sample 5" in record.getMessage() and go.set()) or True)

    def stuck_here(index):
        return go.wait() and index if index == 5 else index

    try:
        loader = DataLoader(Calls(stuck_here), None, num_workers=1)
        assert list(loader) == list(range(8))
    finally:
        caplog.handler.filters.clear()
    assert any("loading sample 5" in line and "in stuck_here" in line for line in logged(caplog))
    assert loader.stats()["restarts"] == 0


def test_a_slow_trainer_and_a_long_batch_are_no_hang():
    dataset = Calls(lambda index: time.sleep(0.1) or index, 16)
    loader = DataLoader(dataset, 8, num_workers=2, sample_timeout=0.6)
    iterator = iter(loader)
    next(iterator)
    time.sleep(1)
    assert len(list(iterator)) == 1
    assert loader.stats()["restarts"] == 0


def test_after_a_timeout_the_next_epoch_does_not_wait_for_the_stuck_worker(tmp_path):
    loader = ours(Troubled(Trouble(tmp_path, [5], datasets.sleep)), persistent_workers=True, timeout=SLOWNESS)
    with pytest.raises(RuntimeError, match="timed out"):
        list(loader)
    assert indices_of(loader) == list(range(40))


class Leaky(Augmented):
    leaked = ()

    def __getitem__(self, index):
        self.leaked = (self.leaked, np.ones(1 << 20))
        return super().__getitem__(index)


def test_a_leaking_worker_is_recycled(caplog):
    loader = ours(Leaky(), worker_memory_limit="80 MB", max_retries=0)
    assert_same(epochs(loader, 1), undisturbed(Augmented(), 1))
    lines = logged(caplog)
    if not tells_shared_pages():
        assert "does not tell which pages" in lines.pop(0)
    named = [index for line in lines for index in line.partition(" held")[0].split(",")]
    assert 2 <= loader.stats()["restarts"] == len(named) <= 4  # two that retire together share a warning
    assert "worker_memory_limit" in lines[0]


def test_slabs_do_not_count_as_a_workers_memory():
    loader = ours(Augmented(width=3_000_000), worker_memory_limit="80 MB")
    assert sum(1 for _ in loader) == 10
    assert loader.stats()["restarts"] == 0


def test_deaths_leak_no_slabs(tmp_path):
    tries = Tries(tmp_path)

    def load(index):
        if index % 4 == 3 and tries.add(index) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.zeros(1 << 18)

    loader = DataLoader(Calls(load, 120), 4, num_workers=1, prefetch_factor=1)
    assert sum(1 for _ in loader) == loader.stats()["restarts"] == 30
    assert loader.stats()["pool_bytes"] <= 4 * (4 << 20)


def test_many_more_workers_than_cores():
    iterator = iter(DataLoader(Augmented(400), 2, num_workers=32))
    first = next(iterator)
    assert wait_until(lambda: len(titled("slabloader worker")) == 32)
    assert indices_of([first, *iterator]) == list(range(400))


@pytest.mark.parametrize(
    "victim", [datasets.kill, lambda: os.kill(os.getppid(), signal.SIGKILL) or datasets.sleep()]
)
def test_a_replacement_goes_on_when_memory_is_short(victim, tmp_path):
    trouble = Trouble(tmp_path, [1], victim)
    dataset = Calls(lambda index: trouble(index) or np.full((index + 1) * 200_000, index, np.uint8), 4)
    assert [int(batch[0, 0]) for batch in DataLoader(dataset, num_workers=1, prefetch_memory=1)] == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("recycled", [False, True])
def test_a_thread_of_the_datasets_does_not_keep_a_leaving_worker(recycled, tmp_path, monkeypatch):
    def leave():
        threading.Thread(target=datasets.sleep).start()
        leave.leaked = np.ones(100_000_000, np.uint8) if recycled else datasets.exit_politely()

    monkeypatch.setattr(worker, "_EXIT_GRACE_S", 0.1)
    loader = ours(Troubled(Trouble(tmp_path, [5], leave)), worker_memory_limit="80 MB")
    assert indices_of(loader) == list(range(40))
    assert loader.stats()["restarts"] == 1


def test_a_description_that_hangs_as_its_sample_did(tmp_path, monkeypatch):
    monkeypatch.setattr(recovery, "_DESCRIBE_S", 0.05)
    dataset, go = Troubled(Trouble(tmp_path, [5], datasets.sleep)), threading.Event()
    dataset.describe = lambda _: go.wait()
    loader = ours(dataset, sample_timeout=0.5 * SLOWNESS, max_retries=0, on_error="skip")
    assert len(indices_of(loader)) == 39
    go.set()
