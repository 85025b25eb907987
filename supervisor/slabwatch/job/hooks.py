"""Runs the command of `--on-event`, in a process of its own, so that it holds nothing up."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable

from slabwatch import core, programs
from slabwatch.errors import CannotRun
from slabwatch.units import format_time

TIMEOUT_S = 30.0
TURN_S = 5.0  # A hook waits so long for the one before, which keeps the order unless that one is slow.


def serve(command: list[str], events: Iterable[bytes], log: Callable[[str], None]) -> None:
    """Returns when `events` has ended, and so has every hook."""
    threads: list[threading.Thread] = []

    def take_turn(line: bytes, earlier: list[threading.Thread]) -> None:
        if earlier:
            earlier[-1].join(TURN_S)
        if failure := _run(command, line):
            log(f"the --on-event command for the {json.loads(line)['event']!r} event {failure}")

    for line in events:
        threads = [each for each in threads if each.is_alive()]
        threads.append(threading.Thread(target=take_turn, args=(line, threads[:])))
        threads[-1].start()
    for each in threads:
        each.join()


def _start(words: list[str]) -> subprocess.Popen[bytes]:
    """Its stdout goes to stderr, because stdout is the job's."""
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=2, start_new_session=True)


def _run(command: list[str], line: bytes) -> str | None:
    """What went wrong, if anything."""
    try:
        hook = programs.start(command, _start)
    except CannotRun as error:
        return f"cannot be run: {os.strerror(error.errno)}"
    try:
        hook.communicate(line, TIMEOUT_S)
    except subprocess.TimeoutExpired:
        for pid in (*core.with_descendants([hook.pid]), -hook.pid):
            core.send_signal(pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            hook.wait(1)
        return f"was killed after {format_time(TIMEOUT_S)}"
    code = hook.returncode
    if code < 0:
        return f"was killed by {core.signal_name(-code)}"
    return f"exited with code {code}" if code else None
