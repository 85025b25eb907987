"""A group in this process: starting, faults, stalls and closing."""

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
from tests.leaks import SLOWNESS, has_subreapers, wait_until
from tests.supervisor import targets
from tests.supervisor.groups import ask, await_events, end, tell
from tests.supervisor.programs import outlast, running

pytestmark = pytest.mark.native
every_method = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
STUCK = ["stuck_in_sleep", "stuck_in_c", "stuck_under_sigstop"]


@every_method
def test_a_dead_worker_is_reported_with_all_it_started_gone_and_is_replaced(start, method):
    group = start(2, method)
    pids = [ask(group, index, "os.getpid()") for index in range(2)]
    assert wait_until(lambda: group.pids() == pids)
    doomed, spared = (ask(group, index, "start_daemons()") for index in range(2))
    os.kill(pids[0], signal.SIGKILL)
    [event] = await_events(group)
    assert event == Exited(0, pids[0], None, 9, "died", False, "", (3, *[0] * 7), True) == group.exited(0)
    assert not any(map(running, doomed)) and all(map(running, spared))
    group.restart(0)
    assert ask(group, 0, "(context.index, context.heartbeat[0])") == (0, 1)
    group.close()
    assert not any(map(running, pids))
    end(spared)


@pytest.mark.parametrize(
    ("code", "description", "stack"),
    [
        ("crash()", "was killed by SIGSEGV", "in crash"),
        ("os._exit(3)", "exited with code 3", ""),
        ("1 / 0", "exited with code 1", "ZeroDivisionError"),
        pytest.param("{}['x' * 300_000]", "exited with code 1", "x\n[...]\nx", id="too long for a packet"),
    ],
)
def test_how_a_worker_died(start, capfd, code, description, stack):
    tell(group := start(), 0, code)
    [event] = await_events(group)
    assert event.describe() == description
    assert stack in event.stack and "pytest" not in event.stack
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_that_fails_to_start_is_reported_once(start, method):
    [event] = await_events(group := start(1, method, targets.FailsToLoad()))
    assert (event.exit_code, event.heartbeat[0]) == (1, 0)
    assert "cannot be loaded" in event.stack and group.pids() == [None]


def test_an_unpicklable_target_raises_here(start):
    with pytest.raises(Exception, match="lambda"):
        start(1, "spawn", lambda context: None)


@every_method
def test_a_queue_that_the_target_holds_works(start, method):
    queue = multiprocessing.get_context(method).Queue()
    queue.put("before")  # its feeder thread is what a raw fork would lose
    assert queue.get(timeout=20) == "before"
    group = start(1, method, functools.partial(targets.serve_with, queue))
    ask(group, 0, "shared.put('from the worker')")
    assert queue.get(timeout=20) == "from the worker"
    queue.close()
    queue.join_thread()


def test_a_replacement_sees_the_target_as_it_was_at_the_start(start):
    group = start(target=functools.partial(targets.serve_with, state := ["then"]))
    state[0] = "now"
    group.kill(0)
    assert await_events(group)[0].cause == "killed"
    group.restart(0)
    assert ask(group, 0, "shared") == ["then"]


@every_method
def test_a_killed_supervisor_takes_everything_along_and_is_replaced(start, method):
    group = start(3, method, targets.start_daemons_and_stick, grace=0)
    assert [os.read(group.channel(index), 1) for index in range(3)] == [b"1"] * 3
    below = {each.pid for each in psutil.Process(group.supervisor_pid).children(recursive=True)}
    if not has_subreapers():
        below |= linux.running_with_tags(range(group._config.first_tag, group._config.first_tag + 3))
    os.kill(group.supervisor_pid, signal.SIGKILL)
    assert [(event.cause, event.gone) for event in await_events(group, 3)] == [("supervisor", True)] * 3
    assert len(below) == 9 and not any(map(running, below))
    group.restart(1)
    assert os.read(group.channel(1), 1) == b"1"


def test_stuck_workers_are_killed_with_their_stacks_and_others_are_not(start):
    group = start(6, stall_timeout=0.3 * SLOWNESS)
    for index, name in enumerate(STUCK):
        tell(group, index, f"{name}()")
    assert ask(group, 5, "1") == 1
    tell(group, 5, "context.heartbeat.__setitem__(1, 1000) or os.read(context.fd, 1)")  # a long allowance
    ask(group, 3, f"make_progress(context, {0.6 * SLOWNESS})")  # and worker 4 is idle
    events = await_events(group, 3)
    assert [(event.index, event.cause) for event in events] == [(index, "stalled") for index in range(3)]
    assert all(f"in {name}" in event.stack for name, event in zip(STUCK, events, strict=True))
    assert ask(group, 4, "'alive'") == "alive"
    assert ask(group, 5, "") == b"\n"


def test_without_a_timeout_stuck_workers_are_reported_once_and_left(start):
    group = start(3, report_after=0.1 * SLOWNESS, grace=0)
    for index, name in enumerate(STUCK):
        tell(group, index, f"{name}()")
    events = []
    while len(events) < 3:  # a slow start is reported too
        events += [event for event in await_events(group) if event.heartbeat[1]]
    events.sort(key=lambda event: event.index)
    assert all(isinstance(event, Stalled) and running(event.pid) for event in events)
    assert all(f"in {name}" in event.stack for name, event in zip(STUCK, events, strict=True))
    outlast(0.1 * SLOWNESS)
    assert group.events() == []
    assert psutil.Process(events[2].pid).status() == psutil.STATUS_STOPPED


def test_a_worker_that_outlasts_sigkill_is_named_and_not_waited_for(start, monkeypatch):
    monkeypatch.setattr(core, "send_signal", lambda pid, signum: True)  # as if it were stuck in the kernel
    monkeypatch.setattr(linux, "KILL_TIMEOUT_S", 0.05)
    group = start(report_after=0.4)
    pid = ask(group, 0, "os.getpid()")
    tell(group, 0, "stuck_in_sleep()")
    group.kill(0)
    while not group.exited(0):
        await_events(group)
    assert f"process {pid} survived SIGKILL" in group.exited(0).describe()
    group.restart(0)
    assert ask(group, 0, "os.getpid()") != pid and running(pid)
    group.close()
    assert wait_until(lambda: not running(pid))


def test_a_sigkill_is_the_oom_killers_only_if_its_counter_rose(start, monkeypatch, tmp_path):
    (counter := tmp_path / "memory.events").write_text("oom 9\noom_kill 4\n")
    monkeypatch.setattr(cgroups, "oom_counter_file", lambda: str(counter))
    group, verdicts = start(), []
    for count in (4, 5, 5):
        pid = ask(group, 0, "os.getpid()")
        counter.write_text(f"oom 9\noom_kill {count}\n")
        os.kill(pid, signal.SIGKILL)
        verdicts.append(await_events(group)[0].oom_killed)
        group.restart(0)
    assert verdicts == [False, True, False]


def test_workers_carry_on_through_a_schedulers_signals_but_their_programs_do_not(start):
    group = start()
    worker, (child, orphan) = ask(group, 0, "os.getpid()"), ask(group, 0, "start_daemons()")
    end([orphan])
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        os.kill(worker, signum)
        os.kill(group.supervisor_pid, signum)
    os.kill(child, signal.SIGTERM)
    assert ask(group, 0, "children[0].wait()") == -signal.SIGTERM
    assert group.events() == []


@every_method
def test_close_lets_workers_finish(start, tmp_path, method):
    group = start(1, method, functools.partial(targets.serve_and_tidy, tmp_path / "file"), grace=20)
    ask(group, 0, "1")
    group.close()
    assert [(tmp_path / name).read_text() for name in ("file", "file.open")] == ["finally", "flushed"]
    assert (group.pids(), group.events()) == ([None], [])
    with pytest.raises(ValueError, match="closed"):
        group.channel(0)


def test_close_gives_each_stuck_worker_its_grace_and_then_kills_all_that_they_started(start):
    group = start(3, target=targets.start_daemons_and_stick, grace=0.1)
    assert [os.read(group.channel(index), 1) for index in range(3)] == [b"1"] * 3
    below = [each.pid for each in psutil.Process(group.supervisor_pid).children(recursive=True)]
    assert wait_until(lambda: psutil.Process(group.pids()[2]).status() == psutil.STATUS_STOPPED)
    os.kill(group.pids()[2], signal.SIGKILL)
    began = time.monotonic()
    group.close()
    assert time.monotonic() - began >= 0.2
    assert not any(map(running, below))


def test_close_ends_a_stopped_supervisor(start):
    group = start()
    worker = ask(group, 0, "os.getpid()")
    os.kill(group.supervisor_pid, signal.SIGSTOP)
    group.close()
    assert not running(worker)


@every_method
def test_a_group_outlives_the_thread_that_started_it(start, method):
    def start_and_use():
        groups.append(start(1, method))
        ask(groups[0], 0, "1")

    groups = []
    thread = threading.Thread(target=start_and_use)
    thread.start()
    thread.join()
    assert wait_until(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
    groups[0].kill(0)
    assert await_events(groups[0])[0].cause == "killed"
    groups[0].restart(0)
    assert ask(groups[0], 0, "2") == 2


def test_a_fork_that_closes_and_drops_the_group_harms_nothing():
    group = WorkerGroup(targets.serve, 1, start_method="fork", title="test")
    if (pid := os.fork()) == 0:
        try:
            group.close()
            del group
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert (ask(group, 0, "1"), group.events()) == (1, [])


def test_dropping_a_group_at_once_leaves_nothing():
    for method in ["fork"] * 20 + ["spawn", "forkserver"]:
        supervisor = WorkerGroup(targets.serve, 2, start_method=method, title="test").supervisor_pid
        assert not (running if method == "forkserver" else psutil.pid_exists)(supervisor)  # the server reaps


def test_private_memory_counts_what_a_worker_allocates_and_no_shared_memory(start):
    group = start()
    before = private_memory(pid := ask(group, 0, "os.getpid()"))
    ask(group, 0, "globals().update(kept=b'x' * (32 << 20))")
    ask(group, 0, "fill_shared_memory(32 << 20)")
    assert 31 << 20 <= private_memory(pid) - before < 48 << 20
