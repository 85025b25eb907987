"""A scheduler's warning that the time is nearly up. tests/frameworks has the cases with torchrun."""

import shlex
import signal

import psutil
import pytest

from tests.leaks import wait_until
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


def test_the_program_below_a_wrapper_script_gets_the_warning(programs):
    script = shlex.join(programs.python(SAVES)) + "; echo after"
    done = warn(programs.run("--restarts 3", ["sh", "-c", script])).finish(stdin=b"75")
    assert (done.code, done.out, job("sh")["state"]) == (0, "saved\nafter\n", "stopped")


@pytest.mark.parametrize("text", ["USR2", "sigusr2", "12", "USR2@90"])
def test_another_signal_can_be_the_warning(programs, text):
    runner = programs.run(f"--restarts 3 --warning-signal {text}", programs.python(SAVES))
    assert warn(runner, signal.SIGUSR2).finish(stdin=b"75").code == 75
    assert (job()["outcome"], job()["restarts"]) == ("exited with code 75 after SIGUSR2", [])


@pytest.mark.parametrize(("text", "message"), [("KILL", "USR1, USR2"), ("TERM", "needs no option")])
def test_a_signal_that_cannot_be_the_warning_is_refused(programs, text, message):
    done = programs.ask("run", "--warning-signal", text, "true")
    assert done.code == 125 and message in done.err


# It is still starting until it is told to go on. Its worker would die of either signal.
SAVES_ON = """
def save(signum, frame):
    say("saved on", signal.Signals(signum).name, "with its worker:", os.waitpid(worker, os.WNOHANG) == (0, 0))
    os.kill(worker, signal.SIGKILL)
    sys.exit(0)

assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL  # or Lightning would set no handler
worker = in_fork(rest)
say("ready")
input()
signal.signal(signal.Signals[sys.argv[1]], save)
rest()
"""


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("everyone", [False, True])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_program_gets_the_signal_that_it_comes_to_handle(programs, name, everyone, wrapped):
    command = [*programs.python(SAVES_ON), name]
    command = ["sh", "-c", shlex.join(command) + "; true"] if wrapped else command
    runner = programs.run("--name train --restarts 3 --grace 1m --log-dir logs", command)
    assert runner.line() == "ready"
    for each in (runner.popen, *(psutil.Process(runner.pid).children(recursive=True) if everyone else ())):
        each.send_signal(signal.SIGUSR1)
    assert wait_until(lambda: "signal" in [each["event"] for each in programs.events()])
    assert runner.finish(stdin=b"\n").out == f"saved on {name} with its worker: True\n"
    end = programs.events()[-1]
    assert end["after_warning"] and not job()["restarts"]
    assert end["state"] == ("finished" if name == "SIGUSR1" and not wrapped else "stopped")


def test_a_program_with_no_handler_at_all_can_still_finish(programs):
    runner = programs.run("--grace 1m --log-dir logs", ["sh", "-c", "echo ready; read line"])
    assert runner.line() == "ready"
    runner.signal(signal.SIGUSR1)
    assert wait_until(lambda: "signal" in [each["event"] for each in programs.events()])
    assert (runner.finish(stdin=b"\n").code, job("sh")["state"]) == (0, "finished")


def test_it_gets_sigterm_while_there_is_time_to_queue_it_again(programs):
    runner = programs.run("--restarts 3 --grace 1 --log-dir logs", programs.python("say('ready'); rest()"))
    assert runner.line() == "ready"
    runner.signal(signal.SIGUSR1)
    assert runner.finish().code == 128 + signal.SIGTERM
    assert programs.events()[-1]["after_warning"] and "no handler for SIGUSR1" in runner.err


def test_a_shell_that_python_becomes_can_trap_the_warning(programs):
    script = "trap 'exit 75' USR1; echo ready; read line"
    runner = programs.run("", programs.python(f"os.execvp('sh', ['sh', '-c', {script!r}])"))
    assert runner.line() == "ready"
    runner.signal(signal.SIGUSR1)
    assert runner.popen.wait(20) == 75


def test_a_warning_between_two_attempts_cancels_the_restart(programs):
    runner = programs.patched({"job.policy.FIRST_DELAY_S": 60}, "--restarts 9 --log-dir logs", ["false"])
    await_job(lambda found: found["state"] == "restarting", "false")
    runner.signal(signal.SIGUSR1)
    assert (runner.finish().code, job("false")["restarts"]) == (138, [])
    assert programs.events()[-1]["after_warning"]
