"""Takes a worker from its first instant, when all signals are blocked, to its exit."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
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
from slabwatch.workers import mp_private, offsets, terminal, worker_table

# Terminals and schedulers send these to every process of a job. They are the trainer's business.
_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
CAUGHT = (*_JOB_SIGNALS, signal.SIGHUP, signal.SIGCONT)  # die_with_parent catches the last two.
NUDGE = 60  # The supervisor sends this real-time signal: see _on_nudge.
_USUAL_GC_THRESHOLD = 700
_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


@dataclass(frozen=True)
class WorkerContext:
    """A worker's target is given this.

    `fd` is a blocking stream socket to the trainer. `heartbeat` is eight shared words: [0] progress,
    [1] allowance (0 while idle, else how many stall timeouts may pass without progress), [2] and [3]
    the target's own, [4] non-zero once it should return. A worker counts as starting while [0] and
    [1] are both 0, so a target bumps [0] once when it is ready.
    """

    index: int
    fd: int
    heartbeat: memoryview


class GroupConfig(NamedTuple):
    """A group's supervisor and workers are told these plain values, which fit a command line."""

    trainer: int
    trainer_started: int | None
    count: int  # type: ignore[assignment]
    start_method: str
    title: str
    stall_timeout: float | None
    report_after: float
    grace: float
    is_patient_at_exit: bool
    is_like_torchs: bool
    hears_ctrl_c: bool
    table_fd: int
    first_tag: int  # Worker N and all that it starts have the tag first_tag + N.
    payload_fd: int = -1
    inherited: tuple[int, ...] = ()
    python: tuple[str, ...] = ()
    files: tuple[offsets.OpenFile, ...] = ()  # Each worker gets its own offset in these.
    continued: tuple[offsets.OpenFile, ...] = ()  # It hands back its offset in these.


class WorkerSpec(NamedTuple):
    """Each process that takes a worker's place is told this."""

    index: int  # type: ignore[assignment]
    supervisor: int
    channel: int
    crash_log: int  # This memfd takes the stack of a crash.
    sentinel: int  # This pipe reaches its end when the supervisor does.


def map_table(config: GroupConfig) -> worker_table.WorkerTable:
    return worker_table.WorkerTable(
        memoryview(linux.Mapping(config.table_fd, worker_table.size(config.count)))
    )


def main(arguments: tuple[tuple[Any, ...], tuple[Any, ...]]) -> NoReturn:
    """A spawned worker begins here."""
    config, spec = GroupConfig(*arguments[0]), WorkerSpec(*arguments[1])
    for fd in (spec.channel, spec.crash_log, spec.sentinel):
        os.set_inheritable(fd, False)
    run(config, spec, map_table(config), None)


def run(
    config: GroupConfig,
    spec: WorkerSpec,
    table: worker_table.WorkerTable,
    target: Callable[[WorkerContext], object] | None,
) -> NoReturn:
    code = 1
    try:
        row = table.row(spec.index)
        if row[worker_table.STOP]:  # The group was closed during the fork, so nothing has begun.
            os._exit(0)
        os.close(config.table_fd)
        inherited = offsets.keep(config.continued)
        _set_up_process(config, spec, row)
        if target is None:
            target = mp_private.unpickle_in_worker(config.payload_fd, config.inherited)
            row[worker_table.PHASE] = worker_table.WORKING
        context = WorkerContext(spec.index, spec.channel, table.heartbeat(spec.index))
        code = mp_private.run_as_process(
            lambda: _work(target, context, spec, table),
            config.start_method,
            spec.index,
            config.trainer,
            spec.sentinel,
            config.is_like_torchs,
        )
        _flush_files()
        if row[worker_table.PHASE] == worker_table.RETURNED and row[worker_table.STOP]:
            offsets.hand_back(inherited)
    except BaseException:
        _log_traceback(spec)
    finally:
        os._exit(code)


def _work(
    target: Callable[[WorkerContext], object],
    context: WorkerContext,
    spec: WorkerSpec,
    table: worker_table.WorkerTable,
) -> None:
    row = table.row(spec.index)
    try:
        target(context)
        row[worker_table.PHASE] = worker_table.RETURNED
        # Torch's workers get SIGTERM when the trainer exits, and a dataset may save its work on that.
        if table.header[worker_table.EXITING] and _has_own_handler(signal.SIGTERM):
            signal.raise_signal(signal.SIGTERM)
    except BaseException as error:
        row[worker_table.PHASE] = worker_table.RAISED
        _log_traceback(spec)
        code = error.code if isinstance(error, SystemExit) else 1
        raise SystemExit(code if isinstance(code, int | None) else 1) from None  # This prints nothing.


def _log_traceback(spec: WorkerSpec) -> None:
    os.write(spec.crash_log, traceback.format_exc().encode(errors="backslashreplace"))


def _set_up_process(config: GroupConfig, spec: WorkerSpec, row: memoryview) -> None:
    os.setpgid(0, 0)
    terminal.share_with(config.trainer)
    beats.become_loader_worker()
    # Orphans go to the supervisor, which reaps them and knows by the tag whose they are. A worker that
    # adopted them could not reap them: it cannot tell them from children that the dataset will wait for.
    tag = config.first_tag + spec.index
    if not linux.set_tag(tag):
        linux.become_subreaper()  # Zombies are a lesser evil than processes that nobody owns.
    for signum in _JOB_SIGNALS:
        linux.reset_signal(signum, _ignore)  # A dataset may save and restore this handler.
        linux.survive_signal(signum)
    linux.die_with_parent(spec.supervisor, tag)
    linux.reset_signal(NUDGE, functools.partial(_on_nudge, row))
    os.register_at_fork(after_in_child=_reset_in_child)
    faulthandler.enable(spec.crash_log, all_threads=True)
    dump.arm()
    setproctitle(f"{config.title} worker {spec.index}")
    linux.lower_priority(config.count)
    linux.unblock_signals()
    offsets.take_own(config.files)
    # A trainer that turns the collector off collects by hand, which nobody does here.
    gc.enable()
    if not gc.get_threshold()[0]:
        gc.set_threshold(_USUAL_GC_THRESHOLD)


def _ignore(signum: int, frame: object) -> None:
    pass


def _has_own_handler(signum: int) -> bool:
    return callable(handler := signal.getsignal(signum)) and handler is not _ignore


def _on_nudge(row: memoryview, signum: int, frame: object) -> None:
    """At closing, it is the trainer's Ctrl-C. Before, it asks whether the target has handlers of its own."""
    if not row[worker_table.STOP]:
        row[worker_table.AWAITS_SIGNALS] = any(map(_has_own_handler, CAUGHT))
    elif worker_table.is_busy(row) and signal.getsignal(signal.SIGINT) is _ignore:
        raise KeyboardInterrupt


def _reset_in_child() -> None:
    """Runs in each process that the dataset forks."""
    for signum in _JOB_SIGNALS:
        if signal.getsignal(signum) is _ignore:
            signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL)
    faulthandler.disable()  # Its crash is not the worker's.


def _flush_files() -> None:
    """Flushes those that this worker has left open. The trainer's are frozen, and so not listed."""
    mp_private.flush_std_streams()
    for each in gc.get_objects():
        if type(each) in _FILE_TYPES:
            with contextlib.suppress(OSError, ValueError):
                each.flush()
