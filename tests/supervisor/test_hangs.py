"""Heartbeats: what is a hang, what is not, and the stacks that a hang leaves."""

import contextlib
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

import slabwatch
from slabwatch import beats, linux
from slabwatch.job.notify import NotifySocket
from tests.supervisor.programs import await_stopped, job

LIMIT = "--heartbeat-timeout 0.3"

NOTIFY = """
import socket

def notify(text):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(text.encode(), os.environ["NOTIFY_SOCKET"].replace("@", "\\0"))
"""


def test_outside_a_job_the_calls_do_nothing(monkeypatch):
    monkeypatch.setenv("SLABWATCH_RESTART_COUNT", "junk")
    with slabwatch.no_heartbeat():
        slabwatch.heartbeat()
        beats.batch_delivered(3, 0.1)
        beats.worker_restarted("died")
    assert slabwatch.restart_count() == 0


def test_outside_linux_nothing_compiled_is_needed(programs):
    script = """if True:
        import os, sys
        sys.platform, sys.modules["slabwatch._process"], sys.modules["fcntl"] = "win32", None, None
        del os.register_at_fork
        import slabwatch, slabwatch.cli, slabwatch.units
        with slabwatch.no_heartbeat():
            slabwatch.heartbeat()
        print(slabwatch.restart_count(), slabwatch.cli.main(["status"]))
    """
    done = programs.start(
        sys.executable, "-c", script, env={**os.environ, "SLABWATCH_PULSES": "1:x"}
    ).finish()
    assert (done.out, done.err) == ("0 1\n", "slabwatch: this command needs Linux\n")


def test_an_address_that_outlived_its_job_gives_one_warning(programs, monkeypatch):
    monkeypatch.setenv("SLABWATCH_PULSES", f"{os.getpid()}:slabwatch-pulses-0")
    done = programs.start(*programs.python("heartbeat()\nwith no_heartbeat(): heartbeat()")).finish()
    assert (done.code, done.err.count("do not reach")) == (0, 1)


def test_a_hang_leaves_grouped_stacks_and_is_restarted(programs):
    command = programs.python("""
        import ctypes

        def stuck_in_c():
            ctypes.PyDLL(None).pause()
            ctypes.PyDLL(None).sleep(60)

        def rank():
            os.setsid()
            os.environ["RANK"] = str(number)
            if number == 2:
                heartbeat()
                stuck_in_c()
            while True:
                heartbeat(); time.sleep(0.01)

        for number in range(0 if restart_count() else 3):
            in_fork(rank)
        restart_count() or rest()
    """)
    done = programs.run(f"{LIMIT} --restarts 1 --log-dir logs", command).finish()
    assert done.code == 0
    assert "no heartbeat from rank 2 (process" in job()["restarts"][0]["reason"]
    saved = Path(job()["stacks"]).read_text()
    assert saved in done.err and "in stuck_in_c" in saved
    assert [each["event"] for each in programs.events()] == [
        *("start", "hang", "exit", "restart", "start", "exit", "end")
    ]


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(
            "signal.signal(signal.SIGTERM, lambda *_: os._exit(0)); heartbeat(); rest()", id="exit 0"
        ),
        pytest.param("signal.signal(signal.SIGTERM, signal.SIG_IGN); heartbeat(); rest()", id="deaf"),
        pytest.param("heartbeat(); in_fork(lambda: beat_for(60)); rest()", id="a fork beats on"),
        pytest.param("with no_heartbeat(): heartbeat()\nrest()", id="after no_heartbeat"),
        pytest.param(
            "heartbeat()\nif not os.fork():\n with no_heartbeat(): os._exit(0)\nrest()",
            id="died in no_heartbeat",
        ),
        pytest.param(f"{NOTIFY}\nnotify('STATUS=x\\nWATCHDOG=1\\n'); rest()", id="notify"),
        pytest.param(f"{NOTIFY}\nin_fork(lambda: notify('WATCHDOG=1')); rest()", id="notify by a helper"),
    ],
)
def test_a_hang_is_124(programs, script):
    done = programs.run("--heartbeat-timeout 0.1 --grace 0.1", programs.python(script)).finish()
    assert (done.code, job()["state"]) == (124, "hung")
    assert "in rest" in done.err


def test_a_stopped_process_hangs_and_still_gives_its_stack(programs):
    runner = programs.run(LIMIT, programs.python("heartbeat(); say(os.getpid()); beat_for(60)"))
    os.kill(pid := int(runner.line()), signal.SIGSTOP)
    await_stopped(pid)
    assert runner.finish().code == 124
    assert f"pid {pid}, stopped" in runner.err and "train.py" in runner.err.split("most recent call")[1]


def test_what_is_no_hang(programs):
    """All at once, since each has to outlast the deadline."""
    scripts = {
        "never beats": "time.sleep(1)",
        "beat and exited": "os.waitpid(in_fork(heartbeat), 0); time.sleep(1)",
        "beat and is a zombie": "in_fork(heartbeat); time.sleep(1)",
        "beat and ran another program": "heartbeat(); os.execlp('sleep', 'sleep', '1')",
        "a fork that never beats": "heartbeat(); pid = in_fork(rest); beat_for(1); os.kill(pid, 9)",
        "another process suspends": "with no_heartbeat():\n"
        " pid = in_fork(lambda: (heartbeat(), rest()))\n"
        " with no_heartbeat(): pass\n"
        " time.sleep(1); os.kill(pid, 9)",
        "a fork leaves the block": "with no_heartbeat():\n heartbeat()\n if os.fork(): time.sleep(1)",
        "traced": "import ctypes\n"
        "traced = lambda: ctypes.CDLL(None).ptrace(0, 0, 0, 0) or (heartbeat(), time.sleep(1))\n"
        "os.waitpid(in_fork(traced), 0)",
        "a loader's worker": "from slabwatch.workers import WorkerGroup\n"
        "w = WorkerGroup(lambda own: (heartbeat(), os.read(own.fd, 1)), 1, start_method='fork', title='t')\n"
        "beat_for(1)",
        "a worker of torch": "import types\n"
        "sys.modules['torch.utils.data'] = types.SimpleNamespace(get_worker_info=object)\n"
        "heartbeat(); time.sleep(1)",
        "notify by helpers": f"{NOTIFY}\n"
        "for _ in range(20): os.waitpid(in_fork(lambda: notify('WATCHDOG=1')), 0); time.sleep(0.05)",
        "notify and then heartbeat": f"{NOTIFY}\nnotify('WATCHDOG=1'); beat_for(1)",
    }
    runners = {
        case: programs.run("--heartbeat-timeout 0.5", programs.python(script, name=f"case{number}"))
        for number, (case, script) in enumerate(scripts.items())
    }
    assert {case: (each.finish().code, each.err) for case, each in runners.items()} == dict.fromkeys(
        scripts, (0, "")
    )


def test_a_healthy_notifier_does_not_hide_a_stuck_one(programs):
    script = """
        say(in_fork(lambda: (notify("WATCHDOG=1"), rest())))
        while True:
            notify("WATCHDOG=1")
            time.sleep(0.01)
    """
    done = programs.run(LIMIT, programs.python(NOTIFY, script)).finish()
    assert done.code == 124
    assert f"from process {done.out.strip()} for" in job()["outcome"]


@pytest.mark.skipif(not shutil.which("systemd-notify"), reason="needs systemd-notify")
def test_a_shell_script_beats_with_systemd_notify(programs):
    script = (
        "for i in $(seq 12); do systemd-notify WATCHDOG=1; sleep 0.05; done; echo $WATCHDOG_USEC; sleep 60"
    )
    done = programs.run("--heartbeat-timeout 0.5", ["sh", "-c", script]).finish()
    assert (done.code, done.out) == (124, "500000\n")


def test_a_job_can_report_its_own_hang(programs):
    assert (
        programs.run("", programs.python(NOTIFY, "notify('WATCHDOG=trigger'); rest()")).finish().code == 124
    )


def test_messages_from_other_users_are_not_heard(monkeypatch, tmp_path):
    stranger = max(os.getuid(), os.geteuid()) + 1
    datagrams = [None, (b"WATCHDOG=1", 8, os.getuid()), (b"WATCHDOG=trigger", 7, stranger)]
    monkeypatch.setattr(linux, "receive_with_sender", lambda receiver: datagrams.pop())
    with contextlib.closing(NotifySocket(str(tmp_path))) as receiver:
        assert receiver.take() == [(8, {"WATCHDOG": "1"})]


def test_the_startup_timeout_covers_the_time_before_the_first_beat(programs):
    silent = programs.run("--startup-timeout 0.1", ["sleep", "60"])
    begun = programs.run("--startup-timeout 0.8", programs.python("heartbeat(); time.sleep(1)"))
    command = programs.python(NOTIFY, "notify('READY=1'); time.sleep(1)", name="ready")
    ready = programs.run("--startup-timeout 0.8 --heartbeat-timeout 0.1", command)
    assert [each.finish().code for each in (silent, begun, ready)] == [124, 0, 0]
    assert "no first heartbeat within 0.1s" in silent.err and "no Python stack" in silent.err


def test_a_python_without_slabwatch_gives_stacks_and_keeps_its_own_sitecustomize(programs, monkeypatch):
    (programs.folder / "sitecustomize.py").write_text("mine = True")
    monkeypatch.setenv("PYTHONPATH", str(programs.folder))
    script = """if True:
        import sitecustomize, sys
        print(sitecustomize.mine, any("boot" in p for p in sys.path), "slabwatch" in sys.modules)
        def waiting(): input("ready\\n")
        waiting()
    """
    runner = programs.run("--name plain", ["sh", "-c", shlex.join([sys.executable, "-c", script])])
    assert (runner.line(), runner.line()) == ("True False False", "ready")
    assert "in waiting" in programs.ask("stacks", "plain").out
    assert runner.finish(stdin=b"\n").code == 0


def test_an_isolated_python_gives_stacks_once_it_has_beaten(programs):
    python, script = programs.python("heartbeat(); rest()")
    assert "in rest" in programs.run("--heartbeat-timeout 0.1", [python, "-I", script]).finish().err
