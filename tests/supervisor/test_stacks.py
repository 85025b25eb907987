"""Asking a process for its stacks never hurts it. SLABWATCH_TEST_REQUESTS=1000 asks for longer."""

import contextlib
import os
import signal
import sys
import time

import pytest

from slabwatch import dump, linux, stacks
from tests.leaks import wait_until

REQUESTS = int(os.environ.get("SLABWATCH_TEST_REQUESTS", 40))

# The recursion frees a chunk of frames again and again, also in the thread that takes the signal.
BUSY = """
import ctypes, threading

def walk(depth):
    return walk(depth - 1) if depth else sum(each for each in range(3))

def work():
    while True:
        walk(300)

def stuck_in_c(library):
    while True:
        library.pause()

signal.signal(signal.SIGCHLD, lambda *_: os._exit(1))
for target, arguments in ((work, ()), (work, ()), (stuck_in_c, (ctypes.CDLL(None),))):
    threading.Thread(target=target, args=arguments, daemon=True).start()
say(os.getpid())
"""


@pytest.mark.parametrize("main", ["work()", "stuck_in_c(ctypes.CDLL(None))"])
def test_busy_threads_survive_and_one_that_is_stuck_in_c_is_shown(programs, main):
    runner = programs.run("", programs.python(BUSY, main))
    pid = int(runner.line())
    assert wait_until(lambda: "in stuck_in_c" in stacks.take([pid])[pid])
    for _ in range(REQUESTS):
        stack = stacks.take([pid])[pid]
        assert "in stuck_in_c" in stack and stack.count("most recent call first") == 4
    runner.signal(signal.SIGTERM)
    assert runner.finish().code == 128 + signal.SIGTERM


def test_a_thread_that_is_stuck_with_the_gil_is_shown(programs):
    script = """
        import ctypes, threading

        def holds_the_gil(library=ctypes.PyDLL(None)):
            library.write(1, line := b"%d\\n" % os.getpid(), len(line))
            library.pause()

        threading.Thread(target=holds_the_gil).start()
        rest()
    """
    pid = int(programs.run("", programs.python(script)).line())
    assert all("in holds_the_gil" in stacks.take([pid])[pid] for _ in range(3))


def test_a_process_is_asked_once_it_no_longer_blocks_the_request(programs, monkeypatch):
    script = f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{int(dump.DUMP_SIGNAL)}])
        say(os.getpid())
        input()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        say("unblocked")
        rest()
    """
    runner = programs.run("", programs.python(script))
    pid, catches = int(runner.line()), linux.catches

    def unblock_after_the_first_look(*arguments, **options):
        if not (caught := catches(*arguments, **options)):
            runner.tell()
            assert runner.line() == "unblocked"
        return caught

    monkeypatch.setattr(linux, "catches", unblock_after_the_first_look)
    monkeypatch.setattr(stacks, "ANSWER_S", 20)
    assert "train.py" in stacks.take([pid])[pid]


@pytest.mark.parametrize("ending", ["", "os.execvp('true', ['true'])"], ids=["exit", "exec"])
def test_a_process_that_is_just_ending_does_not_die_of_a_request(programs, ending):
    script = f"import os; input(f'{{os.getpid()}}\\n'); {ending}"
    runner = programs.run("", [sys.executable, "-c", script])
    pid = int(runner.line())
    runner.tell()
    with contextlib.suppress(ProcessLookupError):
        while linux.start_time(pid) is not None:  # with no look at whether it can still answer
            status = linux.read(f"/proc/{pid}/status")
            if not any(int(linux.field(status, name) or "0", 16) for name in ("ShdPnd:", "SigBlk:")):
                os.kill(pid, dump.DUMP_SIGNAL)  # never a backlog, which would leave it no time to end
            time.sleep(0.001)
    assert runner.finish().code == 0
