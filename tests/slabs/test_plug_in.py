"""A Collator inside torch's own workers."""

import multiprocessing
import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from slabloader import Collator
from tests.slabs.helpers import BATCH, BATCH_BYTES, Ramp, in_child, in_shared_slab, is_batch


def assert_by_slab(batches, count=8):
    verdicts = [
        is_batch(x, at) and is_batch(y, at) and in_shared_slab(x) for at, (x, y) in enumerate(batches)
    ]
    assert verdicts == [True] * count


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.native), "spawn", "forkserver"])
def test_every_start_method(method):
    collator, workers = Collator(), 1 if method == "spawn" else 2
    assert_by_slab(
        DataLoader(Ramp(), BATCH, num_workers=workers, collate_fn=collator, multiprocessing_context=method)
    )
    assert collator.stats()["batches"] == 8


def test_two_loaders_on_one_collator():
    collator = Collator()
    train, validate = (
        DataLoader(Ramp(row=row), BATCH, num_workers=2, collate_fn=collator) for row in (8192, 9000)
    )
    pairs = list(zip(train, validate, strict=True))
    for batches in zip(*pairs, strict=True):
        assert_by_slab(batches)
    for at, (rows, _) in enumerate(train):  # as a validation run in the middle of an epoch
        if at == 3:
            assert_by_slab(validate)
        assert is_batch(rows, at)


def consume(collator):
    assert_by_slab(
        DataLoader(Ramp(), BATCH, num_workers=1, collate_fn=collator, multiprocessing_context="fork")
    )
    assert collator.stats()["batches"] == 8


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_each_rank_that_is_handed_the_collator_has_its_own_pool(method):
    collator = Collator()
    rank = multiprocessing.get_context(method).Process(target=consume, args=(collator,))
    rank.start()
    consume(collator)
    rank.join()
    assert rank.exitcode == 0
    rank.close()


def test_a_function_around_the_collator_sees_real_tensors():
    collator = Collator()

    def halve(samples):
        rows, labels = collator([(row * 2, label) for row, label in samples])
        return rows.div_(2), labels

    assert_by_slab(DataLoader(Ramp(), BATCH, num_workers=1, collate_fn=halve))


def test_two_collators_in_one_worker():
    first, second = Collator(), Collator()
    loader = DataLoader(Ramp(), BATCH, num_workers=1, collate_fn=lambda it: (first(it)[0], second(it)[0]))
    assert_by_slab(loader)


def test_a_collator_that_is_made_in_the_worker():
    loader = DataLoader(Ramp(2), BATCH, num_workers=1, collate_fn=lambda samples: Collator()(samples))
    assert [is_batch(rows, at) for at, (rows, _) in enumerate(loader)] == [True] * 2


def test_a_batch_that_the_worker_keeps_and_sends_again():
    collator, kept = Collator(), []

    def always_the_first(samples):
        kept.append(collator(samples))
        return kept[0]

    batches = DataLoader(Ramp(), BATCH, num_workers=1, collate_fn=always_the_first)
    assert [is_batch(rows, 0) for rows, _ in batches] == [True] * 8


def test_another_queue_in_the_worker_gets_a_copy():
    collator, side = Collator(), multiprocessing.get_context("fork").SimpleQueue()

    def also_to_the_side(samples):
        side.put((batch := collator(samples))[0])
        return batch

    loader = DataLoader(Ramp(3), BATCH, num_workers=1, collate_fn=also_to_the_side, persistent_workers=True)
    assert_by_slab(loader, 3)

    def read_without_the_pool():
        copies = [side.get() for _ in range(3)]
        assert all(is_batch(rows, at) and not in_shared_slab(rows) for at, rows in enumerate(copies))

    in_child(read_without_the_pool)
    side.close()


class Stream(IterableDataset):
    def __iter__(self):
        worker, ramp = torch.utils.data.get_worker_info().id, Ramp(7)
        return (ramp[index] for index in range(len(ramp)) if index // BATCH % 2 == worker)


def test_a_stream_whose_workers_end_at_different_times():
    assert_by_slab(DataLoader(Stream(), BATCH, num_workers=2, collate_fn=Collator()), 7)


@pytest.mark.native
def test_a_killed_workers_slabs_are_taken_back():
    collator = Collator()

    def start():
        torch.utils.data._utils.worker._worker_info = "a worker, but without torch's handler for its death"
        _held = [collator([Ramp()[0]] * BATCH) for _ in range(8)]
        os.kill(os.getpid(), signal.SIGKILL)

    worker = multiprocessing.get_context("fork").Process(target=start)
    worker.start()
    worker.join()
    worker.close()
    assert collator.stats()["pool_bytes"] == 8 * BATCH_BYTES
    assert_by_slab(DataLoader(Ramp(), BATCH, num_workers=1, collate_fn=collator))
    assert collator.stats()["pool_bytes"] == 8 * BATCH_BYTES
