"""A worker's life, from its first instant (all signals blocked) to its exit."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import os
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from setproctitle import setproctitle

from slabwatch import beats, dump, linux
from slabwatch.workers import board, mp_private

# Terminals and schedulers send these to every process of a job. They are the trainer's business.
_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


@dataclass(frozen=True)
class WorkerContext:
    """What a worker's target is given.

    `fd` is a blocking stream socket to the trainer. `heartbeat` is eight shared words: [0] progress,
    [1] allowance (0 while idle, else how many stall timeouts may pass without progress), [2] and [3]
    the target's own, [4] non-zero once it should return. A worker counts as starting while [0] and
    [1] are both 0, so a target bumps [0] once when it is ready.
    """

    index: int
    fd: int
    heartbeat: memoryview


class Plan(NamedTuple):
    """What a crew's supervisor and workers are told. Plain values, so that it fits a command line."""

    trainer: int
    count: int  # type: ignore[assignment]
    start_method: str
    title: str
    stall_timeout: float | None
    report_after: float
    board_fd: int
    first_tag: int  # worker N and all that it starts have the tag first_tag + N
    payload_fd: int = -1
    inherited: tuple[int, ...] = ()
    python: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()


class Berth(NamedTuple):
    """What one incarnation of a worker is told."""

    index: int  # type: ignore[assignment]
    supervisor: int
    channel: int
    last_words: int  # a memfd for the stack of a crash
    sentinel: int  # reaches its end when the supervisor does


def map_board(plan: Plan) -> board.Board:
    return board.Board(memoryview(linux.Mapping(plan.board_fd, board.size(plan.count))))


def main(told: tuple[tuple[Any, ...], tuple[Any, ...]]) -> NoReturn:
    """Where a spawned worker begins."""
    plan, berth = Plan(*told[0]), Berth(*told[1])
    for fd in (berth.channel, berth.last_words, berth.sentinel):
        os.set_inheritable(fd, False)
    run(plan, berth, map_board(plan), None)


def run(
    plan: Plan, berth: Berth, shared: board.Board, target: Callable[[WorkerContext], object] | None
) -> NoReturn:
    code = 1
    try:
        row = shared.row(berth.index)
        if row[board.STOP]:  # the crew was closed while this was forked, so it has begun nothing
            os._exit(0)
        os.close(plan.board_fd)
        _settle(plan, berth)
        if target is None:
            target = mp_private.unpickle_in_worker(plan.payload_fd)
            row[board.UNPICKLING] = 0
        seat = WorkerContext(berth.index, berth.channel, shared.heartbeat(berth.index))
        code = mp_private.run_as_process(
            lambda: _work(target, seat, berth), plan.start_method, berth.index, plan.trainer, berth.sentinel
        )
        _flush_files()
    except BaseException:
        _leave_traceback(berth)
    finally:
        os._exit(code)


def _work(target: Callable[[WorkerContext], object], seat: WorkerContext, berth: Berth) -> None:
    try:
        target(seat)
    except BaseException as error:
        _leave_traceback(berth)
        code = error.code if isinstance(error, SystemExit) else 1
        raise SystemExit(code if isinstance(code, int | None) else 1) from None  # which prints nothing


def _leave_traceback(berth: Berth) -> None:
    os.write(berth.last_words, traceback.format_exc().encode(errors="backslashreplace"))


def _settle(plan: Plan, berth: Berth) -> None:
    os.setpgid(0, 0)
    beats.become_loader_worker()
    # Orphans go to the supervisor, which reaps them and knows by the tag whose they are. A worker that
    # adopted them could not reap them: it cannot tell them from children that the dataset will wait for.
    tag = plan.first_tag + berth.index
    if not linux.set_tag(tag):
        linux.become_subreaper()  # zombies are the lesser evil, next to processes that nobody owns
    for signum in _JOB_SIGNALS:
        linux.reset_signal(signum, _carry_on)  # what a dataset saves and restores
        linux.carry_on_through(signum)
    linux.die_with(berth.supervisor, tag)
    os.register_at_fork(after_in_child=_become_ordinary)
    faulthandler.enable(berth.last_words, all_threads=True)
    linux.stop_on(dump.DUMP_AND_STOP_SIGNAL)
    faulthandler.register(dump.DUMP_AND_STOP_SIGNAL, dump.arm(), all_threads=True, chain=True)
    setproctitle(f"{plan.title} worker {berth.index}")
    linux.yield_to_others(plan.count)
    linux.unblock_signals()


def _carry_on(signum: int, frame: object) -> None:
    pass


def _become_ordinary() -> None:
    """In a process that the dataset forked."""
    for signum in _JOB_SIGNALS:
        if signal.getsignal(signum) is _carry_on:
            signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL)
    faulthandler.disable()  # its crash is not the worker's
    faulthandler.unregister(dump.DUMP_AND_STOP_SIGNAL)


def _flush_files() -> None:
    """Those that this worker opened and left open. The trainer's are frozen, and so not listed."""
    mp_private.flush_std_streams()
    for each in gc.get_objects():
        if type(each) in _FILE_TYPES:
            with contextlib.suppress(OSError, ValueError):
                each.flush()
