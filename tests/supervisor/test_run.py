"""`slabwatch run`: transparency, exit codes, restarts, signals and teardown."""

import os
import shlex
import signal
import socket
import subprocess
import sys

import pytest

from slabwatch import linux
from slabwatch.job import policy
from tests.leaks import wait_until
from tests.supervisor.programs import SLABWATCH, TREE, await_job, await_stopped, job, pid_of

SAVES_ON_TERM = """
def save(signum, frame):
    say("saving")
    sys.stdin.readline()
    say("saved")
    sys.exit(3)

signal.signal(signal.SIGTERM, save)
say("ready")
rest()
"""


def test_arguments_streams_and_descriptors_pass_through(programs):
    words = ["--name", "--", "", "a b", "$HOME;*", "é", os.fsdecode(b"\xff")]
    read, write = os.pipe()
    script = f'printf "%s|" "$@"; cat; echo oops >&2; echo extra > /dev/fd/{write}; exit 7'
    done = programs.run("", ["sh", "-c", script, "sh", *words], pass_fds=[write]).finish(stdin=b"input")
    os.close(write)
    with open(read) as extra:
        assert (done.code, done.out, done.err) == (7, "|".join([*words, "input"]), "oops\n")
        assert extra.read() == "extra\n"


def test_the_job_inherits_our_signal_state_and_no_descriptor_of_the_supervisor(programs):
    look = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd"
    script = f'trap "" HUP; sh -c "{look}"; echo ---; {shlex.join(SLABWATCH)} run sh -c "{look}"'
    direct, supervised = programs.start("sh", "-c", script).finish().out.split("---\n")
    assert direct == supervised


def test_closed_standard_streams_do_no_harm(programs):
    script = f"{shlex.join(SLABWATCH)} run --log-dir logs sh -c 'echo out; kill -9 $$' <&- >&- 2>&-"
    assert programs.start("sh", "-c", script).finish().code == 137
    assert (programs.folder / "logs/output.log").read_text() == "out\nslabwatch: killed by SIGKILL\n"


def test_it_imports_nothing_heavy(programs):
    done = programs.start(sys.executable, "-X", "importtime", *SLABWATCH[1:], "run", "true").finish()
    imported = {line.split("|")[-1].strip() for line in done.err.splitlines()}
    assert "slabwatch.job.supervisor" in imported
    assert not imported & {"torch", "numpy", "slabloader", "rich", "psutil"}


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("no-such-program", 127, "command not found"),
        ("python train.py", 127, "without quotes"),
        ("A=1", 127, "`env`"),
        ("./plain", 126, "not executable"),
        ("./bad-interpreter", 127, "#! line"),
        ("./no-interpreter", 5, ""),
    ],
)
def test_a_command_that_cannot_run_is_reported_as_a_shell_would(programs, command, code, message):
    for name, text in (("plain", ""), ("bad-interpreter", "#!/nowhere\n"), ("no-interpreter", "exit 5\n")):
        (programs.folder / name).write_text(text)
        (programs.folder / name).chmod(0o755 if text else 0o644)
    done = programs.run("--restarts 3" if message else "", [command]).finish()
    assert done.code == code
    assert message in done.err and "Restart" not in done.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no command"),
        (["--restarts", "-1", "true"], "whole number"),
        (["--grace", "soon", "true"], '"10m"'),
        (["--grace", "10", "min", "--", "true"], "10min"),
        (["--heartbeat-timeout", "auto", "90s", "--", "true"], "auto:90s"),
        (["--name", "../up", "true"], "cannot be a job's name"),
        (["--log-dir", "/dev/null/logs", "true"], "another --log-dir"),
    ],
)
def test_bad_usage_is_125(programs, words, message):
    done = programs.ask("run", *words)
    assert done.code == 125
    assert message in done.err and "Traceback" not in done.err


def test_restarts_until_it_succeeds(programs):
    command = programs.python("""
        say(restart_count())
        if restart_count() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        sys.exit(0 if restart_count() else 9)
    """)
    done = programs.run("--restarts 5", command).finish()
    assert (done.code, done.out) == (0, "0\n1\n2\n")
    assert [each["reason"] for each in job()["restarts"]] == ["exited with code 9", "killed by SIGKILL"]


def test_the_last_failure_gives_the_exit_code(programs):
    done = programs.run("--restarts 1", ["sh", "-c", "exit 1$SLABWATCH_RESTART_COUNT"]).finish()
    assert (done.code, job("sh")["state"]) == (11, "failed")
    assert "No restarts are left" in done.err


def test_a_crash_loop_is_given_up(programs):
    command = ["sh", "-c", "echo try; exit 4"]
    done = programs.patched({"job.policy.FIRST_DELAY_S": 0.001}, "--restarts 100", command).finish()
    assert (done.code, done.out) == (4, "try\n" * policy.CRASH_LOOP)
    assert "crash loop" in done.err


def test_the_delay_doubles_up_to_a_limit_and_starts_over_after_a_long_run():
    rules = policy.RestartPolicy(12)
    assert [rules.after_failure(30, True) for _ in range(10)] == [0.25, 0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    assert [rules.after_failure(3600, True) for _ in range(3)] == [0.25, 0.25, None]
    assert not rules.crash_loop


def test_slow_failures_before_the_first_beat_are_a_crash_loop_too():
    rules = policy.RestartPolicy(100)
    assert [rules.after_failure(30, False) for _ in range(policy.CRASH_LOOP)][-2:] == [4, None]
    assert rules.crash_loop


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_arrives_once_with_grace_and_ends_the_restarts(programs, send):
    runner = programs.run("--restarts 3", programs.python(SAVES_ON_TERM))
    assert runner.line() == "ready"
    send(runner.pid, signal.SIGTERM)
    assert runner.line() == "saving"
    send(runner.pid, signal.SIGTERM)
    await_job(lambda found: found["state"] == "stopping")
    runner.finish()
    assert (runner.code, runner.out, job()["state"]) == (3, "saved\n", "stopped")


def test_sigkill_follows_the_grace(programs):
    runner = programs.run("--grace 0.1", programs.python(SAVES_ON_TERM))
    assert runner.line() == "ready"
    runner.signal(signal.SIGTERM)
    assert runner.popen.wait(20) == 137


@pytest.mark.parametrize("victim", ["runner_pid", "job_pid"])
def test_the_program_below_a_wrapper_script_gets_the_signal_and_the_grace(programs, victim):
    script = shlex.join(programs.python(SAVES_ON_TERM)) + "; echo never"
    runner = programs.run("--restarts 3", ["sh", "-c", script])
    assert runner.line() == "ready"
    os.kill(pid_of(victim, "sh"), signal.SIGTERM)
    assert runner.line() == "saving"
    with pytest.raises(subprocess.TimeoutExpired):
        runner.popen.wait(0.7)  # longer than leftovers get
    assert (runner.finish().code, runner.out) == (143, "saved\n")


def test_a_stop_between_two_attempts_cancels_the_restart(programs):
    runner = programs.run("--restarts 9", ["sh", "-c", "exit 1"])
    await_job(lambda found: found["state"] == "restarting" and found["restarts"], "sh")
    runner.signal(signal.SIGTERM)
    assert (runner.finish().code, job("sh")["state"]) == (143, "stopped")


def test_a_stop_counts_even_if_the_job_ends_of_it_before_the_runner_wakes(programs):
    runner = programs.run("--restarts 3", ["sh", "-c", "read line; exit 1"])
    pid = pid_of("job_pid", "sh")
    runner.signal(signal.SIGSTOP)
    await_stopped(runner.pid)
    runner.signal(signal.SIGINT)
    runner.tell()
    assert wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
    runner.signal(signal.SIGCONT)
    assert (runner.finish().code, runner.err, job("sh")["state"]) == (1, "", "stopped")


def test_user_signals_are_passed_on_and_stop_nothing(programs):
    command = programs.python("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
        say("ready")
        for _ in range(2):
            say(signal.sigwait([signal.SIGUSR1, signal.SIGUSR2]).name)
    """)
    runner = programs.run("", command)
    assert runner.line() == "ready"
    for signum in (signal.SIGUSR1, signal.SIGUSR2):
        runner.signal(signum)
        assert runner.line() == signum.name
    assert (runner.finish().code, job()["state"]) == (0, "finished")


@pytest.mark.parametrize(("script", "code"), [("exec sleep 60", -signal.SIGINT), ("read line", 3)])
def test_sigint_from_a_process_ends_us_as_it_ends_the_job(programs, script, code):
    runner = programs.run("", ["sh", "-c", f"trap 'exit 3' INT; echo ready; {script}"])
    assert runner.line() == "ready"
    if code < 0:
        assert wait_until(lambda: linux.command_line(pid_of("job_pid", "sh")) == "sleep 60")
    runner.signal(signal.SIGINT)
    assert runner.popen.wait(20) == code


def test_nohup_is_honoured(programs):
    runner = programs.start("nohup", *SLABWATCH, "run", "sh", "-c", "echo ready; read line; exit 6")
    assert runner.line() == "ready"
    runner.signal(signal.SIGHUP)
    assert (runner.finish().code, job("sh")["state"]) == (6, "failed")


@pytest.mark.parametrize("fallbacks", ["0", "1"])
@pytest.mark.parametrize(
    ("victim", "code"), [("runner_pid", -9), ("group", -9), ("keeper_pid", 125), ("job_pid", 137)]
)
def test_kill_9_leaves_nothing(programs, monkeypatch, victim, code, fallbacks):
    monkeypatch.setenv("SLABWATCH_FALLBACKS", fallbacks)
    runner = programs.run("", programs.python(TREE, "rest()"))
    assert runner.line() == "ready"
    os.kill(-runner.pid if victim == "group" else pid_of(victim), signal.SIGKILL)
    assert runner.finish(timeout=5).code == code
    assert "killed" in job()["outcome"]


def test_kill_9_of_a_runner_whose_supervisor_is_stopped_leaves_nothing(programs):
    runner = programs.run("", programs.python(TREE, "rest()"))
    assert runner.line() == "ready"
    os.kill(supervisor := pid_of("keeper_pid"), signal.SIGSTOP)
    await_stopped(supervisor)
    runner.signal(signal.SIGKILL)
    assert runner.finish(timeout=5).code == -9


def test_the_command_dies_if_the_runner_and_its_supervisor_are_killed_together(programs):
    runner = programs.run("", ["sleep", "60"])
    supervisor = pid_of("keeper_pid", "sleep")
    for pid in (runner.pid, supervisor):
        os.kill(pid, signal.SIGSTOP)
        await_stopped(pid)
    for pid in (supervisor, runner.pid):
        os.kill(pid, signal.SIGKILL)
    assert runner.finish().code == -9


def test_cleaning_up_after_a_killed_supervisor_spares_what_the_shell_had_started(programs):
    script = f"cat <&1 2>&- & exec {shlex.join(SLABWATCH)} run sleep 60"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        runner = programs.start("sh", "-c", script, stdout=theirs)
        theirs.close()
        os.kill(pid_of("keeper_pid", "sleep"), signal.SIGKILL)
        assert runner.finish().code == 125
        ours.sendall(b"alive")
        assert ours.recv(5) == b"alive"


def test_each_attempt_starts_with_nothing_left_of_the_last(programs):
    alone = """
        from slabwatch import linux
        assert linux.descendants(os.getppid()) == [os.getpid()]
    """
    done = programs.run(
        "--restarts 1 --grace 0.05", programs.python(alone, TREE, "sys.exit(1 - restart_count())")
    )
    assert (done.finish(timeout=10).code, done.out) == (0, "ready\nready\n")
