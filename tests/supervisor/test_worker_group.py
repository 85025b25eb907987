"""A crew in this process: starting, faults, stalls and closing."""

import functools
import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

from slabwatch import cgroups, core, linux
from slabwatch.workers import Exited, Stalled, WorkerGroup, private_memory
from tests.leaks import wait_until
from tests.supervisor import targets
from tests.supervisor.groups import ask, await_events, tell
from tests.supervisor.programs import outlast, running

pytestmark = pytest.mark.native
every_method = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
STUCK = ["stuck_in_sleep", "stuck_in_c", "stuck_under_sigstop"]


@every_method
def test_a_dead_worker_is_reported_with_all_it_started_gone_and_is_replaced(start, method):
    crew = start(2, method)
    pids = [ask(crew, index, "os.getpid()") for index in range(2)]
    assert wait_until(lambda: crew.pids() == pids)
    doomed, spared = (ask(crew, index, "start_daemons()") for index in range(2))
    os.kill(pids[0], signal.SIGKILL)
    [event] = await_events(crew)
    assert event == Exited(0, pids[0], None, 9, "died", False, "", (3, *[0] * 7), True) == crew.exited(0)
    assert not any(map(running, doomed)) and all(map(running, spared))
    crew.restart(0)
    assert ask(crew, 0, "(seat.index, seat.heartbeat[0])") == (0, 1)
    crew.close()
    assert not any(map(running, [*pids, *spared]))


@pytest.mark.parametrize(
    ("code", "description", "stack"),
    [
        ("crash()", "was killed by SIGSEGV", "in crash"),
        ("os._exit(3)", "exited with code 3", ""),
        ("1 / 0", "exited with code 1", "ZeroDivisionError"),
    ],
)
def test_how_a_worker_died(start, capfd, code, description, stack):
    tell(crew := start(), 0, code)
    [event] = await_events(crew)
    assert event.describe() == description
    assert stack in event.stack and "pytest" not in event.stack
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_that_fails_to_start_is_reported_once(start, method):
    [event] = await_events(crew := start(1, method, targets.FailsToLoad()))
    assert (event.exit_code, event.heartbeat[0]) == (1, 0)
    assert "cannot be loaded" in event.stack and crew.pids() == [None]


def test_an_unpicklable_target_raises_here(start):
    with pytest.raises(Exception, match="lambda"):
        start(1, "spawn", lambda seat: None)


@every_method
def test_a_queue_that_the_target_holds_works(start, method):
    queue = multiprocessing.get_context(method).Queue()
    queue.put("before")  # its feeder thread is what a raw fork would lose
    assert queue.get(timeout=20) == "before"
    crew = start(1, method, functools.partial(targets.serve_with, queue))
    ask(crew, 0, "shared.put('from the worker')")
    assert queue.get(timeout=20) == "from the worker"
    queue.close()
    queue.join_thread()


def test_a_replacement_sees_the_target_as_it_was_at_the_start(start):
    crew = start(target=functools.partial(targets.serve_with, state := ["then"]))
    state[0] = "now"
    crew.kill(0)
    assert await_events(crew)[0].cause == "killed"
    crew.restart(0)
    assert ask(crew, 0, "shared") == ["then"]


@every_method
def test_a_killed_supervisor_takes_everything_along_and_is_replaced(start, method):
    crew = start(3, method, targets.start_daemons_and_stick, grace=0)
    assert [os.read(crew.channel(index), 1) for index in range(3)] == [b"1"] * 3
    below = [each.pid for each in psutil.Process(crew.supervisor_pid).children(recursive=True)]
    os.kill(crew.supervisor_pid, signal.SIGKILL)
    assert [(event.cause, event.gone) for event in await_events(crew, 3)] == [("supervisor", True)] * 3
    assert len(below) == 9 and not any(map(running, below))
    crew.restart(1)
    assert os.read(crew.channel(1), 1) == b"1"


def test_stuck_workers_are_killed_with_their_stacks_and_others_are_not(start):
    crew = start(5, stall_timeout=0.3)
    for index, name in enumerate(STUCK):
        tell(crew, index, f"{name}()")
    ask(crew, 3, "make_progress(seat, 0.6)")  # and the last one is idle
    events = await_events(crew, 3)
    assert [(event.index, event.cause) for event in events] == [(index, "stalled") for index in range(3)]
    assert all(f"in {name}" in event.stack for name, event in zip(STUCK, events, strict=True))
    assert ask(crew, 4, "'alive'") == "alive"


def test_without_a_timeout_stuck_workers_are_reported_once_and_left(start):
    crew = start(3, report_after=0.1, grace=0)
    for index, name in enumerate(STUCK):
        tell(crew, index, f"{name}()")
    events = []
    while len(events) < 3:  # a slow start is reported too
        events += [event for event in await_events(crew) if event.heartbeat[1]]
    events.sort(key=lambda event: event.index)
    assert all(isinstance(event, Stalled) and running(event.pid) for event in events)
    assert all(f"in {name}" in event.stack for name, event in zip(STUCK, events, strict=True))
    outlast(0.1)
    assert crew.events() == []
    assert psutil.Process(events[2].pid).status() == psutil.STATUS_STOPPED


def test_a_worker_that_outlasts_sigkill_is_named_and_not_waited_for(start, monkeypatch):
    monkeypatch.setattr(core, "send_signal", lambda pid, signum: True)  # as if it were stuck in the kernel
    monkeypatch.setattr(linux, "PATIENCE", 0.05)
    crew = start(report_after=0.4)
    pid = ask(crew, 0, "os.getpid()")
    tell(crew, 0, "stuck_in_sleep()")
    crew.kill(0)
    while not crew.exited(0):
        await_events(crew)
    assert f"process {pid} survived SIGKILL" in crew.exited(0).describe()
    crew.restart(0)
    assert ask(crew, 0, "os.getpid()") != pid and running(pid)
    crew.close()
    assert wait_until(lambda: not running(pid))


def test_a_sigkill_is_the_oom_killers_only_if_its_counter_rose(start, monkeypatch, tmp_path):
    (counter := tmp_path / "memory.events").write_text("oom 9\noom_kill 4\n")
    monkeypatch.setattr(cgroups, "oom_counter_file", lambda: str(counter))
    crew, verdicts = start(), []
    for count in (4, 5, 5):
        pid = ask(crew, 0, "os.getpid()")
        counter.write_text(f"oom 9\noom_kill {count}\n")
        os.kill(pid, signal.SIGKILL)
        verdicts.append(await_events(crew)[0].oom_killed)
        crew.restart(0)
    assert verdicts == [False, True, False]


def test_workers_carry_on_through_a_schedulers_signals_but_their_programs_do_not(start):
    crew = start()
    worker, child = ask(crew, 0, "os.getpid()"), ask(crew, 0, "start_daemons()")[0]
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        os.kill(worker, signum)
        os.kill(crew.supervisor_pid, signum)
    os.kill(child, signal.SIGTERM)
    assert ask(crew, 0, "children[0].wait()") == -signal.SIGTERM
    assert crew.events() == []


@every_method
def test_close_lets_workers_finish(start, tmp_path, method):
    crew = start(1, method, functools.partial(targets.serve_and_tidy, tmp_path / "file"), grace=20)
    ask(crew, 0, "1")
    crew.close()
    assert [(tmp_path / name).read_text() for name in ("file", "file.open")] == ["finally", "flushed"]
    assert (crew.pids(), crew.events()) == ([None], [])
    with pytest.raises(ValueError, match="closed"):
        crew.channel(0)


def test_close_has_one_deadline_for_all(start):
    crew = start(12, grace=0.3)
    pids = [ask(crew, index, "os.getpid()") for index in range(12)]
    for index in range(12):
        tell(crew, index, f"{STUCK[index % 2]}()")
    assert wait_until(lambda: all(crew.heartbeat(index)[1] for index in range(12)))
    began = time.monotonic()
    crew.close()
    assert 0.29 <= time.monotonic() - began < 12 * 0.3
    assert not any(map(running, pids))


def test_close_ends_a_stopped_supervisor(start):
    crew = start()
    worker = ask(crew, 0, "os.getpid()")
    os.kill(crew.supervisor_pid, signal.SIGSTOP)
    crew.close()
    assert not running(worker)


@every_method
def test_a_crew_outlives_the_thread_that_started_it(start, method):
    def start_and_use():
        crews.append(start(1, method))
        ask(crews[0], 0, "1")

    crews = []
    thread = threading.Thread(target=start_and_use)
    thread.start()
    thread.join()
    assert wait_until(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
    crews[0].kill(0)
    assert await_events(crews[0])[0].cause == "killed"
    crews[0].restart(0)
    assert ask(crews[0], 0, "2") == 2


def test_a_fork_that_closes_and_drops_the_crew_harms_nothing():
    crew = WorkerGroup(targets.serve, 1, start_method="fork", title="test")
    if (pid := os.fork()) == 0:
        try:
            crew.close()
            del crew
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert (ask(crew, 0, "1"), crew.events()) == (1, [])


def test_one_crew_does_not_hold_another_open(start):
    first, second = start(grace=60), start()
    ask(second, 0, "1")
    began = time.monotonic()
    first.close()
    assert time.monotonic() - began < 30
    assert ask(second, 0, "2") == 2


def test_dropping_a_crew_at_once_leaves_nothing():
    for method in ["fork"] * 20 + ["spawn", "forkserver"]:
        supervisor = WorkerGroup(targets.serve, 2, start_method=method, title="test").supervisor_pid
        assert not psutil.pid_exists(supervisor)


def test_private_memory_counts_what_a_worker_allocates(start):
    crew = start()
    before = private_memory(pid := ask(crew, 0, "os.getpid()"))
    ask(crew, 0, "globals().update(kept=b'x' * (32 << 20))")
    assert private_memory(pid) - before >= 31 << 20
