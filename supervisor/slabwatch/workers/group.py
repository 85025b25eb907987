"""This is the trainer's side of a worker group.

The compiled SupervisorHandle owns the supervisor and every descriptor, and ends them when it is dropped. So a
WorkerGroup has no finalizer of its own, and must stay out of reference cycles.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import marshal
import os
import signal
from collections.abc import Callable, Container

from slabwatch import beats, linux
from slabwatch._gate import gate
from slabwatch.core import new_first_tag
from slabwatch.errors import printable
from slabwatch.units import parse_time
from slabwatch.workers import mp_private, offsets, supervisor, worker_table
from slabwatch.workers.events import Exited, Stalled
from slabwatch.workers.process import WorkerProcess
from slabwatch.workers.worker import GroupConfig, WorkerContext

atexit.register(linux.end_all_groups)


class WorkerGroup:
    """Runs `target(context)` in `count` workers, under a supervisor. One thread at a time may use it.

    With `started`, only so many begin at once. restart() starts any of the others. closing.py explains
    `grace` and `is_patient_at_exit`. Forked workers go on sharing the offsets of the descriptors that
    `shared_files` returns. A lone one leaves those of `continued_files` where it stopped reading. Both are
    called only if there is a read-only file. mp_private.run_as_process explains `is_like_torchs`.
    """

    def __init__(
        self,
        target: Callable[[WorkerContext], object],
        count: int,
        *,
        start_method: str,
        title: str,
        stall_timeout: float | None = None,
        report_after: float = 60.0,
        grace: float = 5.0,
        is_patient_at_exit: bool = False,
        is_like_torchs: bool = False,
        shared_files: Callable[[], Container[int]] = tuple,
        continued_files: Callable[[], Container[int]] = tuple,
        started: int | None = None,
    ) -> None:
        if start_method not in ("fork", "spawn", "forkserver"):
            raise ValueError(f"start_method must be 'fork', 'spawn' or 'forkserver', not {start_method!r}")
        if count < 1:
            raise ValueError(f"a worker group needs at least one worker, not {count}")
        if stall_timeout is not None:
            stall_timeout = parse_time(stall_timeout, "stall_timeout")
        report_after, grace = parse_time(report_after, "report_after"), parse_time(grace, "grace")
        self._target = target  # This also keeps alive what its pickle only names, such as semaphores.
        self._shared_files, self._continued_files = shared_files, continued_files
        started = count if started is None else started
        self._exits: list[Exited | None] = [
            None if index < started else Exited(index, None, 0, None, "killed", False, "", (), True)
            for index in range(count)
        ]
        self._unread: list[Exited | Stalled] = []
        first_tag = new_first_tag()
        self._handle = handle = linux.SupervisorHandle(
            count, worker_table.MEMFD_NAME.encode(), worker_table.size(count), grace, first_tag
        )
        try:
            self._table = worker_table.WorkerTable(memoryview(handle.table))
            header = self._table.header
            header[worker_table.VERSION], header[worker_table.COUNT], header[worker_table.TRAINER] = (
                worker_table.LAYOUT,
                count,
                os.getpid(),
            )
            self._config = GroupConfig(
                os.getpid(),
                linux.start_time(os.getpid()),
                int(count),
                start_method,
                printable(title),
                stall_timeout,
                report_after,
                min(grace, 1e9),
                is_patient_at_exit,
                is_like_torchs,
                # Torch's forked workers inherit the trainer's handler, which may let them carry on.
                start_method != "fork" or signal.getsignal(signal.SIGINT) is signal.default_int_handler,
                handle.table_fd,
                first_tag,
            )
            if start_method != "fork":
                self._pickle_target()
            self._launch()
            for index in range(count):
                if index < started:
                    handle.open_channel(index, marshal.dumps(("start", index)))
                else:
                    self._table.note_exit(index, 0)
        except BaseException:
            handle.close()  # Otherwise it would stay open until the traceback is dropped.
            raise

    @property
    def supervisor_pid(self) -> int | None:
        return self._handle.supervisor or None

    def channel(self, index: int) -> int:
        """Returns the trainer's end of a worker's socket. The group closes it."""
        return self._open().channel(index)

    def fileno(self) -> int:
        """This descriptor is readable when events() has news."""
        return self._open().fds[0]

    def heartbeat(self, index: int) -> memoryview:
        """Returns the live words of WorkerContext.heartbeat. After close() they stand still."""
        return self._table.heartbeat(index)

    def pids(self) -> list[int | None]:
        """Gives None for a worker that is not yet, or no longer, running."""
        if not self._handle.supervisor:
            return [None] * len(self._exits)
        return [self._table.row(index)[worker_table.PID] or None for index in range(len(self._exits))]

    def processes(self) -> list[WorkerProcess]:
        return [WorkerProcess(self, index, self._table.row(index)) for index in range(len(self._exits))]

    def supervises(self, index: int) -> bool:
        """Tells any thread whether a living supervisor of this process was asked to start that worker."""
        handle = self._handle
        return handle.usable and handle.channel(index) >= 0 and not handle.supervisor_ended()

    def events(self) -> list[Exited | Stalled]:
        """Returns the news since the last call. It waits only to clear up after a dead supervisor."""
        handle = self._handle
        if handle.usable and handle.supervisor:
            ended = handle.supervisor_ended()  # This comes first, so that its last packets are still read.
            control = handle.fds[1]
            while (received := linux.receive(control, True)) is not None and received[0]:
                self._record(*marshal.loads(received[0]))
                linux.receive(control)  # It is taken out only now, so that Ctrl-C loses no packet.
            if ended or received is not None:
                handle.reap_supervisor()
        if handle.usable and not handle.supervisor:
            self._record_lost_workers()
        events, self._unread = self._unread, []
        return events

    def exited(self, index: int) -> Exited | None:
        """Keeps this worker's Exited until restart(), since Ctrl-C can lose the list from events()."""
        return self._exits[index]

    def restart(self, index: int) -> None:
        """Starts a replacement, with a new channel and a zeroed heartbeat, for a worker that has Exited."""
        handle = self._open()
        if self._exits[index] is None:
            raise RuntimeError(f"worker {index} has not exited: kill() it and wait for its Exited first")
        self._table.clear(index)
        if not handle.supervisor:
            self._launch()
        request = marshal.dumps(("start", int(index)))
        exited, self._exits[index] = self._exits[index], None
        try:
            handle.open_channel(index, request)
        except OSError:
            self._exits[index] = exited
            raise

    def kill(self, index: int) -> None:
        """Kills a worker and all that it started. An Exited follows, unless one was already given."""
        handle = self._open()
        if self._exits[index] is None and handle.supervisor:
            with contextlib.suppress(ConnectionError):  # events() reports a dead supervisor.
                linux.send(handle.fds[1], marshal.dumps(("kill", int(index))), True)

    def note_restart(self, index: int, reason: str) -> None:
        """Records it for `slabwatch status`."""
        self._table.note_restart(index, reason)
        beats.worker_restarted(f"worker {index} {reason}")

    def close(self) -> None:
        """Asks all workers to end, waits `grace` for each, and kills the rest. In a fork it does nothing."""
        self._handle.close()

    def _open(self) -> linux.SupervisorHandle:
        if not self._handle.usable:
            raise ValueError("this group is closed, or belongs to another process")
        return self._handle

    def _pickle_target(self) -> None:
        payload = self._handle.new_memfd(b"slabwatch-target")
        inherited = mp_private.pickle_for_workers(self._target, payload, self._handle.keep_copy)
        self._config = self._config._replace(
            payload_fd=payload,
            inherited=tuple(inherited),
            python=tuple(mp_private.python_command()),
        )

    def _launch(self) -> None:
        handle, config = self._handle, self._config
        mp_private.flush_std_streams()  # Otherwise each fork would write the buffer again.
        handle.open_control()
        control, in_fork = handle.fds[2], config.start_method == "fork"
        self._table.header[worker_table.BOOTING] = not in_fork
        launch: Callable[..., object]
        fds = [control, config.table_fd, config.payload_fd, *config.inherited]
        if in_fork:
            files = offsets.read_only_files()
            shared = self._shared_files() if files else ()
            files = [each for each in files if each[0] not in shared]
            continued = self._continued_files() if files and config.count == 1 else ()
            config = config._replace(
                files=tuple(files), continued=tuple(each for each in files if each[0] in continued)
            )
            launch = functools.partial(supervisor.run, config, control, self._table, self._target)
        elif config.start_method == "forkserver":
            # This is outside the gate, since the server may import the script. If we lose this supervisor's
            # pid, it ends with its socket, and the server reaps it.
            pid = mp_private.fork_from_server(functools.partial(supervisor.main_in_fork_server, config), fds)
            launch = functools.partial(int, pid)
        else:
            arguments = (tuple(config), control)
            launch = functools.partial(
                mp_private.spawn_python, list(config.python), supervisor.__name__, arguments, fds
            )
        # A handler's exception would be swallowed in an at-fork hook, and just after would lose us the pid.
        with gate:
            handle.launch(launch, in_fork)

    def _record(self, kind: str, index: int, *details: object) -> None:
        event = (Exited if kind == "exited" else Stalled)(index, *details)  # type: ignore[arg-type]
        if event not in self._unread:
            self._unread.append(event)
        if isinstance(event, Exited):
            self._exits[index] = event

    def _record_lost_workers(self) -> None:
        for index, exited in enumerate(self._exits):
            if exited is None:
                pid = self._table.row(index)[worker_table.PID] or None
                if not self._table.row(index)[worker_table.ENDED]:
                    self._table.note_exit(index, -signal.SIGKILL)
                gone = pid is None or linux.start_time(pid) is None
                heartbeat = tuple(self._table.heartbeat(index))
                self._record(
                    "exited", index, pid, None, signal.SIGKILL.value, "supervisor", False, "", heartbeat, gone
                )
