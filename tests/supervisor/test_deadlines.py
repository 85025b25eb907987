"""`--heartbeat-timeout auto`, the bounds on what used to have none, and giving up for lack of progress."""

import argparse
import contextlib
import datetime
import os
import signal

import numpy as np
import pytest

import slabwatch
from slabwatch import heartbeat_table
from slabwatch.cli import run
from slabwatch.job import policy
from slabwatch.job.heartbeat_timeout import HeartbeatTimeout
from slabwatch.job.options import Options
from slabwatch.job.watchdog import Watchdog
from tests.supervisor.programs import await_job, await_stopped, job, outlast


def parsed(text):
    run.describe(parser := argparse.ArgumentParser(exit_on_error=False))
    return parser.parse_args([f"--heartbeat-timeout={text}"]).heartbeat_timeout


def timeout_of(seconds, auto):
    fields = dict.fromkeys(Options._fields) | {"heartbeat_timeout": seconds, "auto_timeout": auto}
    return HeartbeatTimeout(Options(**fields))


def test_auto_as_people_type_it():
    assert {parsed(text) for text in ("auto", "AUTO", " Auto\r\n")} == {(600, True)}
    assert {parsed(text) for text in ("auto:90s", "AUTO: 1.5 min", "auto :90", "auto:0:01:30")} == {
        (90, True)
    }
    assert [parsed(text) for text in ("0:01:30", "0")] == [(90, False), (0, False)]
    for text in ("auto:", "auto:0", "auto:soon", "auto=90s", "auto 90s", "automatic", "auto:-1", "auto:1:30"):
        with pytest.raises(argparse.ArgumentError, match="auto:T"):
            parsed(text)


@pytest.mark.parametrize(("auto", "expected"), [(True, [600, 1000, 1000, 2000, 2000]), (False, [600] * 5)])
def test_auto_is_five_times_the_longest_pause_and_doubles_after_a_strike(auto, expected):
    timeout, seen = timeout_of(600, auto), []
    for pause in (100, 200, 1, None, 300):
        timeout.after_strike() if pause is None else timeout.after_pause(pause)
        seen.append(timeout.seconds)
    assert seen == expected


@pytest.mark.parametrize("block", ["if True", "with no_heartbeat()"])
def test_a_pause_is_learnt(programs, block):
    """The test is the clock, so that the pause takes no time."""
    timeout = timeout_of(600, auto=True)
    with contextlib.closing(Watchdog(timeout, None, print)) as watchdog:
        command = programs.python(
            f"heartbeat()\n{block}: say('paused'); input()\nheartbeat(); say('on'); rest()"
        )
        rank = programs.start(*command, env=os.environ | {heartbeat_table.ENVIRONMENT: watchdog.address})
        assert (rank.line(), watchdog.check(0), watchdog.check(500)) == ("paused", None, None)
        rank.tell()
        assert (rank.line(), watchdog.check(0), timeout.seconds) == ("on", None, 2500)
        assert watchdog.check(2499) is None and watchdog.check(1)


def test_what_is_learnt_is_shown_and_kept_across_a_restart_and_a_new_run(programs, ask):
    command = programs.python("""
        import select
        if not os.path.exists("paused"):
            heartbeat()
            time.sleep(0.5)
            open("paused", "w").close()
        say("ready")
        while not select.select([0], [], [], 0.01)[0]:
            heartbeat()
        sys.exit(len(os.read(0, 1)))
    """)
    flags = "--heartbeat-timeout auto:1 --restarts 1 --log-dir logs"
    runner = programs.run(flags, command)
    assert runner.line() == "ready"
    learnt = await_job(lambda found: (found["heartbeat_timeout_s"] or 0) > 1.5)["heartbeat_timeout_s"]
    runner.tell()
    assert runner.line() == "ready"
    assert job()["heartbeat_timeout_s"] >= learnt
    assert "s (auto)" in ask("status")[1]
    assert runner.finish().code == 0

    again = programs.run(flags, command)
    assert again.line() == "ready"
    assert job()["heartbeat_timeout_s"] >= learnt
    assert "as an earlier run learnt" in again.finish().err
    assert "earlier run" not in programs.run(f"{flags} --name other", ["true"]).finish().err


def test_an_honest_pause_gets_through_in_the_end(programs):
    command = programs.python("heartbeat(); time.sleep(0.6) if restart_count() else rest(); beat_for(0.2)")
    assert (
        programs.run("--heartbeat-timeout auto:0.5 --restarts 1 --log-dir logs", command).finish().code == 0
    )
    timeouts = [each["heartbeat_timeout_s"] for each in programs.events() if each["event"] == "timeout"]
    assert timeouts[0] == 1 and timeouts[-1] > 2


def test_a_hang_from_which_the_job_wakes_to_save_is_not_learnt_as_a_pause(programs):
    command = programs.python("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        heartbeat()
        signal.sigwait([signal.SIGTERM])
        heartbeat()
        sys.stdin.read()
    """)
    runner = programs.run("--heartbeat-timeout auto:0.4", command)
    timeout = await_job(lambda found: (found["heartbeat_timeout_s"] or 0) > 0.8)["heartbeat_timeout_s"]
    assert (timeout < 5 * 0.4, runner.finish().code) == (True, 124)


def test_what_used_to_go_unnoticed(programs):
    """All at once, since each has to outlast a deadline."""
    gone = "os.waitpid(in_fork(heartbeat), 0)\n"
    vacant, outlasted = (
        "for 0.5s since the last process that beat",
        "outlasted the timeout of a no_heartbeat()",
    )
    cases = {
        f"{gone}rest()": ("--heartbeat-timeout 0.1", vacant),
        "heartbeat(); os.execlp('sleep', 'sleep', '60')": (
            "--heartbeat-timeout 0.2",
            "for 1s since the last",
        ),
        f"{gone}time.sleep(1)": ("--heartbeat-timeout 0.1 --startup-timeout 60", None),
        f"{gone}with no_heartbeat(): time.sleep(1)": ("--heartbeat-timeout 0.1", None),
        "for _ in range(30): os.waitpid(in_fork(heartbeat), 0); time.sleep(0.05)": (
            "--heartbeat-timeout 0.2",
            None,
        ),
        "with no_heartbeat('100 ms'): rest()": ("", outlasted),
        "with no_heartbeat(0.1), no_heartbeat(), no_heartbeat(60): rest()": ("", outlasted),
        "with no_heartbeat(0.8):\n with no_heartbeat(0.5): pass\n rest()": ("", outlasted),
        "with no_heartbeat():\n in_fork(no_heartbeat(0.1)(rest))\n rest()": ("", outlasted),
        "with no_heartbeat(60):\n with no_heartbeat(0.5): heartbeat()\n time.sleep(1)": ("", None),
        "with no_heartbeat(0): time.sleep(1)": ("--startup-timeout 60", None),
    }
    runners = {
        script: programs.run(flags, programs.python(script, name=f"case{number}"))
        for number, (script, (flags, _)) in enumerate(cases.items())
    }
    for script, (_, reason) in cases.items():
        done = runners[script].finish()
        assert (
            (done.code, reason in done.err) == (124, True) if reason else (done.code, done.err) == (0, "")
        ), script


@pytest.mark.parametrize(("nodes", "limit"), [("1", "5s"), ("2", "5m05s")])
def test_a_node_whose_ranks_have_finished_may_wait_for_the_others(programs, nodes, limit):
    watchdog = Watchdog(timeout_of(1, auto=False), None, print)
    with contextlib.closing(watchdog):
        environment = os.environ | {"GROUP_WORLD_SIZE": nodes, heartbeat_table.ENVIRONMENT: watchdog.address}
        rank = programs.start(*programs.python("heartbeat(); say('ready'); input()"), env=environment)
        assert (rank.line(), watchdog.check(0)) == ("ready", None)
        rank.finish(stdin=b"\n")
        assert f"for {limit} since the last process" in watchdog.check(305).reason


def test_time_in_which_the_runner_is_stopped_does_not_count_against_a_block(programs):
    command = programs.python(
        "say('ready'); input()\nwith no_heartbeat(0.6): say('inside'); sys.stdin.read()"
    )
    runner = programs.run("--heartbeat-timeout 0.1", command)  # which only makes the clock tick fast
    assert runner.line() == "ready"
    runner.signal(signal.SIGSTOP)
    await_stopped(runner.pid)
    runner.tell()
    assert runner.line() == "inside"
    outlast(0.4)
    runner.signal(signal.SIGCONT)
    outlast(0.03)
    assert (runner.finish().code, runner.err) == (0, "")


def test_a_long_block_with_no_bound_is_mentioned_once_and_left_alone(programs):
    command = programs.python("with no_heartbeat(): sys.stdin.read()")
    runner = programs.patched({"job.watchdog.LONG_BLOCK_S": 0}, "--heartbeat-timeout 0.02", command)
    assert b"give the block a timeout" in runner.popen.stderr.readline()
    outlast(0.1)
    assert (runner.finish().code, runner.err) == (0, "")


def test_bad_values_are_refused_outside_a_job_too():
    for timeout in (None, 0, 1e200, "10 min", datetime.timedelta(hours=1)):
        with slabwatch.no_heartbeat(timeout):
            slabwatch.progress(np.int64(3))
    for timeout in (-1, "soon", float("nan")):
        with pytest.raises(ValueError, match=r"^timeout "), slabwatch.no_heartbeat(timeout):
            pass
    for step, error in ((1.5, TypeError), ("3", TypeError), (-1, ValueError), (2**63, ValueError)):
        with pytest.raises(error, match=r"^step "):
            slabwatch.progress(step)


def test_a_job_that_gets_no_further_is_given_up(programs):
    command = programs.python("""
        from slabwatch import progress
        for step in range([8, 8, 10, 9, 10, 10, 99][restart_count()]):
            progress(step)
        os._exit(4)
    """)
    done = programs.patched({"job.policy.FIRST_DELAY_S": 0.001}, "--restarts 100", command).finish()
    assert (done.code, len(job()["restarts"])) == (4, 5)
    assert "(no progress: 3 restarts in a row got no further than step 9). Giving up." in done.err


def restarts_allowed(failures):
    rules = policy.RestartPolicy(100)
    return sum(rules.after_failure(*failure) is not None for failure in failures)


def test_only_steps_tell_that_a_job_gets_no_further():
    assert restarts_allowed([(100, True, None)] * 20) == 20
    assert restarts_allowed([(1, True, step) for step in range(20)]) == 20  # quick, but no crash loop
    assert restarts_allowed([(100, True, 0)] + [(100, True, None)] * 20) == policy.NO_FURTHER
    assert restarts_allowed([(100, True, 0)] + [(100, False, None)] * 20) == policy.CRASH_LOOP


@pytest.mark.parametrize(("heartbeat_timeout", "patience"), [(None, 3600), (600, 3600), (7200, 14400)])
def test_a_closed_rendezvous_is_not_tried_for_ever(heartbeat_timeout, patience):
    rules = policy.RestartPolicy(1)
    delays = iter(lambda: rules.after_closed_rendezvous(10, heartbeat_timeout), None)
    assert sum(10 + delay for delay in delays) == pytest.approx(patience, abs=70)
    assert rules.after_failure(100, True) and rules.after_closed_rendezvous(10, heartbeat_timeout)
