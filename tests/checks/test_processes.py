"""What a worker inherits from the trainer's process: its cores, and its pools without their threads."""

import concurrent.futures
import os
import threading
import time

import pytest

import slabloader
from slabloader.loader.execution.process import start_method
from tests.checks.helpers import Rows
from tests.leaks import wait_until


@pytest.fixture
def cores(monkeypatch):
    """Those that this process had. It is now bound to the first."""
    if len(before := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two cores")
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", str(len(before)))
    os.sched_setaffinity(0, before[:1])
    yield before
    os.sched_setaffinity(0, before)


def test_workers_that_inherit_one_core(warnings_of, cores):
    (warning,) = warnings_of(range(16))
    assert f"All 2 workers are confined to core {cores[0]}" in warning and "OMP_PROC_BIND='true'" in warning
    assert os.sched_getaffinity(0) == {cores[0]}


def test_workers_that_are_freed_or_spread_or_alone(warnings_of, cores):
    assert warnings_of(range(16), worker_init_fn=lambda _: os.sched_setaffinity(0, cores)) == []
    assert warnings_of(range(16), worker_init_fn=lambda at: os.sched_setaffinity(0, [cores[at]])) == []
    assert warnings_of(range(16), 4, 1) == []


def test_a_job_that_was_given_one_core(warnings_of, cores, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert warnings_of(range(16)) == []


def through_the_pool(rows, index):
    return rows.pool.submit(abs, index).result()


def test_a_worker_that_waits_for_a_pool_from_before_the_fork():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        rows = Rows(through_the_pool, pool=pool)
        assert rows[3] == 3
        with pytest.raises(
            slabloader.WorkerError, match=r"(?s)deadlocked.*waited for dataset.pool.*through_the_pool"
        ):
            list(slabloader.DataLoader(rows, 4, num_workers=1))


def test_the_same_wait_is_only_suspected_while_another_thread_runs(said, monkeypatch):
    def start_a_thread(_):
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()

    monkeypatch.setattr(start_method, "REPORT_AFTER_S", 0.3)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        rows = Rows(through_the_pool, pool=pool)
        assert rows[3] == 3
        with slabloader.DataLoader(
            rows, 4, num_workers=1, timeout=0.2, worker_init_fn=start_a_thread
        ) as loader:
            iterator = iter(loader)

            def has_warned():
                with pytest.raises(RuntimeError, match="timed out"):
                    next(iterator)
                return said()

            assert wait_until(has_warned, timeout=90)
            iterator._workers[0].kill()
    assert "waits for dataset.pool" in said()[0] and "through_the_pool" in said()[0]


def test_a_pool_that_starts_its_threads_in_the_worker(warnings_of):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert warnings_of(Rows(through_the_pool, pool=pool)) == []
