"""Starts a job's command as a shell would have, in the environment that lets it beat."""

from __future__ import annotations

import os
import signal
from typing import NamedTuple, NoReturn

from slabwatch import heartbeat_table, linux, programs
from slabwatch.errors import CannotRun
from slabwatch.job.options import Options
from slabwatch.preemption import WARNING_VARIABLE


class RunnerInfo(NamedTuple):
    """What the runner was started with, and the job inherits in its place."""

    pid: int
    group: int  # It is the terminal's job, or 0 with no terminal. The job then gets a group of its own.
    blocked: frozenset[int]


def environment(options: Options, name: str, restarts: int, table: str, notify_socket: str) -> dict[str, str]:
    outer = ("WATCHDOG_PID", "WATCHDOG_USEC", WARNING_VARIABLE)
    variables = {key: value for key, value in os.environ.items() if key not in outer}
    if signal.getsignal(options.warning_signal) != signal.SIG_IGN:
        variables[WARNING_VARIABLE] = str(options.warning_signal)
    variables |= {
        "SLABWATCH_NAME": name,
        "SLABWATCH_RESTART_COUNT": str(restarts),
        "SLABWATCH_GRACE": repr(options.grace),
        heartbeat_table.ENVIRONMENT: table,
        "NOTIFY_SOCKET": notify_socket,
        "PYTHONPATH": programs.python_path(),
    }
    if options.heartbeat_timeout is not None:
        variables["WATCHDOG_USEC"] = str(int(options.heartbeat_timeout * 1e6))
    return variables


def start(command: list[str], variables: dict[str, str], runner: RunnerInfo) -> int:
    """Returns the pid once the program runs."""
    failure, failure_end = os.pipe()
    with open(failure, "rb") as file:
        try:
            if (pid := os.fork()) == 0:
                _become(command, variables, runner, failure_end)
        finally:
            os.close(failure_end)
        if code := file.read():
            raise CannotRun(command[0], int(code))
    return pid


def _become(command: list[str], variables: dict[str, str], runner: RunnerInfo, failure: int) -> NoReturn:
    try:
        linux.signal_on_parent_death(signal.SIGKILL)  # The runner and the supervisor may die together.
        os.setpgid(0, runner.group)
        for signum in (*linux.handled_signals(), signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores those two.
            linux.reset_signal(signum)
        # A Ctrl-Z just now would stop us short of the exec, for which the supervisor waits.
        linux.reset_signal(signal.SIGTSTP, signal.getsignal(signal.SIGTSTP) or (lambda *_: None))
        linux.unblock_signals(runner.blocked)
        programs.start(command, lambda words: os.execvpe(words[0], words, variables))
    except (CannotRun, OSError) as error:
        os.write(failure, str(error.errno).encode())
    finally:
        os._exit(126)
