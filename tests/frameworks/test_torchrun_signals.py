"""A scheduler's signals to `slabwatch run -- torchrun`, and what its ranks get of them."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.frameworks.test_torchrun import TORCHRUN
from tests.supervisor.network import private_network
from tests.supervisor.programs import SLABWATCH, await_job, job, pid_of, running

# Each rank names every signal. Then rank 1 leaves, and rank 0 saves until it is told how to go on.
RANK = """
SIGNALS = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM]
signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
say("ready")
while (signum := signal.sigwait(SIGNALS)) == signal.SIGUSR2:
    say("SIGUSR2")
say(signum.name)
if os.environ["RANK"] == "0":
    sys.stdin.readline()
    say("saved with", *(each.name for each in signal.sigpending() - {signum}), "pending")
sys.exit(75)
"""
# torchrun, with its patience cut from 30 s to none, which spares the tests that wait.
IMPATIENT = (*TORCHRUN, "--shutdown-timeout", "0")
SAVED = "saved with pending\n"


@pytest.fixture
def start(programs):
    def start(flags="--grace 5m", launcher=IMPATIENT, wrap=lambda command: command):
        command = wrap([*launcher, *programs.python(RANK)[1:]])
        words = [*SLABWATCH, "run", "--name", "train", "--restarts", "3", *flags.split(), "--", *command]
        runner = programs.start(*private_network(programs), *words)
        assert [runner.line(), runner.line()] == ["ready", "ready"]
        return runner

    return start


def both_get(runner, signum):
    assert [runner.line(), runner.line()] == [signum.name] * 2


def saves_at_leisure(runner):
    with pytest.raises(subprocess.TimeoutExpired):
        runner.popen.wait(1)  # longer than leftovers get, and than torchrun takes to see that rank 1 has left
    runner.finish(stdin=b"\n")
    assert (runner.out, job()["state"], job()["restarts"]) == (SAVED, "stopped", []), runner.err


def test_the_warning_reaches_the_ranks_and_one_that_leaves_does_not_disturb_the_other(start):
    runner = start(launcher=(*IMPATIENT, "--max-restarts", "1"))
    for signum in (signal.SIGUSR2, signal.SIGUSR1):
        runner.signal(signum)
        both_get(runner, signum)
    saves_at_leisure(runner)
    assert job()["outcome"] == "exited with code 1 after SIGUSR1"


def test_sigterm_to_torchrun_itself_is_a_stop(start):
    runner = start()
    os.kill(pid_of("job_pid"), signal.SIGTERM)
    both_get(runner, signal.SIGTERM)
    await_job(lambda found: found["state"] == "stopping")
    os.kill(pid_of("job_pid"), signal.SIGTERM)
    saves_at_leisure(runner)
    assert job()["outcome"] == "exited with code 1 after SIGTERM"


def test_sigkill_follows_the_grace_also_after_sigterm_to_torchrun_itself(start):
    runner = start("--grace 0.5")
    os.kill(pid_of("job_pid"), signal.SIGTERM)
    assert runner.popen.wait(20) == 137
    assert (job()["state"], job()["restarts"]) == ("stopped", [])


def test_the_longer_grace_of_stop_holds(programs, start):
    runner = start("--grace 0.1")
    stop = programs.start(*SLABWATCH, "stop", "train", "--grace", "5m")
    both_get(runner, signal.SIGTERM)
    saves_at_leisure(runner)
    assert stop.finish().code == 0


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGTERM], ids=lambda signum: signum.name)
def test_a_signal_to_every_process_leaves_the_ranks_their_grace(start, signum):
    runner = start("--grace 5m --on-event true")
    for each in (*psutil.Process(runner.pid).children(recursive=True), runner.popen):
        if running(each.pid):
            each.send_signal(signum)
    both_get(runner, signum)
    saves_at_leisure(runner)
    assert "--on-event" not in runner.err


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGTERM], ids=lambda signum: signum.name)
def test_below_a_wrapper_script(start, signum):
    runner = start(wrap=lambda command: ["sh", "-c", shlex.join(command) + " && echo never"])
    runner.signal(signum)
    both_get(runner, signum)
    saves_at_leisure(runner)


def test_the_ranks_of_a_launcher_with_no_handler_get_the_warning(start):
    runner = start(launcher=(sys.executable, "-E", *TORCHRUN[1:]))  # -E keeps slabwatch out of it
    runner.signal(signal.SIGUSR1)
    both_get(runner, signal.SIGUSR1)
    assert runner.finish(stdin=b"\n").out.startswith("saved")  # torchrun may have sent SIGTERM by now
    assert (job()["state"], job()["restarts"]) == ("stopped", [])


def test_ranks_that_handle_only_sigterm_get_that_in_place_of_the_warning(programs):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: (say("SIGTERM"), sys.exit(0)))
        say("ready")
        rest()
    """
    words = [*SLABWATCH, "run", "--warning-signal", "USR2", "--", *TORCHRUN, *programs.python(script)[1:]]
    runner = programs.start(*private_network(programs), *words)
    assert [runner.line(), runner.line()] == ["ready", "ready"]
    runner.signal(signal.SIGUSR2)
    both_get(runner, signal.SIGTERM)
    assert (runner.finish().code, job()["state"]) == (0, "stopped")
