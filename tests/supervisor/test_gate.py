"""The signal gate holds back every signal that has a Python handler, and loses none."""

import os
import signal
import threading

import pytest

import slabloader.system.native
from slabwatch._gate import gate
from tests.leaks import wait_until

pytestmark = pytest.mark.native
CATCHABLE = sorted(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))


@pytest.fixture
def handled():
    """Gives SIGXCPU a handler until the test ends, and returns the list that it appends to."""
    calls = []
    before = signal.signal(signal.SIGXCPU, lambda signum, frame: calls.append(signum))
    yield calls
    signal.signal(signal.SIGXCPU, before)


def test_the_loader_and_the_supervisor_share_one_gate():
    assert slabloader.system.native.gate is gate


def test_every_signal_with_a_handler_waits_for_the_end_of_the_gate(programs):
    script = f"""
        from slabwatch._gate import gate
        calls = []
        for signum in {CATCHABLE}:
            signal.signal(signum, lambda signum, frame: calls.append(signum))
            with gate:
                signal.raise_signal(signum)
                calls.append(0)
        say(*calls)
    """
    done = programs.start(*programs.python(script)).finish()
    assert (done.out.split(), done.err) == ([str(each) for signum in CATCHABLE for each in (0, signum)], "")


def test_a_signal_that_the_main_thread_blocks_is_not_lost(handled):
    def take_a_signal():
        asked.wait()
        signal.raise_signal(signal.SIGXCPU)
        taken.set()
        finished.wait()

    asked, taken, finished = (threading.Event() for _ in range(3))
    thread = threading.Thread(target=take_a_signal)
    thread.start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXCPU])
    try:
        with gate:
            asked.set()
            taken.wait()
            assert handled == []
        assert wait_until(lambda: handled) == [signal.SIGXCPU]
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGXCPU])
        finished.set()
        thread.join()


def test_a_handler_that_is_changed_inside_the_gate_stays_changed(handled):
    with gate:
        signal.signal(signal.SIGXCPU, signal.SIG_IGN)
    with open("/proc/self/status") as status:
        [ignored] = [int(line.split()[1], 16) for line in status if line.startswith("SigIgn:")]
    assert ignored >> (signal.SIGXCPU - 1) & 1


def test_a_fork_starts_outside_the_gate_and_without_its_parents_signals(handled):
    with gate:
        signal.raise_signal(signal.SIGXCPU)
        if (pid := os.fork()) == 0:
            inherited = len(handled)
            signal.raise_signal(signal.SIGXCPU)
            os._exit(10 * inherited + len(handled))
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
    assert handled == [signal.SIGXCPU]


def test_a_handler_that_raises_during_a_launch_is_heard_and_leaks_no_supervisor(programs):
    script = """
        import threading
        from slabwatch import linux
        from slabwatch.workers import WorkerGroup

        def signal_this_thread():
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            signal.raise_signal(signal.SIGPWR)

        def signal_another_thread():  # the launching thread has all signals blocked
            thread = threading.Thread(target=signal_this_thread)
            thread.start()
            thread.join()
            signal.pthread_sigmask(signal.SIG_BLOCK, [])  # which runs the handlers that are due

        signal.signal(signal.SIGPWR, signal.default_int_handler)
        os.register_at_fork(after_in_parent=lambda: os.getpid() == trainer and signal_another_thread())
        trainer = os.getpid()
        try:
            WorkerGroup(id, 1, start_method="fork", title="test")
        except KeyboardInterrupt:
            say("raised", linux.descendants(trainer))
    """
    done = programs.start(*programs.python(script)).finish()
    assert (done.out, done.err) == ("raised []\n", "")
