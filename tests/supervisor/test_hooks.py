"""`--on-event`."""

import argparse
import json
import os
import shlex
import signal

import psutil
import pytest

from slabwatch.cli import run
from tests.leaks import wait_until
from tests.supervisor.programs import SLABWATCH, await_job, job, pid_of, running

HANGS_ONCE = "restart_count() or (heartbeat(), rest())"
APPENDS = "sh -c 'cat >> told'"


def start(programs, hook, flags, command):
    return programs.start(*SLABWATCH, "run", "--on-event", hook, *flags, "--", *command)


def told(programs):
    return [json.loads(line) for line in (programs.folder / "told").read_text().splitlines()]


def test_each_event_arrives_on_stdin_as_it_is_logged_and_words_stay_words(programs):
    hook = programs.python("say(sys.argv[1:]); open('told', 'a').write(sys.stdin.read())", name="my hook")
    name = "$(touch oops) `touch oops` 'a\" é"
    words = """ -s "job $X is done" a\\ b \\\n '' 'it'"'"'s; |' #1 """
    flags = ["--name", name, "--restarts", "1", "--heartbeat-timeout", "0.1", "--log-dir", "logs"]
    done = start(programs, shlex.join(hook) + words, flags, programs.python(HANGS_ONCE)).finish()
    assert (done.code, done.out) == (0, "")
    assert told(programs) == [
        each for each in programs.events() if each["event"] in ("hang", "restart", "end")
    ]
    assert [(each["event"], each["job"]) for each in told(programs)] == [
        (kind, name) for kind in ("hang", "restart", "end")
    ]
    arguments = str(["-s", "job $X is done", "a b", "", "it's; |", "#1"])
    assert (
        done.err.count(arguments) == (programs.folder / "logs/output.log").read_text().count(arguments) == 3
    )
    assert "no shell" not in done.err and not (programs.folder / "oops").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([" "], "it is empty"),
        (["mail -s 'done me"], "no closing quotation"),
        (["no-such-hook x"], "command not found"),
        (["A=1 true"], "`env`"),
        (["./plain"], "not executable"),
        (["./foreign"], "the interpreter on its #! line was not found"),
        (["true", "--on-event", "true"], "given twice"),
    ],
)
def test_a_command_that_cannot_work_is_refused_at_the_start(programs, words, message):
    (programs.folder / "plain").touch()
    (programs.folder / "foreign").touch(0o755)
    (programs.folder / "foreign").write_bytes(b"#!/bin/sh\r\n")
    done = programs.ask("run", "--on-event", *words, "--", "touch", "started")
    assert (done.code, (programs.folder / "started").exists()) == (125, False)
    assert message in done.err and "--on-event" in done.err


def test_shell_syntax_is_text_and_gets_a_note(programs):
    done = start(programs, "echo $HOME > oops", [], ["true"]).finish()
    assert "its '$' is plain text" in done.err and done.err.endswith("$HOME > oops\n")
    assert not (programs.folder / "oops").exists()


@pytest.mark.parametrize(
    ("text", "noted"), [("sh ~/tell.sh", True), ("sh '~/a' 'b'~ c~", False), (" ~/tell", False)]
)
def test_a_tilde_that_stays_text_gets_a_note(text, noted, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "tell").touch(0o755)
    run.describe(parser := argparse.ArgumentParser())
    parser.parse_args(["--on-event", text])
    assert ("its '~' is plain text" in capsys.readouterr().err) == noted


def test_a_script_with_no_interpreter_line_runs_as_it_would_from_a_shell(programs):
    (programs.folder / "tell").touch(0o755)
    (programs.folder / "tell").write_text('cat >> "$1"\n')
    assert start(programs, "./tell told", [], ["true"]).finish().err == ""
    assert [each["event"] for each in told(programs)] == ["end"]


def test_a_failed_hook_is_reported_and_changes_nothing(programs):
    done = start(programs, "sh -c 'exit 9'", ["--restarts", "1"], ["sh", "-c", "exit 3"]).finish()
    assert done.code == 3
    for kind in ("restart", "end"):
        assert f"the --on-event command for the {kind!r} event exited with code 9" in done.err


def test_a_hook_that_hangs_holds_nothing_up_and_outlives_the_attempt(programs):
    hook = "sh -c 'grep -q \"event.: .hang\" || exit 0; echo $$ > hook; exec sleep 60'"
    flags = ["--restarts", "1", "--heartbeat-timeout", "0.1"]
    runner = start(programs, hook, flags, programs.python(HANGS_ONCE))
    await_job(lambda found: found["state"] == "finished")
    path = programs.folder / "hook"
    pid = int(wait_until(lambda: path.exists() and path.read_text()))
    assert running(pid) and runner.popen.poll() is None
    os.kill(pid, signal.SIGTERM)
    assert runner.finish().code == 0
    assert "'hang' event was killed by SIGTERM" in runner.err


def test_a_hook_that_hangs_is_killed_with_its_children(programs):
    flags = ["--restarts", "1", "--on-event", "sh -c 'setsid sleep 60 & sleep 60'"]
    done = programs.patched({"job.hooks.TIMEOUT_S": 0.3}, shlex.join(flags), ["false"]).finish()
    assert (done.code, done.err.count("was killed after 0.3s")) == (1, 2)


@pytest.mark.parametrize(("victim", "state"), [("runner_pid", "stopped"), ("keeper_pid", "failed")])
def test_the_end_is_told_after_kill_9(programs, victim, state):
    runner = start(programs, APPENDS, [], ["sleep", "60"])
    os.kill(pid_of(victim, "sleep"), signal.SIGKILL)
    runner.finish()
    assert [(each["event"], each["state"]) for each in told(programs)] == [("end", state)]
    assert job("sleep")["state"] == state


def test_the_end_is_told_after_a_signal_to_every_process(programs):
    runner = start(programs, APPENDS, [], ["sleep", "60"])
    pid_of("job_pid", "sleep")
    for each in (*psutil.Process(runner.pid).children(), runner.popen):
        each.terminate()
    assert runner.finish().code == 143
    assert [each["state"] for each in told(programs)] == ["stopped"]


def test_a_hook_has_no_blocked_signal_and_no_descriptor_of_ours(programs):
    look = "sh -c 'grep -E \"^Sig(Blk|Ign)\" /proc/self/status; ls /proc/self/fd'"
    assert start(programs, look, [], ["true"]).finish().err == programs.start(*shlex.split(look)).finish().out


def test_a_detached_job_has_hooks_too(programs):
    assert start(programs, APPENDS, ["--detach"], ["sleep", "60"]).finish().code == 0
    runner = pid_of("runner_pid", "sleep")
    assert programs.ask("stop", "sleep").code == 0
    assert wait_until(lambda: not running(runner))
    assert [each["state"] for each in told(programs)] == ["stopped"]
