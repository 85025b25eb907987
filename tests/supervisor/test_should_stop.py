"""should_stop() and exit_for_restart() in one process. tests/frameworks has the cases with ranks."""

import signal

import pytest

from tests.supervisor.programs import job

LOOP = """
from slabwatch import exit_for_restart, should_stop

assert not should_stop()
say("ready")
while not should_stop():
    time.sleep(0.005)
assert should_stop() and "torch" not in sys.modules
exit_for_restart()
"""


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP])
def test_without_slabwatch_and_with_a_handler_of_the_programs_own(programs, signum):
    own = "signal.signal(signal.SIGTERM, lambda *_: say('own'))"
    program = programs.start(*programs.python(own, LOOP))
    assert program.line() == "ready"
    program.signal(signum)
    assert (program.finish().code, program.out) == (75, "own\n" * (signum == signal.SIGTERM))


def test_it_knows_which_signal_is_the_warning(programs):
    runner = programs.run("--restarts 1 --warning-signal USR2", programs.python(LOOP))
    assert runner.line() == "ready"
    runner.signal(signal.SIGUSR2)
    assert (runner.finish().code, job()["outcome"]) == (75, "exited with code 75 after SIGUSR2")


def test_a_fork_still_dies_of_sigterm_and_a_thread_is_told_where_to_begin(programs):
    script = """
        import concurrent.futures
        from slabwatch import should_stop

        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert "main thread" in str(pool.submit(should_stop).exception())
            assert not should_stop() and not pool.submit(should_stop).result()
        child = in_fork(lambda: [signal.raise_signal(each) for each in (signal.SIGUSR1, signal.SIGTERM)])
        assert os.waitpid(child, 0)[1] == signal.SIGTERM and not should_stop()
    """
    done = programs.start(*programs.python(script)).finish()
    assert done.code == 0, done.err
