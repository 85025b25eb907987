"""What a worker and its supervisor inherit from the trainer, and what they must not."""

import gc
import os
import signal
import socket

import pytest

from slabwatch import linux
from tests.supervisor.groups import ask, await_events, tell

pytestmark = pytest.mark.native


def test_a_supervisor_does_not_hold_the_channels_of_another_group(start):
    first, second = start(), start()
    channel = os.readlink(f"/proc/self/fd/{first.channel(0)}")
    for pid in (ask(second, 0, "os.getpid()"), second.supervisor_pid):
        held = linux.open_files(pid).values()
        assert held and channel not in held


def test_the_trainers_handlers_and_wakeup_descriptor_stay_with_it(start):
    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with ours, theirs:
        handler, wakeup = signal.signal(signal.SIGPWR, print), signal.set_wakeup_fd(theirs.fileno())
        try:
            group = start()
        finally:
            signal.set_wakeup_fd(wakeup)
            signal.signal(signal.SIGPWR, handler)
    assert ask(group, 0, "signal.set_wakeup_fd(-1), signal.getsignal(signal.SIGPWR) == signal.SIG_DFL") == (
        -1,
        True,
    )


def test_the_trainers_buffered_output_is_written_once(programs, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED")
    script = """
        import select
        from slabwatch.workers import WorkerGroup
        print("once")
        group = WorkerGroup(id, 1, start_method="fork", title="test")
        select.select([group], [], [])
    """
    assert programs.start(*programs.python(script)).finish().out == "once\n"


def test_workers_that_outnumber_the_cpus_yield_to_the_trainer(start):
    cpus, nice = os.sched_getaffinity(0), os.nice(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        one, two = start(1), start(2)
    finally:
        os.sched_setaffinity(0, cpus)
    assert ask(one, 0, "os.nice(0)") == nice
    assert ask(two, 0, "os.nice(0)") == min(nice + 4, 19)
    assert ask(one, 0, "os.sched_getscheduler(0)") != os.SCHED_OTHER


def test_under_forkserver_the_script_is_imported_as_often_as_for_a_process(programs):
    script = """
        import multiprocessing, select
        from slabwatch.workers import WorkerGroup
        say("imported")

        if __name__ == "__main__":
            for _ in range(2):
                if sys.argv[1] == "group":
                    group = WorkerGroup(id, 1, start_method="forkserver", title="test")
                    select.select([group], [], [])
                else:
                    (process := multiprocessing.get_context("forkserver").Process()).start()
                    process.join()
    """
    ours, theirs = (programs.start(*programs.python(script), kind).finish() for kind in ("group", "process"))
    assert (ours.out, ours.err) == (theirs.out, "")


def test_under_forkserver_a_worker_has_the_servers_modules(start):
    assert ask(start(1, "forkserver"), 0, "'torch' in __import__('sys').modules")


@pytest.mark.parametrize("turn_off", [gc.disable, lambda: gc.set_threshold(0)])
def test_a_worker_collects_although_its_trainer_does_not(start, turn_off):
    thresholds = gc.get_threshold()
    turn_off()
    try:
        group = start()
        assert not gc.isenabled() or not gc.get_threshold()[0]
    finally:
        gc.enable()
        gc.set_threshold(*thresholds)
    assert ask(group, 0, "cycles_are_collected()")


def test_a_fork_of_the_target_is_an_ordinary_process(start):
    group = start()
    assert ask(group, 0, "exit_code_of_fork(lambda: signal.raise_signal(signal.SIGTERM))") == -signal.SIGTERM
    assert ask(group, 0, "exit_code_of_fork(crash)") == -signal.SIGSEGV
    tell(group, 0, "os._exit(3)")
    assert await_events(group)[0].stack == ""  # that crash was not the worker's


@pytest.mark.parametrize("fallbacks", ["0", "1"])
def test_the_switch_for_fallbacks_takes_effect(programs, monkeypatch, fallbacks):
    if (pidfd := linux.open_pidfd(os.getpid())) < 0:
        pytest.skip("needs pidfds")
    os.close(pidfd)
    monkeypatch.setenv("SLABWATCH_FALLBACKS", fallbacks)
    command = programs.python("from slabwatch import linux; say(int(linux.open_pidfd(os.getpid()) < 0))")
    assert programs.start(*command).finish().out == f"{fallbacks}\n"
