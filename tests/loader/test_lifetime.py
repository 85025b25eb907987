"""close(), stats(), batch_transform and prefetch_memory."""

import functools
import gc
import multiprocessing
import os
import sys
import time
import weakref

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

from slabloader import DataLoader
from tests.leaks import resources, wait_until
from tests.loader import zoo
from tests.loader.datasets import Augmented, Calls, Tries
from tests.loader.helpers import every_mode, indices_of, logged, with_and_without_workers

MIB = 1 << 20


@every_mode
def test_close_frees_everything_and_the_loader_starts_again(mode):
    before = resources()
    with DataLoader(Augmented(width=20_000), 4, **mode) as loader:
        iterator = iter(loader)
        next(iterator)
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)
    del iterator
    assert resources() <= before
    assert loader.stats()["pool_bytes"] == 0
    assert indices_of(loader) == list(range(40))


@every_mode
def test_dropping_cleans_up_without_the_garbage_collector(mode):
    before = resources()
    gc.disable()
    try:
        for _ in range(10):
            next(iter(DataLoader(Augmented(width=20_000), 4, **mode)))
        assert resources() <= before
    finally:
        gc.enable()


def test_break_ends_the_workers_while_the_loader_lives():
    before = psutil.Process().children(recursive=True)
    loader = DataLoader(Augmented(), 4, num_workers=2)
    for _ in loader:
        titles = {" ".join(child.cmdline()).strip() for child in psutil.Process().children(recursive=True)}
        assert {"slabloader supervisor", "slabloader worker 0"} <= titles
        break
    assert psutil.Process().children(recursive=True) == before


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_finally_runs_and_its_files_are_flushed(workers, tmp_path):
    class Logging(IterableDataset):
        def __iter__(self):
            with open(tmp_path / "log", "w") as log:
                try:
                    yield from range(10**9)
                finally:
                    log.write("closed")

    for _ in DataLoader(Logging(), 4, num_workers=workers):
        break
    assert (tmp_path / "log").read_text() == "closed"


def test_a_forked_child_cannot_take_the_parents_batches():
    loader = DataLoader(Augmented(width=20_000), 4, num_workers=2, persistent_workers=True)
    iterator = iter(loader)
    first = next(iterator)

    def child():
        with pytest.raises(RuntimeError, match="parent process"):
            next(iterator)
        assert indices_of(loader) == list(range(40))
        loader.close()
        iterator.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    process.close()
    assert indices_of([first, *iterator]) == list(range(40))
    assert loader.stats()["restarts"] == 0


@pytest.mark.native
@with_and_without_workers
def test_a_reused_buffer_gives_each_samples_own_values(workers):
    scratch = torch.zeros(20_000)
    (batch,) = DataLoader(Calls(lambda index: scratch.fill_(index)), 8, num_workers=workers)
    assert torch.equal(batch, torch.arange(8.0)[:, None].expand(8, 20_000))


@pytest.mark.native
def test_each_sample_is_dropped_once_written_and_no_reference_is_leaked():
    alive, index = weakref.WeakSet(), ("an", "index")

    def load(_):
        assert len(alive) == 0
        alive.add(sample := torch.zeros(3))
        return sample

    loader = DataLoader(Calls(load), 4, sampler=[index] * 8)
    counts = []
    for _ in range(3):
        assert len(list(loader)) == 2
        counts.append(sys.getrefcount(index))
    assert counts[1] == counts[2]


@pytest.mark.native
def test_messages_of_any_size_arrive_whole():
    keys = ["x" * size for size in (0, 1, 131_060, 131_072, 3_000_000, 5)]
    assert list(DataLoader(Calls(lambda key: key), None, sampler=keys, num_workers=1)) == keys


@with_and_without_workers
@pytest.mark.parametrize("dataset", [TensorDataset(torch.arange(6)), [(index,) for index in range(6)]])
def test_batch_transform_runs_where_the_batch_is_made(workers, dataset):
    loader = DataLoader(
        dataset, 3, num_workers=workers, batch_transform=lambda b: (b[0].flip(0), os.getpid())
    )
    batches = list(loader)
    assert indices_of(batches) == [2, 1, 0, 5, 4, 3]
    assert (batches[0][1] == os.getpid()) == (workers == 0)


@with_and_without_workers
def test_stats(workers, caplog):
    def load(index):
        time.sleep(0.3 * (index == 11))
        return {"image": np.zeros(50_000), "mixed": index if index % 2 else np.float32(0.5)}

    loader = DataLoader(Calls(load, 20), 4, num_workers=workers)
    list(loader)
    stats = loader.stats()
    assert (stats["batches"], stats["samples"], stats["restarts"], stats["pinned"]) == (5, 20, 0, False)
    assert stats["fallbacks"] == {'batch["mixed"]': {"mixed types": 5}}
    assert min(stats["fetch_s"], dict(stats["slowest_samples"])[11]) >= 0.29
    assert min(stats["wait_s"], stats["collate_s"], stats["pool_bytes"]) > 0
    assert len(logged(caplog)) == 1


@pytest.mark.parametrize(("cap", "ahead"), [("9 MiB", 2), (1, 1), (None, 8)])
def test_prefetch_memory_is_kept(cap, ahead, tmp_path):
    tries = Tries(tmp_path)
    dataset = Calls(lambda index: np.full(4 * MIB, tries.add("any") * 0 + index, np.uint8), 20)
    loader = DataLoader(dataset, num_workers=2, prefetch_factor=4, prefetch_memory=cap)
    for number, batch in enumerate(loader, 1):
        assert int(batch[0, -1]) == number - 1
        assert wait_until(lambda: tries.count("any") >= min(number + ahead, 20))  # noqa: B023
        assert tries.count("any") <= number + ahead
    assert loader.stats()["pool_bytes"] <= (ahead + 4) * 4 * MIB


def test_batches_that_turn_out_larger_wait_for_room():
    dataset = Calls(lambda index: np.full(8 * MIB if index else 1, index, np.uint8), 9)
    loader = DataLoader(dataset, num_workers=4, prefetch_memory="9 MiB", sample_timeout=5)
    assert [int(batch[0, -1]) for batch in loader] == list(range(9))
    assert loader.stats()["restarts"] == 0


def test_closed_from_inside_a_batch():
    box = []
    box.append(DataLoader(Calls(lambda index: box.pop().close() or index if index == 1 else index), 4))
    with pytest.raises(RuntimeError, match="closed"):
        list(box[0])


@with_and_without_workers
def test_old_indices_and_old_states_of_the_sampler_are_let_go(workers):
    iterator = iter(DataLoader(range(500), sampler=Counting(), num_workers=workers, snapshot_every_n_steps=1))
    assert len(list(iterator)) == 500
    source = iterator._epoch.source
    assert len(source._batches) < 30 and 0 < len(source.state.snapshots) < 30


class Counting(zoo.Items):
    def __init__(self):
        super().__init__(range(500))


def test_close_frees_batches_that_had_arrived_and_were_not_yet_due():
    before, second_is_loaded = resources(), multiprocessing.get_context("fork").Event()

    def load(index):
        if index == 3:
            second_is_loaded.set()
        return index or second_is_loaded.wait(), torch.zeros(20_000)

    with DataLoader(Calls(load), None, num_workers=2, timeout=60) as loader:  # a timeout hears every worker
        iterator = iter(loader)
        next(iterator)
    assert len(resources() - before) == 1  # the pool's table, which goes with the iterator


@with_and_without_workers
def test_stats_show_a_collate_function_that_ran_in_the_place_of_ours(workers, caplog):
    loader = DataLoader(range(8), 4, num_workers=workers, collate_fn=functools.partial(sorted, reverse=True))
    assert list(loader) + list(loader) == [[3, 2, 1, 0], [7, 6, 5, 4]] * 2
    loader.collate_fn = torch.utils.data.default_collate
    list(loader)
    assert loader.stats()["fallbacks"] == {"batch": {"collate_fn sorted": 4}}
    unbatched = DataLoader(range(8), None, num_workers=workers)
    list(unbatched)
    assert unbatched.stats()["fallbacks"] == {} and not logged(caplog)


@with_and_without_workers
def test_stats_tell_a_waiting_sample_from_a_working_one(workers):
    loader = DataLoader(Calls(lambda index: time.sleep(0.02) or index, 4), 2, num_workers=workers)
    list(loader), list(loader)
    stats = loader.stats()
    assert stats["epochs"] == 2 and 0 < stats["cpu_share"] < 0.5
    assert 0.04 < stats["start_s"] < stats["wait_share"] * stats["loop_s"] <= stats["loop_s"]
