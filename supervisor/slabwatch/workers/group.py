"""The trainer's side of a crew.

The compiled Tether owns the supervisor and every descriptor, and ends them when it is dropped. So a
WorkerGroup has no finalizer of its own, and must stay out of reference cycles.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import marshal
import os
import signal
from collections.abc import Callable

from slabwatch import beats, linux
from slabwatch._gate import gate
from slabwatch.core import printable
from slabwatch.units import parse_time
from slabwatch.workers import board, mp_private, supervisor
from slabwatch.workers.events import Exited, Stalled
from slabwatch.workers.worker import Plan, WorkerContext

atexit.register(linux.end_all_crews)


def _new_first_tag() -> int:
    """Random, to be unique on the machine, and far above any limit that someone would set."""
    return 1 << 62 | int.from_bytes(os.urandom(8), "little") >> 3


class WorkerGroup:
    """`count` workers that each run `target(seat)`, under a supervisor process. For one thread at a time."""

    def __init__(
        self,
        target: Callable[[WorkerContext], object],
        count: int,
        *,
        start_method: str,
        title: str,
        stall_timeout: float | None = None,
        report_after: float = 60.0,
        grace: float = 2.0,
    ) -> None:
        if start_method not in ("fork", "spawn", "forkserver"):
            raise ValueError(f"start_method must be 'fork', 'spawn' or 'forkserver', not {start_method!r}")
        if count < 1:
            raise ValueError(f"a crew needs at least one worker, not {count}")
        if stall_timeout is not None:
            stall_timeout = parse_time(stall_timeout, "stall_timeout")
        report_after, grace = parse_time(report_after, "report_after"), parse_time(grace, "grace")
        self._target = target  # also keeps alive what its pickle only names, such as semaphores
        self._exits: list[Exited | None] = [None] * count
        self._unread: list[Exited | Stalled] = []
        first_tag = _new_first_tag()
        self._tether = tether = linux.Tether(
            count, board.MEMFD_NAME.encode(), board.size(count), grace, first_tag
        )
        try:
            self._board = board.Board(memoryview(tether.board))
            header = self._board.header
            header[board.VERSION], header[board.COUNT], header[board.TRAINER] = (
                board.LAYOUT,
                count,
                os.getpid(),
            )
            self._plan = Plan(
                os.getpid(),
                int(count),
                start_method,
                printable(title),
                stall_timeout,
                report_after,
                tether.board_fd,
                first_tag,
            )
            if start_method != "fork":
                self._pickle_target()
            self._launch()
            for index in range(count):
                tether.open_channel(index, marshal.dumps(("start", index)))
        except BaseException:
            tether.close()  # now, and not when the traceback is dropped
            raise

    @property
    def supervisor_pid(self) -> int | None:
        return self._tether.supervisor or None

    def channel(self, index: int) -> int:
        """The trainer's end of a worker's socket. The crew closes it."""
        return self._open().channel(index)

    def fileno(self) -> int:
        """Readable when events() has news."""
        return self._open().fds[0]

    def heartbeat(self, index: int) -> memoryview:
        """The live words of WorkerContext.heartbeat. All zero after close()."""
        return self._board.heartbeat(index)

    def pids(self) -> list[int | None]:
        """None for a worker that is not yet, or no longer, running."""
        if not self._tether.supervisor:
            return [None] * len(self._exits)
        return [self._board.row(index)[board.PID] or None for index in range(len(self._exits))]

    def events(self) -> list[Exited | Stalled]:
        """What has happened since the last call. It waits only to clear up after a dead supervisor."""
        tether = self._tether
        if tether.usable and tether.supervisor:
            ended = tether.supervisor_ended()  # asked first, so that its last packets are still read
            control = tether.fds[1]
            while (received := linux.receive(control, True)) is not None and received[0]:
                self._record(*marshal.loads(received[0]))
                linux.receive(control)  # only now, so that Ctrl-C loses no packet
            if ended or received is not None:
                tether.bury_supervisor()
        if tether.usable and not tether.supervisor:
            self._record_lost_workers()
        events, self._unread = self._unread, []
        return events

    def exited(self, index: int) -> Exited | None:
        """The Exited that events() gave for this seat, until restart(): Ctrl-C can lose the list itself."""
        return self._exits[index]

    def restart(self, index: int) -> None:
        """Starts a replacement, with a new channel and a zeroed heartbeat, for a worker that has Exited."""
        tether = self._open()
        if self._exits[index] is None:
            raise RuntimeError(f"worker {index} has not exited: kill() it and wait for its Exited first")
        self._board.clear(index)
        if not tether.supervisor:
            self._launch()
        order = marshal.dumps(("start", int(index)))
        exited, self._exits[index] = self._exits[index], None
        try:
            tether.open_channel(index, order)
        except OSError:
            self._exits[index] = exited
            raise

    def kill(self, index: int) -> None:
        """Kills a worker and all that it started. An Exited follows, unless one was already given."""
        tether = self._open()
        if self._exits[index] is None and tether.supervisor:
            with contextlib.suppress(ConnectionError):  # events() reports a dead supervisor
                linux.send(tether.fds[1], marshal.dumps(("kill", int(index))), True)

    def note_restart(self, index: int, reason: str) -> None:
        """For `slabwatch status`."""
        self._board.note_restart(index, reason)
        beats.worker_restarted(f"worker {index} {reason}")

    def close(self) -> None:
        """Asks all workers to end, waits `grace` at most, and kills the rest. In a fork it does nothing."""
        self._tether.close()

    def _open(self) -> linux.Tether:
        if not self._tether.usable:
            raise ValueError("this crew is closed, or belongs to another process")
        return self._tether

    def _pickle_target(self) -> None:
        payload = self._tether.new_memfd(b"slabwatch-target")
        inherited = mp_private.pickle_for_workers(self._target, payload, self._tether.keep_copy)
        self._plan = self._plan._replace(
            payload_fd=payload,
            inherited=tuple(inherited),
            python=tuple(mp_private.python_command()),
            preload=tuple(mp_private.forkserver_preload() if self._plan.start_method == "forkserver" else ()),
        )

    def _launch(self) -> None:
        tether, plan = self._tether, self._plan
        mp_private.flush_std_streams()  # or each fork would write the buffer again
        tether.open_control()
        control, in_fork = tether.fds[2], plan.start_method == "fork"
        self._board.header[board.BOOTING] = not in_fork
        launch: Callable[..., object]
        if in_fork:
            launch = functools.partial(supervisor.run, plan, control, self._board, self._target)
        else:
            fds = (control, plan.board_fd, plan.payload_fd, *plan.inherited)
            told = (tuple(plan), control)
            launch = functools.partial(
                mp_private.spawn_python, list(plan.python), supervisor.__name__, told, fds
            )
        # A handler's exception would be swallowed in an at-fork hook, and just after would lose us the pid.
        with gate:
            tether.launch(launch, in_fork)

    def _record(self, kind: str, index: int, *details: object) -> None:
        event = (Exited if kind == "exited" else Stalled)(index, *details)  # type: ignore[arg-type]
        if event not in self._unread:
            self._unread.append(event)
        if isinstance(event, Exited):
            self._exits[index] = event

    def _record_lost_workers(self) -> None:
        for index, exited in enumerate(self._exits):
            if exited is None:
                pid = self._board.row(index)[board.PID] or None
                self._board.row(index)[board.PID] = 0
                gone = pid is None or linux.start_time(pid) is None
                heartbeat = tuple(self._board.heartbeat(index))
                self._record(
                    "exited", index, pid, None, signal.SIGKILL.value, "supervisor", False, "", heartbeat, gone
                )
