"""The process that the user started. It stands in for the job towards the shell and the scheduler.

It forks the supervisor, passes signals on to it, and ends as it does. Each of the two clears up the
whole job if the other is killed.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from slabwatch import core, linux
from slabwatch.errors import CommandError, printable
from slabwatch.job import records
from slabwatch.job.attempt import OWN_FAILURE
from slabwatch.job.journal import Journal, cannot_write
from slabwatch.job.launch import RunnerInfo
from slabwatch.job.notify import NotifySocket
from slabwatch.job.options import Options
from slabwatch.job.supervisor import MARKER, JobSupervisor

if TYPE_CHECKING:
    from slabwatch.job.output import Tee

_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Runner:
    def __init__(self, options: Options) -> None:
        _fill_standard_streams()
        if "LC_CTYPE" not in linux.environment_of(os.getpid()):
            os.environ.pop("LC_CTYPE", None)  # Python added it for its own sake.
        self._options = options
        self._name = records.checked_name(options.name or records.default_name(options.command))
        self._folder: str | None = None
        self._output: str | None = None
        self._tee: Tee | None = None
        self._lock: int | None = None  # It holds the name, which is free once the supervisor has ended.
        self._started_end: int | None = None  # A detached job writes here once it runs.
        self._hooks: int | None = None  # This pipe leads to the process that runs --on-event.
        self._interrupts: set[bool] = set()  # Each says whether a SIGINT came from the terminal.

    def run(self) -> int:
        self._claim_name()
        if place := self._options.log_dir or (self._options.detach and self._folder):
            self._open_log(place)
        return self._detach() if self._options.detach else self._supervise()

    def _claim_name(self) -> None:
        base = self._name
        try:
            for number in itertools.count(2):
                if (lock := records.claim(self._name)) is not None:
                    self._lock = lock
                    break
                if self._options.name is not None:
                    raise CommandError(
                        f"a job named {base!r} is running. Stop it first, or choose another --name."
                    )
                self._name = f"{base}-{number}"
            if self._options.detach:
                records.reserve(self._name)
            self._folder = records.folder(self._name)
        except OSError as error:
            if self._options.detach:
                raise CommandError(
                    f"cannot keep a record in {records.root()} ({error.strerror}), so a detached job could "
                    "not be found again. Set SLABWATCH_DIR to another place."
                ) from None
            _log(cannot_write(f"the job's record in {records.root()}", error))

    def _open_log(self, place: str) -> None:
        from slabwatch.job.output import Tee

        path = os.path.join(place, "output.log")
        try:
            os.makedirs(place, exist_ok=True)
            self._tee, self._output = Tee(path), path
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise CommandError(
                    f"cannot write {path} ({error.strerror}). Choose another --log-dir."
                ) from None
            _log(cannot_write(path, error))

    def _detach(self) -> int:
        started, self._started_end = os.pipe()
        if (pid := os.fork()) == 0:
            os.setsid()
            null = os.open(os.devnull, os.O_RDWR)
            for fd in range(3):
                os.dup2(null, fd)
            for fd in linux.open_files(os.getpid()):
                with contextlib.suppress(OSError):
                    if fd > 2 and os.get_inheritable(fd):  # The caller may be waiting for its end.
                        os.close(fd)
            return self._supervise()
        os.close(self._started_end)
        if not os.read(started, 1):
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            _log(records.load(self._name)["outcome"] or "the job did not start")
            return code if code > 0 else OWN_FAILURE
        _log(
            f"job {self._name!r} runs detached"
            + (f". Its output goes to {self._output}" if self._output else "")
        )
        print(self._name)
        return 0

    def _supervise(self) -> int:
        group = os.getpgrp() if linux.has_terminal() else 0
        runner = RunnerInfo(os.getpid(), group, frozenset(signal.pthread_sigmask(signal.SIG_BLOCK, ())))
        # What is ignored stays so, for us and for the job: that is how nohup works.
        passed_on = dict.fromkeys((*_PASSED_ON, self._options.warning_signal))
        wanted = [signum for signum in passed_on if signal.getsignal(signum) != signal.SIG_IGN]
        reaper = core.Reaper(None, (*wanted, MARKER, signal.SIGWINCH))
        if self._tee:
            self._tee.open_streams()
        hooks = self._options.on_event and self._start_hooks(self._options.on_event, reaper, wanted)
        earlier_children = linux.descendants(os.getpid(), False)  # A shell may have run us with exec.
        signal_pipe, signal_pipe_end = os.pipe()
        if (supervisor := os.fork()) == 0:
            reaper.close_in_child()
            os.close(signal_pipe_end)
            self._become_supervisor(runner, signal_pipe)
        _close(signal_pipe, self._lock, self._started_end)
        if self._tee:
            self._tee.start()
        code = self._pass_signals_on(reaper, supervisor, signal_pipe_end)
        if code < 0:
            outcome = self._clean_up_after_supervisor(reaper, earlier_children, -code)
            self._record_end(runner, supervisor, outcome)
            code = OWN_FAILURE
        _close(self._hooks)
        if self._tee or hooks:
            # A reader that never reads, or a hook, must not trap us. A warning is of no concern any more.
            if signal.SIGINT in wanted:
                linux.reset_signal(signal.SIGINT)
            linux.unblock_signals(keep=[MARKER, signal.SIGUSR1, signal.SIGUSR2, self._options.warning_signal])
        if hooks:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(hooks, 0)  # A container or a scheduler would end them with us.
        if self._tee:
            self._tee.finish()
            if self._tee.lost_stdout and code == 0:
                self._tee.log(
                    f"the job succeeded, but its stdout is incomplete. The exit code is {OWN_FAILURE}."
                )
                code = OWN_FAILURE
        if True in self._interrupts or (self._interrupts and code == 128 + signal.SIGINT):
            raise KeyboardInterrupt
        return code

    def _start_hooks(self, command: list[str], reaper: core.Reaper, wanted: Sequence[int]) -> int:
        events, self._hooks = os.pipe()
        os.set_blocking(self._hooks, False)
        if pid := os.fork():
            os.close(events)
            return pid
        try:
            os.setsid()
            reaper.close_in_child()
            _close(self._hooks, self._lock, self._started_end)
            if self._tee:
                self._tee.redirect()
            for signum in wanted:  # A scheduler may signal every process, and the end is still to be told.
                linux.survive_signal(signum)
            linux.unblock_signals()
            from setproctitle import setproctitle

            from slabwatch.job import hooks

            setproctitle("slab-hooks")
            with open(events, "rb") as lines:
                hooks.serve(command, lines, _log)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)

    def _pass_signals_on(self, reaper: core.Reaper, supervisor: int, signal_pipe: int) -> int:
        while True:
            reaper.wait(None)
            for signum, from_terminal in reaper.take_signals():
                if signum == signal.SIGINT:
                    self._interrupts.add(from_terminal)
                if signum != signal.SIGWINCH:
                    with contextlib.suppress(BrokenPipeError):
                        os.write(signal_pipe, bytes((signum, from_terminal)))
                elif self._tee:
                    self._tee.resize()
            for pid, status in reaper.reap():
                if pid == supervisor and core.has_ended(status):
                    return os.waitstatus_to_exitcode(status)

    def _clean_up_after_supervisor(
        self, reaper: core.Reaper, earlier_children: list[int], signum: int
    ) -> str:
        for pid in reaper.kill_all(spare=earlier_children.__contains__):
            _log(core.describe_survivor(pid))
        outcome = f"ended, because its supervisor was killed by {core.signal_name(signum)}"
        _log(f"the job was {outcome}")
        return outcome

    def _record_end(self, runner: RunnerInfo, supervisor: int, outcome: str) -> None:
        """The name fell free with the supervisor, so the record may be another job's by now."""
        record, claimed, lock = self._first_record(runner, ""), None, None
        with contextlib.suppress(CommandError, OSError):
            claimed = records.claim(self._name)
            if (found := records.load(self._name))["keeper_pid"] == supervisor:
                record, lock = found, claimed
        Journal(record, lock, self._options.log_dir, self._hooks).end("failed", OWN_FAILURE, outcome)
        _close(claimed)

    def _become_supervisor(self, runner: RunnerInfo, signal_pipe: int) -> NoReturn:
        code = OWN_FAILURE
        try:
            linux.block_signals(signal.valid_signals())
            os.setpgid(0, 0)
            if self._tee:
                self._tee.redirect()
            notify_socket = NotifySocket(self._folder)
            record = self._first_record(runner, notify_socket.address)
            journal = Journal(record, self._lock, self._options.log_dir, self._hooks)
            code = JobSupervisor(self._options, runner, signal_pipe, journal, notify_socket).serve(
                self._job_started
            )
        except OSError as error:
            _log(f"cannot supervise the job: {error}")
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(code)

    def _job_started(self) -> None:
        if self._started_end is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._started_end, b"1")
            os.close(self._started_end)
            self._started_end = None
        from setproctitle import setproctitle  # An earlier import would delay the job.

        # The title has neither "slabwatch" nor the command, so killing those by name spares the supervisor.
        setproctitle("slab-supervisor")

    def _first_record(self, runner: RunnerInfo, socket: str) -> records.Record:
        return records.Record(
            version=records.VERSION,
            name=self._name,
            command=self._options.command,
            cwd=linux.working_folder(),
            state="running",
            started=time.time(),
            ended=None,
            exit_code=None,
            outcome=None,
            restarts=[],
            max_restarts=self._options.restarts,
            grace=self._options.grace,
            boot_id=linux.boot_id(),
            runner_pid=runner.pid,
            keeper_pid=os.getpid(),
            keeper_started=linux.start_time(os.getpid()) or 0,
            job_pid=None,
            socket=socket,
            output=self._output,
            stacks=None,
        )


def _fill_standard_streams() -> None:
    """Where one is closed, the next file that we open would take its place."""
    while (fd := os.open(os.devnull, os.O_RDWR)) < 3:
        os.set_inheritable(fd, True)
    os.close(fd)


def _close(*fds: int | None) -> None:
    for fd in fds:
        if fd is not None:
            os.close(fd)


def _log(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"slabwatch: {printable(text)}\n".encode())
