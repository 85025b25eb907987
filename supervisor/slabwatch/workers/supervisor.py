"""A crew's supervisor process: it starts workers, watches their pulses, and outlives none of them.

The trainer sends marshalled (verb, index) packets: "start", with the worker's end of its channel,
and "kill". Each "start" is answered, some day, by exactly one "exited". The end of the trainer's
stream means close. The supervisor never blocks on the trainer, and keeps all signals blocked.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import marshal
import os
import signal
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from setproctitle import setproctitle

from slabwatch import beats, core, dump, linux, stacks
from slabwatch.workers import board, mp_private, worker
from slabwatch.workers.worker import Berth, Plan, WorkerContext

_STACK_BYTES = linux.MAX_PACKET - 4096


class _Worker:
    def __init__(self, index: int, pid: int, last_words: int) -> None:
        self.index, self.pid, self.last_words = index, pid, last_words
        self.stall = core.Stall()
        self.stopped = False
        self.cause, self.stack = "died", ""
        self.give_up_at: float | None = None  # set once we have killed it


def main(told: tuple[tuple[Any, ...], int]) -> NoReturn:
    """Where the supervisor of a spawn or forkserver crew begins."""
    plan = Plan(*told[0])
    run(plan, told[1], worker.map_board(plan), None, collecting=True)


def run(
    plan: Plan,
    control: int,
    shared: board.Board,
    target: Callable[[WorkerContext], object] | None,
    collecting: bool,
) -> NoReturn:
    code = 1
    try:
        gc.freeze()
        os.setsid()
        _drop_what_is_the_trainers(plan)
        setproctitle(f"{plan.title} supervisor")
        if plan.preload:
            _preload(plan)
        if collecting:
            gc.enable()
        _Supervisor(plan, control, shared, target).serve()
        code = 0
    except BaseException:
        os.write(2, f"slabwatch: the supervisor failed\n{traceback.format_exc()}".encode(errors="replace"))
    finally:
        os._exit(code)


def _drop_what_is_the_trainers(plan: Plan) -> None:
    signal.set_wakeup_fd(-1)
    faulthandler.disable()
    for signum in linux.handled_signals():
        if signum in (dump.DUMP_SIGNAL, dump.DUMP_AND_STOP_SIGNAL):
            faulthandler.unregister(signum)
        linux.reset_signal(signum)
    if plan.start_method == "fork":
        mp_private.forget_exit_functions()
        linux.let_go_of_gpus()


def _preload(plan: Plan) -> None:
    """We are the crew's fork server. Workers of multiprocessing's own would not be our children."""
    beats.become_loader_worker()
    linux.die_with(plan.trainer)  # imports can take seconds, in which we watch nothing
    linux.unblock_signals(signal.valid_signals() - {signal.SIGCONT})
    for name in plan.preload:
        with contextlib.suppress(ImportError):
            __import__(name)
    linux.block_signals(signal.valid_signals())
    mp_private.flush_std_streams()
    gc.freeze()


class _Supervisor:
    def __init__(
        self, plan: Plan, control: int, shared: board.Board, target: Callable[[WorkerContext], object] | None
    ) -> None:
        self._plan, self._control, self._board, self._target = plan, control, shared, target
        self._reaper = core.Reaper(plan.trainer)
        self._clock = core.StallClock(min(plan.report_after, plan.stall_timeout or plan.report_after))
        self._workers: dict[int, _Worker] = {}
        self._outbox: list[bytes] = []
        self._sentinel, self._sentinel_hold = os.pipe()
        self._oom: linux.OomKills | None = None
        shared.header[board.BOOTING] = 0

    def serve(self) -> None:
        try:
            while self._obey() and not self._reaper.parent_gone:
                self._oom = self._oom or linux.OomKills()  # after the first workers are on their way
                self._note(self._reaper.reap())
                if self._clock.due_in() <= 0:
                    self._check_heartbeats(self._clock.tick())
                    self._oom.forget_old()
                self._send()
                control = (self._control,)
                self._reaper.wait(self._clock.due_in(), control, control if self._outbox else ())
            self._let_workers_finish()
        finally:
            self._name(self._reaper.kill_all())
            self._board.header[board.CLEAN] = 1

    def _obey(self) -> bool:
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
        plan, row, last_words = self._plan, self._board.row(index), -1
        row[board.UNPICKLING] = self._target is None
        row[board.MOVED_NS] = time.monotonic_ns()
        try:
            if channel < 0:
                raise OSError("too many open files: raise `ulimit -n`")
            last_words = linux.new_memfd("slabwatch-last-words")
            berth = Berth(index, os.getpid(), channel, last_words, self._sentinel)
            if plan.start_method == "spawn":
                fds = (*berth[2:], plan.board_fd, plan.payload_fd, *plan.inherited)
                told = (tuple(plan), tuple(berth))
                pid = mp_private.spawn_python(list(plan.python), worker.__name__, told, fds)
            elif (pid := os.fork()) == 0:
                self._become_worker(berth)
        except OSError as error:
            self._report("exited", index, None, 1, None, "died", False, f"OSError: {error}", (0,) * 8, True)
            if last_words >= 0:
                os.close(last_words)
        else:
            row[board.PID] = pid
            self._workers[pid] = _Worker(index, pid, last_words)
        if channel >= 0:
            os.close(channel)

    def _become_worker(self, berth: Berth) -> NoReturn:
        try:
            self._reaper.close_in_child()
            for fd in (self._control, self._sentinel_hold, *(w.last_words for w in self._workers.values())):
                os.close(fd)
            worker.run(self._plan, berth, self._board, self._target)
        finally:
            os._exit(1)

    def _kill(self, each: _Worker, cause: str) -> None:
        if each.give_up_at is None:
            each.cause, each.give_up_at = cause, time.monotonic() + linux.PATIENCE
            tag = self._plan.first_tag + each.index
            orphans = {pid for pid in linux.descendants(os.getpid(), False) if linux.tag_of(pid) == tag}
            for pid in core.with_descendants({each.pid, *orphans}):
                if pid == each.pid or not core.is_resource_tracker(pid):
                    core.send_signal(pid, signal.SIGKILL)

    def _belongs_to_a_living_worker(self, child: int) -> bool:
        if child in self._workers:
            return True
        index = linux.tag_of(child) - self._plan.first_tag
        return any(each.index == index for each in self._workers.values())

    def _note(self, statuses: list[tuple[int, int]]) -> None:
        ended = []
        for pid, status in statuses:
            if pid in self._workers and core.has_ended(status):
                ended.append((self._workers.pop(pid), os.waitstatus_to_exitcode(status)))
            elif pid in self._workers:
                self._workers[pid].stopped = os.WIFSTOPPED(status)
        if ended:
            self._name(self._reaper.kill_all(spare=self._belongs_to_a_living_worker))
        for each, code in ended:
            self._report_exit(each, code, gone=True)

    def _report_exit(self, each: _Worker, code: int, gone: bool) -> None:
        last_words = os.pread(each.last_words, 1 << 24, 0).decode(errors="replace").strip()
        os.close(each.last_words)
        oom = code == -signal.SIGKILL and each.cause == "died" and bool(self._oom and self._oom.claim())
        exit_code, signum = (None, -code) if code < 0 else (code, None)
        self._board.row(each.index)[board.PID] = 0
        heartbeat = tuple(self._board.heartbeat(each.index))
        stack = _tidy(each.stack or last_words)
        self._report(
            "exited", each.index, each.pid, exit_code, signum, each.cause, oom, stack, heartbeat, gone
        )

    def _check_heartbeats(self, elapsed: float) -> None:
        plan, overdue, slow = self._plan, [], []
        excused = None
        for each in list(self._workers.values()):
            if each.give_up_at is not None:
                if time.monotonic() > each.give_up_at:
                    self._reaper.give_up_on(each.pid)
                    self._report_exit(self._workers.pop(each.pid), -signal.SIGKILL, gone=False)
                continue
            row = self._board.row(each.index)
            progress, allowance, *_ = words = tuple(row[: board.STOP])
            busy = allowance > 0 or each.stopped
            if each.stall.moved(words):
                row[board.MOVED_NS] = time.monotonic_ns()
                continue
            if not busy and progress:
                each.stall.seconds, each.stall.reported = 0.0, False  # it may have been stopped before
                continue
            if excused is None:
                excused = linux.is_stopped(plan.trainer) or linux.is_traced(plan.trainer)
            if excused or linux.is_traced(each.pid):
                continue
            each.stall.seconds += elapsed
            if busy and plan.stall_timeout is not None:
                if each.stall.seconds >= plan.stall_timeout * max(allowance, 1):
                    overdue.append(each)
            elif each.stall.seconds >= plan.report_after and not each.stall.reported:
                slow.append((each, tuple(row[: board.HEARTBEAT_WORDS])))
        if overdue:
            found = stacks.take((each.pid for each in overdue), halt=True)
            for each in overdue:
                each.stack = found[each.pid]
                self._kill(each, "stalled")
        if slow:
            found = stacks.take(each.pid for each, _ in slow)
            for each, heartbeat in slow:
                each.stall.reported = True
                stack = _tidy(found[each.pid])
                self._report("stalled", each.index, each.pid, each.stall.seconds, stack, heartbeat)

    def _report(self, *event: Any) -> None:
        self._outbox.append(marshal.dumps(event))

    def _send(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self._outbox:
                linux.send(self._control, self._outbox[0], False)
                del self._outbox[0]

    def _let_workers_finish(self) -> None:
        """The trainer keeps the deadline, and wakes us with SIGCONT when it has passed."""
        for each in self._workers.values():
            if self._board.row(each.index)[board.UNPICKLING]:
                core.send_signal(each.pid, signal.SIGKILL)  # it has begun nothing that it should finish
            elif each.stopped:
                core.send_signal(each.pid, signal.SIGCONT)
        while self._board.header[board.CLOSING] == board.CLOSING_GENTLY and not self._reaper.parent_gone:
            for pid, status in self._reaper.reap():
                if core.has_ended(status):
                    self._workers.pop(pid, None)
            if not self._workers:
                break
            self._reaper.wait(None)

    def _name(self, survivors: list[int]) -> None:
        for pid in survivors:
            import logging

            logging.getLogger("slabwatch").warning("%s: %s", self._plan.title, core.describe_survivor(pid))


def _tidy(stack: str) -> str:
    stack = stacks.without_launch_frames(stack)
    data, half = stack.encode(), _STACK_BYTES // 2
    if len(data) <= _STACK_BYTES:
        return stack
    return (data[:half] + b"\n[...]\n" + data[-half:]).decode(errors="ignore")
