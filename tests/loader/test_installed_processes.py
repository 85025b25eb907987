"""Under install(), forks of the trainer and processes inside workers behave as they do with torch."""

import atexit
import multiprocessing
import tempfile
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import slabloader

FORK = multiprocessing.get_context("fork")


class Calling:
    def __init__(self, function, length):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def both_ways(program):
    torch.manual_seed(0)
    theirs = program()
    slabloader.install()
    try:
        torch.manual_seed(0)
        return theirs, program()
    finally:
        slabloader.uninstall()


def in_a_process(function):
    results = FORK.SimpleQueue()
    process = FORK.Process(target=lambda: results.put(function()))
    process.start()
    process.join()
    assert process.exitcode == 0
    return results.get()


def test_a_fork_iterates_a_loader_whose_persistent_workers_are_its_parents():
    def program():
        dataset = Calling(lambda index: torch.full((20_000,), index) + torch.rand(1), 8)
        loader = DataLoader(
            dataset, 2, shuffle=True, num_workers=2, persistent_workers=True, multiprocessing_context=FORK
        )

        def epoch():
            return [batch[:, 0].tolist() for batch in loader]

        first, in_the_fork = epoch(), in_a_process(lambda: [epoch(), epoch()])
        return first, in_the_fork, [[int(value) for value in batch] for batch in epoch()]

    theirs, ours = both_ways(program)
    assert ours == theirs


@pytest.mark.filterwarnings("ignore:.*parallel loops cannot be called")
def test_joblib_keeps_its_jobs_in_the_seeded_worker():
    dataset = Calling(lambda _: joblib.Parallel(2)([joblib.delayed(lambda: np.random.rand())()] * 2), 2)
    theirs, ours = both_ways(
        lambda: list(DataLoader(dataset, None, num_workers=1, multiprocessing_context=FORK))
    )
    assert ours == theirs


def test_a_workers_exit_functions_run_only_where_torchs_do(tmp_path):
    def program():
        mark = Path(tempfile.mkdtemp(dir=tmp_path)) / "ran"
        dataset = Calling(lambda _: bool(atexit.register(mark.touch)), 1)
        return list(DataLoader(dataset, None, num_workers=1, multiprocessing_context=FORK)), mark.exists()

    theirs, ours = both_ways(program)
    assert ours == theirs


@pytest.mark.native
def test_a_worker_may_still_start_a_process():
    dataset = Calling(lambda index: in_a_process(lambda: index + 1), 2)
    slabloader.install()
    try:
        assert list(DataLoader(dataset, None, num_workers=1, multiprocessing_context=FORK)) == [1, 2]
    finally:
        slabloader.uninstall()
