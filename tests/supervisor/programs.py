"""Real programs for the tests to start, read and signal."""

import contextlib
import json
import os
import select
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from slabwatch.errors import CommandError
from slabwatch.job import records
from slabwatch.job.snapshot import snapshot
from tests.leaks import wait_until

SLABWATCH = (sys.executable, "-m", "slabwatch")
REPOSITORY = Path(__file__).parents[2]

PRELUDE = """
import os, signal, sys, time
from slabwatch import heartbeat, no_heartbeat, restart_count

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

def rest():
    time.sleep(60)

def beat_for(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        heartbeat()
        time.sleep(0.01)

def in_fork(function):
    if (pid := os.fork()) == 0:
        function()
        os._exit(0)
    return pid
"""

# Ranks in sessions of their own, as torchrun's are, and a double-forked daemon that ignores SIGTERM.
TREE = """
ready, ready_end = os.pipe()

def settle():
    os.write(ready_end, b"1")
    rest()

def rank():
    os.setsid()
    in_fork(settle)
    settle()

def daemon():
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    in_fork(settle)

in_fork(rank), in_fork(rank), os.waitpid(in_fork(daemon), 0)
for _ in range(5):
    os.read(ready, 1)
say("ready")
"""


class Program:
    """All that it starts inherits its stdout, so the end of that stream shows that nothing is left."""

    def __init__(self, command, **options):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.popen = subprocess.Popen(command, bufsize=0, start_new_session=True, **streams | options)
        self.pid = self.popen.pid

    def line(self):
        assert select.select([self.popen.stdout], [], [], 20)[0], "the program says nothing"
        return self.popen.stdout.readline().decode().strip()

    def tell(self):
        self.popen.stdin.write(b"\n")

    def signal(self, signum):
        os.kill(self.pid, signum)

    def finish(self, timeout=20, stdin=None):
        out, err = self.popen.communicate(stdin, timeout)
        self.out, self.err = ((text or b"").decode(errors="surrogateescape") for text in (out, err))
        self.code = self.popen.returncode
        return self

    def kill(self):
        if self.popen.poll() is None:
            for each in (*psutil.Process(self.pid).children(recursive=True), self.popen):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        with self.popen:
            pass


class Programs:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._started = []

    def python(self, *parts, name="train"):
        path = self.folder / f"{name}.py"
        path.write_text(PRELUDE + "".join(map(textwrap.dedent, parts)))
        return [sys.executable, str(path)]

    def start(self, *command, **options):
        self._started.append(Program(command, **{"cwd": self.folder} | options))
        return self._started[-1]

    def run(self, flags, command, **options):
        return self.start(*SLABWATCH, "run", *flags.split(), "--", *command, **options)

    def patched(self, constants, flags, command):
        """`slabwatch run` with other constants, such as {"job.policy.FIRST_DELAY_S": 60}."""
        lines = [
            f"import slabwatch.{name.rpartition('.')[0]}; slabwatch.{name} = {constants[name]}"
            for name in constants
        ]
        script = "\n".join([*lines, "import sys, slabwatch.cli; sys.exit(slabwatch.cli.main())"])
        return self.start(sys.executable, "-c", script, "run", *shlex.split(flags), "--", *command)

    def ask(self, *words):
        return self.start(*SLABWATCH, *words).finish()

    def events(self, log_dir="logs"):
        """The job can speak before its first event is written."""
        path = self.folder / log_dir / "events.jsonl"
        assert wait_until(path.exists)
        return [json.loads(line) for line in path.read_text().splitlines()]

    def end_all(self):
        for each in self._started:
            each.kill()
        if not Path(os.environ.get("SLABWATCH_DIR", "/")).is_relative_to(self.folder):
            return  # the jobs on record there are the developer's own, or another test's
        with contextlib.suppress(CommandError):
            for name in records.names():
                with contextlib.suppress(CommandError, psutil.NoSuchProcess):
                    record = records.load(name)
                    if (supervisor := records.supervisor_of(record)) is not None:  # a detached one
                        psutil.Process(supervisor).parent().kill()
                        wait_until(lambda record=record: records.supervisor_of(record) is None)


def job(name="train"):
    return snapshot(records.load(name))


def await_job(condition, name="train"):
    def look():
        return name in records.names() and condition(found := job(name)) and found

    found = wait_until(look)
    assert found, job(name)
    return found


def pid_of(role, name="train"):
    """The job can speak before its pid is on record."""
    return await_job(lambda found: found["job_pid"], name)[role]


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def await_stopped(pid):
    assert wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def outlast(limit):
    """Lets a deadline pass, to show that nothing happens."""
    time.sleep(2 * limit)
