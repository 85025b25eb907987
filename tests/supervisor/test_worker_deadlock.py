"""A worker that can never go on is killed. One that something could still wake is not."""

import os
import signal

import pytest

from slabwatch.workers import deadlock, supervisor
from tests.leaks import wait_until
from tests.supervisor.groups import await_events, tell
from tests.supervisor.programs import outlast

HEALTHY = [
    "threading.Event().wait(60)",
    "multiprocessing.get_context('fork').Semaphore(0).acquire()",
    "os.read(os.pipe()[0], 1)",
    "threading.Timer(60, int).start() or wait_for_ever()",
    "wait_for_signal(signal.SIGALRM)",
    "wait_for_signal(signal.SIGCHLD)",
    "wait_for_signal(signal.SIGUSR1)",
]
DEADLOCKED = ["wait_for_ever()", "threading.Thread(target=wait_for_ever).start() or wait_for_ever_in_c()"]


def test_only_a_proven_deadlock_is_a_death(start, monkeypatch):
    monkeypatch.setattr(supervisor, "_DEADLOCK_AFTER_S", 0.05)
    waits = [*DEADLOCKED, *HEALTHY]
    group = start(len(waits), report_after=0.8, grace=0)
    for index, wait in enumerate(waits):
        tell(group, index, wait)
    pid = wait_until(lambda: group.pids()[0])
    if not os.path.exists(f"/proc/{pid}/syscall") or deadlock._FUTEX is None:
        pytest.skip("this kernel does not show what a thread waits for")
    while not all(map(group.exited, range(len(DEADLOCKED)))):
        await_events(group)
    outlast(0.2)
    group.events()
    causes = [event and event.cause for event in map(group.exited, range(len(waits)))]
    assert causes == ["deadlocked"] * len(DEADLOCKED) + [None] * len(HEALTHY)
    assert "in wait_for_ever" in group.exited(0).stack
    os.kill(group.pids()[-1], signal.SIGUSR1)
    assert os.read(group.channel(len(waits) - 1), 99) == b"True\n"
