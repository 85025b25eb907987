"""A group whose trainer is another process, which the test kills, stops or interrupts."""

import os
import random
import signal
import time

import pytest

from tests.supervisor.programs import REPOSITORY, await_stopped, outlast

METHODS = ["fork", "spawn", "forkserver"]

TRAINER = f"""
sys.path.insert(0, {str(REPOSITORY)!r})
import select
from slabwatch.workers import WorkerGroup
from tests.supervisor import targets

def stuck_group():
    target = targets.start_daemons_and_stick
    group = WorkerGroup(target, 3, start_method=sys.argv[1], title="test", grace=0.02)
    for index in range(3):
        os.read(group.channel(index), 1)
    return group
"""


@pytest.fixture
def trainer(programs):
    def trainer(script, method="fork"):
        body = "".join(f"    {line}\n" for line in script.strip().split("\n        "))
        return programs.start(*programs.python(TRAINER, f"if __name__ == '__main__':\n{body}"), method)

    return trainer


@pytest.mark.parametrize(
    ("method", "kill", "fallbacks"),
    [*((method, os.kill, "0") for method in METHODS), ("fork", os.killpg, "0"), ("fork", os.kill, "1")],
)
def test_kill_9_of_the_trainer_leaves_nothing(trainer, monkeypatch, method, kill, fallbacks):
    monkeypatch.setenv("SLABWATCH_FALLBACKS", fallbacks)
    program = trainer("group = stuck_group(); say('ready'); rest()", method)
    assert program.line() == "ready"
    kill(program.pid, signal.SIGKILL)
    assert "Traceback" not in program.finish(timeout=5).err


@pytest.mark.parametrize(("method", "cycle_s"), [("fork", 0.1), ("spawn", 0.5), ("forkserver", 0.3)])
def test_kill_9_at_any_phase_leaves_nothing(trainer, method, cycle_s):
    generator, rounds = random.Random(4), 4
    for phase in range(rounds):
        program = trainer("say('ready')\n        while True: stuck_group().close()", method)
        assert program.line() == "ready"
        time.sleep((phase + generator.random()) / rounds * cycle_s)
        generator.choice([os.kill, os.killpg])(program.pid, signal.SIGKILL)
        assert program.finish(timeout=5).err == ""


def test_killing_the_trainer_and_its_supervisor_together_leaves_nothing(trainer):
    program = trainer("group = stuck_group(); say(group.supervisor_pid); rest()")
    supervisor = int(program.line())
    for pid, signum in ((supervisor, signal.SIGSTOP), (program.pid, signal.SIGSTOP)):
        os.kill(pid, signum)
    os.kill(supervisor, signal.SIGKILL)
    program.signal(signal.SIGKILL)
    assert program.finish(timeout=5).code == -9


@pytest.mark.parametrize("ending", ["sys.exit(3)", "os._exit(3)"])
def test_a_trainer_that_exits_without_closing_leaves_nothing(trainer, ending):
    program = trainer(f"group = stuck_group(); {ending}").finish(timeout=10)
    assert (program.code, program.err) == (3, "")


def test_without_pidfds_a_killed_supervisor_is_noticed(trainer, monkeypatch):
    monkeypatch.setenv("SLABWATCH_FALLBACKS", "1")
    program = trainer("""
        group = stuck_group()
        os.kill(group.supervisor_pid, signal.SIGKILL)
        select.select([group], [], [])
        say(*(event.cause for event in group.events()))
    """)
    assert program.finish(timeout=10).out == "supervisor supervisor supervisor\n"


def test_a_trainer_that_adopts_orphans_gets_no_zombies_from_a_killed_supervisor(trainer):
    program = trainer("""
        from slabwatch import linux
        linux.become_subreaper()
        group = WorkerGroup(targets.serve, 3, start_method="fork", title="test")
        while not all(group.pids()): time.sleep(0.001)
        os.kill(group.supervisor_pid, signal.SIGKILL)
        select.select([group], [], [])
        say(len(group.events()), linux.descendants(os.getpid()))
    """)
    assert program.finish().out == "3 []\n"


def test_a_stopped_trainer_is_no_hang(trainer):
    program = trainer("""
        group = WorkerGroup(targets.serve, 1, start_method="fork", title="test", stall_timeout=0.3)
        os.write(group.channel(0), b"os.read(context.fd, 1)\\n")
        while not group.heartbeat(0)[1]: time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGSTOP)
        os.write(group.channel(0), b"x")
        say(os.read(group.channel(0), 99).decode().strip(), group.events())
    """)
    await_stopped(program.pid)
    outlast(0.3)
    program.signal(signal.SIGCONT)
    assert program.finish().out == "b'x' []\n"


def test_ctrl_c_at_any_instant_is_raised_once_and_leaks_nothing(trainer):
    program = trainer("""
        from slabwatch import linux
        WorkerGroup(targets.serve, 2, start_method="fork", title="test").close()
        before = sorted(os.listdir("/proc/self/fd"))
        for _ in range(30):
            try:
                say("ready")
                while True:
                    WorkerGroup(targets.serve, 2, start_method="fork", title="test").close()
            except KeyboardInterrupt:
                pass
        say(before == sorted(os.listdir("/proc/self/fd")), linux.descendants(os.getpid()))
    """)
    generator = random.Random(4)
    for _ in range(30):
        assert program.line() == "ready"
        time.sleep(generator.random() * 0.02)
        os.killpg(program.pid, signal.SIGINT)
    assert (program.finish().out, program.err) == ("True []\n", "")
