import functools
import logging
import multiprocessing
import os
import signal
import subprocess
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from slabloader import SharedCache
from slabloader.datasets.cache import fill
from tests.datasets.helpers import Logged, assert_same, sample
from tests.leaks import wait_until
from tests.supervisor.programs import running


@pytest.mark.parametrize("workers", [None, 0, 3])
def test_fill_loads_each_sample_once(workers, tmp_path, capsys):
    dataset = Logged(tmp_path / "log")
    cache = SharedCache(dataset, transform=dict.items)
    cache[5]
    assert cache.fill(workers) is cache
    assert "40/40" in capsys.readouterr().err
    assert cache.fill(workers, progress=False).stats()["cached"] == 40
    assert capsys.readouterr() == ("", "")
    assert_same([dict(items) for items in cache], [sample(index) for index in range(40)])
    assert dataset.loads() == list(range(40))


def test_ranks_share_the_work(start, key, tmp_path):
    def rank(pipe):
        def meet_once(index):
            if not met:
                met.append(pipe.send(index))
                pipe.recv()

        met = []
        cache = SharedCache(Logged(tmp_path / "log", before_load=meet_once), key=key)
        pipe.send(cache.fill(1, progress=False).stats()["cached"])

    pipes = [start(rank)[1] for _ in range(2)]
    assert {pipe.recv() for pipe in pipes} == {0, 1}
    for pipe in pipes:
        pipe.send("go")
    assert [pipe.recv() for pipe in pipes] == [40, 40]
    assert len(Logged(tmp_path / "log").loads()) <= 42  # a rank that is held up is not waited for


def test_bad_samples_are_passed_over_and_tried_by_the_next_fill(tmp_path, caplog):
    def fail(index):
        if index == 3:
            raise OSError("corrupt")
        if index == 20:
            os.kill(os.getpid(), signal.SIGKILL)

    dataset = Logged(tmp_path / "log", before_load=fail)
    cache = SharedCache(dataset).fill(2, progress=False)
    assert dataset.loads() == sorted([*range(40), 20])
    assert "died with signal 9" in caplog.messages[0]
    assert "2 of 40 samples could not be cached (3, 20)" in caplog.messages[-1]
    with pytest.raises(OSError, match="corrupt"):
        cache[3]
    dataset.before_load = None
    assert cache.fill(2, progress=False).stats()["cached"] == 40


def test_workers_that_keep_dying_end_the_fill(tmp_path):
    cache = SharedCache(Logged(tmp_path / "log", before_load=lambda index: os._exit(3)))
    with pytest.raises(RuntimeError, match="keep dying, the last with exit code 3"):
        cache.fill(1, progress=False)


@pytest.mark.parametrize("max_bytes", [0, "50 kB"])
def test_fill_stops_when_the_cache_is_full(max_bytes, tmp_path, caplog):
    dataset = Logged(tmp_path / "log")
    SharedCache(dataset, max_bytes=max_bytes).fill(2, progress=False)
    assert len(dataset.loads()) <= 16
    assert ["full at" in message for message in caplog.messages] == [True]


def test_a_stall_is_reported_with_its_sample_and_stack(tmp_path, monkeypatch):
    monkeypatch.setattr(fill, "STALL_S", 0.01)
    flag = tmp_path / "reported"

    def watch(record):
        if "one of the samples [0]" in record.getMessage() and "in wait_until" in record.getMessage():
            flag.touch()

    monkeypatch.setattr(logging.getLogger("slabloader"), "filters", [watch])
    dataset = Logged(tmp_path / "log", length=1, before_load=lambda index: wait_until(flag.exists))
    SharedCache(dataset).fill(1, progress=False)
    assert flag.exists()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_workers_and_what_they_started_end_with_their_caller(how, start, tmp_path):
    def caller(pipe):
        def hang(index):
            program = subprocess.Popen(["sleep", "100"], start_new_session=True)
            pipe.send([os.getppid(), os.getpid(), program.pid])
            program.wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        # With no end to the grace, only a kill can end a worker that is in a sample.
        fill.WorkerGroup = functools.partial(fill.WorkerGroup, grace=1000)
        try:
            SharedCache(Logged(tmp_path / "log", before_load=hang)).fill(1, progress=False)
        except KeyboardInterrupt:
            pipe.recv()

    process, pipe = start(caller)
    pids = pipe.recv()
    assert all(map(running, pids))
    os.kill(process.pid, how)
    assert wait_until(lambda: not any(map(running, pids)))


def test_ctrl_c_just_after_a_fork_leaves_no_worker(start, tmp_path):
    def caller(pipe):
        own = psutil.Process()
        cache = SharedCache(Logged(tmp_path / "log", before_load=lambda index: time.sleep(100)))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        try:
            cache.fill(1, progress=False)
        except KeyboardInterrupt:
            pipe.send(len(own.children(recursive=True)))

    assert start(caller)[1].recv() == 0


def test_a_dataset_may_start_processes_and_even_leave_one_running(tmp_path, monkeypatch):
    def use_a_process(index):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100 * index])
        process.start()
        process.join(0 if index else None)

    monkeypatch.setattr(fill, "WorkerGroup", functools.partial(fill.WorkerGroup, grace=0))
    cache = SharedCache(Logged(tmp_path / "log", length=2, before_load=use_a_process))
    assert cache.fill(1, progress=False).stats()["cached"] == 2


class Whereabouts:
    """Each sample says where it was loaded."""

    was_pickled = False

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return os.getpid(), torch.get_num_threads(), self.was_pickled

    def __reduce__(self):
        return Whereabouts, (), {"was_pickled": True}


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_start_by_the_programs_method_and_have_one_thread(method):
    threads = torch.get_num_threads()
    multiprocessing.set_start_method(method, force=True)
    torch.set_num_threads(2)
    try:
        [(pid, its_threads, was_pickled)] = set(SharedCache(Whereabouts()).fill(1, progress=False))
    finally:
        multiprocessing.set_start_method("fork", force=True)
        torch.set_num_threads(threads)
    assert (pid != os.getpid(), its_threads, was_pickled) == (True, 1, method != "fork")


@pytest.mark.parametrize(("ranks", "workers"), [("", 8), ("4", 2), ("64", 1), ("0", 8)])
def test_by_default_the_ranks_share_the_cores(ranks, workers, monkeypatch):
    def no_group(target, count, **options):
        raise LookupError(count)

    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setattr(fill, "visible_cpus", lambda: 8)
    monkeypatch.setattr(fill, "WorkerGroup", no_group)
    with pytest.raises(LookupError, match=f"^{workers}$"):
        SharedCache(Whereabouts()).fill(progress=False)


def test_a_daemonic_process_such_as_torchs_worker_fills_by_itself():
    cache = SharedCache(Whereabouts())
    loader = DataLoader(
        [0], num_workers=1, worker_init_fn=lambda _: cache.fill(2, False), collate_fn=lambda _: os.getpid()
    )
    assert list(loader) == list({pid for pid, _, _ in cache})


def test_a_bad_worker_count():
    with pytest.raises(ValueError, match="num_workers"):
        SharedCache([1]).fill(-1)
