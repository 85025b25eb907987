"""What a command leaves running when it ends."""

import signal

import pytest

from tests.supervisor.programs import await_job, job

# The upload ends when it is told to, which is after its parent has.
UPLOADS = """
import subprocess
subprocess.Popen(["sh", "-c", "read line; echo uploaded", "--token=secret"])
if "warned" in sys.argv:
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
    say("ready")
    rest()
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(("how", "code"), [("0", 0), ("75", 75), ("warned", 1)])
def test_an_upload_finishes_after_a_command_that_has_succeeded_or_saved(programs, how, code):
    runner = programs.run("", [*programs.python(UPLOADS), how])
    if how == "warned":
        assert runner.line() == "ready"
        runner.signal(signal.SIGUSR1)
    await_job(lambda found: found["state"] == "stopping")
    assert (runner.finish(stdin=b"\n").code, runner.out) == (code, "uploaded\n")
    assert "Waiting up to" in runner.err and "unfinished" not in runner.err


def test_one_that_outlasts_the_grace_is_named_and_ended(programs):
    runner = programs.run("--grace 0.1 --log-dir logs", [*programs.python(UPLOADS), "0"])
    assert runner.popen.wait(20) == 0
    [event] = [each for each in programs.events() if each["event"] == "leftover"]
    assert f"process {event['pid']} (sh) was left running" in runner.finish().err
    assert (event["program"], runner.out, job()["state"]) == ("sh", "", "finished")


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_ends_the_wait(programs, signum):
    runner = programs.run("--grace 1h", [*programs.python(UPLOADS), "0"])
    await_job(lambda found: found["state"] == "stopping")
    runner.signal(signum)
    runner.popen.wait(20)
    assert "ended unfinished" in runner.finish().err


def test_a_failure_waits_for_nothing(programs):
    assert programs.run("--grace 1h", [*programs.python(UPLOADS), "3"]).popen.wait(20) == 3
