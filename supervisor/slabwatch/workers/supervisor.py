"""A worker group's supervisor starts workers, watches their heartbeats, and outlives none of them.

The trainer sends marshalled (verb, index) packets: "start", with the worker's end of its channel,
and "kill". Each "start" is answered, some day, by exactly one "exited". The end of the trainer's
stream means close. The supervisor never blocks on the trainer, and keeps all signals blocked.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import marshal
import math
import os
import signal
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from setproctitle import setproctitle

from slabwatch import core, dump, linux, stacks
from slabwatch.workers import closing, deadlock, keeper, mp_private, offsets, terminal, worker, worker_table
from slabwatch.workers.worker import GroupConfig, WorkerContext, WorkerSpec

_STACK_BYTES = linux.MAX_PACKET - 4096
_DEADLOCK_AFTER_S = 2.0  # /proc is read only after so long without progress.


class _Worker:
    def __init__(self, index: int, pid: int, crash_log: int) -> None:
        self.index, self.pid, self.crash_log = index, pid, crash_log
        self.stall = core.Stall()
        self.stopped = self.seemed_deadlocked = False
        self.cause, self.stack = "died", ""
        self.give_up_at: float | None = None  # It is set once we have killed the worker.


def main(arguments: tuple[tuple[Any, ...], int]) -> NoReturn:
    """The supervisor of a spawn or forkserver group begins here."""
    config = GroupConfig(*arguments[0])._replace(files=tuple(offsets.read_only_files()))
    run(config, arguments[1], worker.map_table(config), None)


def main_in_fork_server(config: GroupConfig, parent_sentinel: int) -> NoReturn:
    linux.block_signals(signal.valid_signals())
    os.close(parent_sentinel)
    control, table, payload, *inherited = mp_private.fds_from_server()
    for fd in inherited:
        os.set_inheritable(fd, False)
    main((config._replace(table_fd=table, payload_fd=payload, inherited=tuple(inherited)), control))


def run(
    config: GroupConfig,
    control: int,
    table: worker_table.WorkerTable,
    target: Callable[[WorkerContext], object] | None,
) -> NoReturn:
    code = 1
    try:
        gc.freeze()
        gc.enable()
        terminal.leave_the_trainers_group()
        _reset_inherited_state(config)
        setproctitle(f"{config.title} supervisor")
        _Supervisor(config, control, table, target).serve()
        code = 0
    except BaseException:
        os.write(2, f"slabwatch: the supervisor failed\n{traceback.format_exc()}".encode(errors="replace"))
    finally:
        os._exit(code)


def _reset_inherited_state(config: GroupConfig) -> None:
    signal.set_wakeup_fd(-1)
    faulthandler.disable()
    if {dump.DUMP_SIGNAL, dump.DUMP_AND_STOP_SIGNAL}.intersection(linux.handled_signals()):
        dump.disarm()
    for signum in linux.handled_signals():
        linux.reset_signal(signum)
    if config.start_method != "spawn":
        mp_private.forget_exit_functions()
        linux.release_gpu_fds()


class _Supervisor:
    def __init__(
        self,
        config: GroupConfig,
        control: int,
        table: worker_table.WorkerTable,
        target: Callable[[WorkerContext], object] | None,
    ) -> None:
        self._config, self._control, self._table, self._target = config, control, table, target
        self._reaper = keeper.GroupReaper(config)
        self._clock = core.StallClock(min(config.report_after, config.stall_timeout or config.report_after))
        self._workers: dict[int, _Worker] = {}
        self._ended_cleanly: set[int] = set()
        self._unkillable: set[int] = set()
        self._unsent: list[bytes] = []
        self._sentinel, self._sentinel_write = os.pipe()
        self._oom: linux.OomKills | None = None
        table.header[worker_table.BOOTING] = 0

    def serve(self) -> None:
        heirs: Callable[[int], bool] = _nobody
        try:
            while self._handle_requests() and not self._reaper.parent_gone:
                # This waits until the first workers are on their way.
                self._oom = self._oom or linux.OomKills()
                self._record_statuses(self._reaper.reap())
                if self._clock.due_in() <= 0:
                    self._check_heartbeats(self._clock.tick())
                    self._oom.forget_old()
                self._send()
                control = (self._control,)
                self._reaper.wait(self._clock.due_in(), control, control if self._unsent else ())
            heirs = self._close()
        finally:
            self._log_survivors(self._reaper.kill_all(spare=heirs))
            self._table.header[worker_table.CLEAN] = worker_table.ALL_ENDED
        if heirs is not _nobody:
            self._let_the_trainer_go()
            keeper.become(self._config)

    def _let_the_trainer_go(self) -> None:
        """It may reopen a file or a port at once, so our copies of its descriptors go first."""
        null = os.open(os.devnull, os.O_RDWR)
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {self._control, null}:
            with contextlib.suppress(OSError):
                os.dup2(null, fd, inheritable=fd <= 2)
        self._table.header[worker_table.CLEAN] = worker_table.NEED_NOT_WAIT
        os.close(self._control)

    def _handle_requests(self) -> bool:
        """Returns False once the trainer has closed."""
        while (received := linux.receive(self._control)) is not None:
            packet, channel = received
            if not packet or self._reaper.parent_gone:
                return False
            verb, index = marshal.loads(packet)
            if verb == "start":
                self._start(index, channel)
            for each in self._workers.values():
                if verb == "kill" and each.index == index:
                    self._kill(each, "killed")
        return True

    def _start(self, index: int, channel: int) -> None:
        config, row, crash_log = self._config, self._table.row(index), -1
        row[worker_table.PHASE] = worker_table.UNPICKLING if self._target is None else worker_table.WORKING
        row[worker_table.MOVED_NS] = time.monotonic_ns()
        try:
            if channel < 0:
                raise OSError("too many open files: raise `ulimit -n`")
            crash_log = linux.new_memfd(stacks.CRASH_LOG_MEMFD)
            spec = WorkerSpec(index, os.getpid(), channel, crash_log, self._sentinel)
            if config.start_method == "spawn":
                fds = (*spec[2:], config.table_fd, config.payload_fd, *config.inherited)
                arguments = (tuple(config), tuple(spec))
                pid = mp_private.spawn_python(list(config.python), worker.__name__, arguments, fds)
            elif (pid := _fork(config)) == 0:
                self._become_worker(spec)
        except OSError as error:
            self._table.note_exit(index, 1)
            self._report("exited", index, None, 1, None, "died", False, f"OSError: {error}", (0,) * 8, True)
            if crash_log >= 0:
                os.close(crash_log)
        else:
            row[worker_table.PID] = pid
            self._workers[pid] = _Worker(index, pid, crash_log)
        if channel >= 0:
            os.close(channel)

    def _become_worker(self, spec: WorkerSpec) -> NoReturn:
        try:
            self._reaper.close_in_child()
            for fd in (self._control, self._sentinel_write, *(w.crash_log for w in self._workers.values())):
                os.close(fd)
            worker.run(self._config, spec, self._table, self._target)
        finally:
            os._exit(1)

    def _kill(self, each: _Worker, cause: str) -> None:
        if each.give_up_at is None:
            each.cause, each.give_up_at = cause, time.monotonic() + linux.KILL_TIMEOUT_S
            tag = self._config.first_tag + each.index
            orphans = {pid for pid in self._reaper.children() if linux.tag_of(pid) == tag}
            for pid in core.with_descendants({each.pid, *orphans}):
                if pid == each.pid or not core.is_resource_tracker(pid):
                    core.send_signal(pid, signal.SIGKILL)

    def _may_stay(self, child: int) -> bool:
        """Tells whether it is a worker, or was started by one that is alive or has ended cleanly."""
        index = linux.tag_of(child) - self._config.first_tag
        is_living = child in self._workers or any(each.index == index for each in self._workers.values())
        return is_living or index in self._ended_cleanly

    def _record_statuses(self, statuses: list[tuple[int, int]]) -> None:
        ended = []
        for pid, status in statuses:
            if pid in self._workers and core.has_ended(status):
                ended.append((self._workers.pop(pid), os.waitstatus_to_exitcode(status)))
            elif pid in self._workers:
                self._workers[pid].stopped = os.WIFSTOPPED(status)
        for each, code in ended:
            self._note_end(each.index, code)
        if any(each.index not in self._ended_cleanly for each, _ in ended):
            self._log_survivors(self._reaper.kill_all(spare=self._may_stay))
        for each, code in ended:
            self._report_exit(each, code, gone=True)

    def _note_end(self, index: int, code: int | None) -> None:
        if code == 0 and self._table.row(index)[worker_table.PHASE] == worker_table.RETURNED:
            self._ended_cleanly.add(index)
        else:
            self._ended_cleanly.discard(index)

    def _report_exit(self, each: _Worker, code: int, gone: bool) -> None:
        crash_log = os.pread(each.crash_log, 1 << 24, 0).decode(errors="replace").strip()
        os.close(each.crash_log)
        oom = code == -signal.SIGKILL and each.cause == "died" and bool(self._oom and self._oom.claim())
        exit_code, signum = (None, -code) if code < 0 else (code, None)
        self._table.note_exit(each.index, code)
        heartbeat = tuple(self._table.heartbeat(each.index))
        stack = _trimmed(each.stack or crash_log)
        self._report(
            "exited", each.index, each.pid, exit_code, signum, each.cause, oom, stack, heartbeat, gone
        )

    def _check_heartbeats(self, elapsed: float) -> None:
        config, doomed, slow = self._config, [], []
        excused = None
        for each in list(self._workers.values()):
            if each.give_up_at is not None:
                if time.monotonic() > each.give_up_at:
                    self._reaper.give_up_on(each.pid)
                    self._unkillable.add(each.pid)
                    self._report_exit(self._workers.pop(each.pid), -signal.SIGKILL, gone=False)
                continue
            row = self._table.row(each.index)
            progress, allowance, *_ = words = tuple(row[: worker_table.STOP])
            busy = allowance > 0 or each.stopped
            seemed_deadlocked, each.seemed_deadlocked = each.seemed_deadlocked, False
            if each.stall.moved(words):
                row[worker_table.MOVED_NS] = time.monotonic_ns()
                continue
            if not busy and progress:
                each.stall.seconds, each.stall.reported = 0.0, False  # It may have been stopped before.
                continue
            if excused is None:
                excused = linux.is_stopped(config.trainer) or linux.is_traced(config.trainer)
            if excused or linux.is_traced(each.pid):
                continue
            each.stall.seconds += elapsed
            limit = config.stall_timeout * max(allowance, 1) if busy and config.stall_timeout else math.inf
            each.seemed_deadlocked = self._seems_deadlocked(each, seemed_deadlocked)
            if each.seemed_deadlocked and seemed_deadlocked:
                doomed.append((each, "deadlocked"))
            elif busy and config.stall_timeout is not None:
                if each.stall.seconds >= limit:
                    doomed.append((each, "stalled"))
            elif each.stall.seconds >= config.report_after and not each.stall.reported:
                slow.append((each, tuple(row[: worker_table.HEARTBEAT_WORDS])))
        if doomed:
            found = stacks.take((each.pid for each, _ in doomed), halt=True)
            for each, cause in doomed:
                each.stack = found[each.pid]
                self._kill(each, cause)
        if slow:
            found = stacks.take(each.pid for each, _ in slow)
            for each, heartbeat in slow:
                each.stall.reported = True
                stack = _trimmed(found[each.pid])
                self._report("stalled", each.index, each.pid, each.stall.seconds, stack, heartbeat)

    def _seems_deadlocked(self, each: _Worker, was_asked: bool) -> bool:
        """It is proven if it still seems so at the next tick, by when it has answered the nudge."""
        if each.stall.seconds < _DEADLOCK_AFTER_S or self._table.row(each.index)[worker_table.AWAITS_SIGNALS]:
            return False
        if (is_deadlocked := deadlock.is_deadlocked(each.pid)) and not was_asked:
            linux.signal_main_thread(each.pid, worker.NUDGE)
        return is_deadlocked

    def _report(self, *event: Any) -> None:
        self._unsent.append(marshal.dumps(event))

    def _send(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self._unsent:
                linux.send(self._control, self._unsent[0], False)
                del self._unsent[0]

    def _close(self) -> Callable[[int], bool]:
        """Lets the workers finish. Returns which children are to outlive the group."""
        indices = {pid: each.index for pid, each in self._workers.items()}
        for each in self._workers.values():
            if each.stopped:
                core.send_signal(each.pid, signal.SIGCONT)
        closing.let_workers_finish(self._config, self._table, self._reaper, indices)
        closed, self._workers = {each.index for each in self._workers.values()}, {}
        for index in closed:
            self._note_end(index, worker_table.exit_code(self._table.row(index)))
        if self._reaper.parent_gone or self._table.header[worker_table.EXITING] or not self._ended_cleanly:
            return _nobody
        # An orphan may have no tag. It can be nobody else's if all workers have ended cleanly.
        may_stay = (lambda child: True) if closed and closed <= self._ended_cleanly else self._may_stay
        heirs = filter(may_stay, set(self._reaper.children()) - self._unkillable)
        return _nobody if all(map(core.is_resource_tracker, heirs)) else may_stay

    def _log_survivors(self, survivors: list[int]) -> None:
        for pid in survivors:
            import logging

            logging.getLogger("slabwatch").warning("%s: %s", self._config.title, core.describe_survivor(pid))


def _nobody(child: int) -> bool:
    return False


def _fork(config: GroupConfig) -> int:
    """A debugger replaces os.fork, and takes a child on only if it knows its parent. It knows no fork of C's.

    So for as long as its hook runs, a worker names the trainer as its parent.
    """
    getppid = os.getppid
    if config.start_method == "fork":
        os.getppid = lambda: config.trainer
    try:
        return os.fork()
    finally:
        os.getppid = getppid


def _trimmed(stack: str) -> str:
    stack = stacks.without_launch_frames(stack)
    data, half = stack.encode(), _STACK_BYTES // 2
    if len(data) <= _STACK_BYTES:
        return stack
    return (data[:half] + b"\n[...]\n" + data[-half:]).decode(errors="ignore")
