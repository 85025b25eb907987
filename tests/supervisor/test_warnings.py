"""SIGUSR1, a scheduler's warning that the time is nearly up. tests/frameworks has the cases with torchrun."""

import shlex
import signal
import subprocess

import pytest

from tests.supervisor.programs import await_job, job, outlast

SAVES = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM])
if restart_count():
    sys.exit(0)
heartbeat() if "beats" in sys.argv else None
say("ready")
while "beats" in sys.argv and signal.SIGUSR1 not in signal.sigpending():
    beat_for(0.01)
say(signal.sigwait([signal.SIGUSR1, signal.SIGUSR2]).name)
code = int(input())
say("saved", *signal.sigpending())
sys.exit(code)
"""


def warn(runner, signum=signal.SIGUSR1):
    assert runner.line() == "ready"
    runner.signal(signum)
    assert runner.line() == signum.name
    return runner


@pytest.mark.parametrize(("code", "state"), [(0, "finished"), (75, "stopped")])
def test_a_job_that_ends_within_the_grace_is_not_restarted(programs, code, state):
    done = warn(programs.run("--restarts 3 --log-dir logs", programs.python(SAVES))).finish(
        stdin=b"%d" % code
    )
    assert (done.code, job()["state"], job()["restarts"]) == (code, state, [])
    end = programs.events()[-1]
    assert (end["outcome"], end["after_warning"]) == (f"exited with code {code} after SIGUSR1", True)
    assert ("so there is no restart" in done.err) == bool(code)


@pytest.mark.parametrize(("signum", "grace"), [(signal.SIGUSR1, 0.05), (signal.SIGUSR2, 60)])
def test_a_later_failure_or_one_after_sigusr2_is_restarted(programs, signum, grace):
    runner = warn(
        programs.run(f"--restarts 3 --grace {grace} --log-dir logs", programs.python(SAVES)), signum
    )
    outlast(0.05)
    assert runner.finish(stdin=b"75").code == 0
    assert [each["reason"] for each in job()["restarts"]] == ["exited with code 75"]
    assert "after_warning" not in programs.events()[-1]


def test_a_save_within_the_grace_is_no_hang(programs):
    runner = warn(programs.run("--heartbeat-timeout 0.3", [*programs.python(SAVES), "beats"]))
    outlast(0.3)
    assert (runner.finish(stdin=b"0").code, runner.out) == (0, "saved\n")


def test_the_program_below_a_wrapper_script_gets_the_warning_and_the_grace(programs):
    script = shlex.join(programs.python(SAVES)) + "; echo never"
    runner = warn(programs.run("--restarts 3", ["sh", "-c", script]))
    with pytest.raises(subprocess.TimeoutExpired):
        runner.popen.wait(0.7)  # longer than leftovers get
    assert (runner.finish(stdin=b"0").code, runner.out, job("sh")["restarts"]) == (138, "saved\n", [])


def test_a_warning_between_two_attempts_cancels_the_restart(programs):
    runner = programs.patched({"job.policy.FIRST_DELAY_S": 60}, "--restarts 9 --log-dir logs", ["false"])
    await_job(lambda found: found["state"] == "restarting", "false")
    runner.signal(signal.SIGUSR1)
    assert (runner.finish().code, job("false")["restarts"]) == (138, [])
    assert programs.events()[-1]["after_warning"]
