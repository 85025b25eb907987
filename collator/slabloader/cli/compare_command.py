"""Starts the command of `compare`, prints what compare_inside.py finds in it, and ends it.

The two meet in a temporary folder. CLAIM is made by the one process that compares. MESSAGES gets a JSON
object a line: {"show": a line or a table}, {"passed": a loader that was not taken}, and at last {"end": ...}.
"""

import contextlib
import ctypes
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.output import say, show_table
from slabwatch import programs
from slabwatch.command import print_traceback

CLAIM, MESSAGES = "claim", "messages"
_POLL_S, _CLEANING_S = 0.05, 2.0
_SET_CHILD_SUBREAPER = 36
# These delete the shared memory of the others once those are gone, and then end.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")


@contextlib.contextmanager
def comparing() -> Iterator[str]:
    """Gives the folder. Meanwhile a fatal signal is an exit, so that the folder and the command go too."""
    fatal = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    with contextlib.ExitStack() as stack:
        for each in fatal:
            if signal.getsignal(each) is signal.SIG_DFL:
                stack.callback(signal.signal, each, signal.signal(each, lambda at, _: sys.exit(128 + at)))
        yield stack.enter_context(tempfile.TemporaryDirectory(prefix="compare-"))


def follow(command: list[str], variables: dict[str, str], folder: str) -> None:
    """It gets no time to clean up, so its temporary files lie in our folder, and we adopt its orphans."""
    (path := Path(folder, MESSAGES)).touch()
    (temporary := Path(folder, "t")).mkdir()
    variables, strangers = (
        variables | {"TMPDIR": str(temporary)},
        set(psutil.Process().children(recursive=True)),
    )
    _adopt_orphans(True)
    process = programs.start(command, lambda words: subprocess.Popen(words, env=variables))
    passed: dict[str, None] = {}
    try:
        for message in _messages(process, path):
            if isinstance(shown := message.get("show"), list):
                show_table(shown[0], shown[1:])
            elif shown is not None:
                say(shown)
            elif "passed" in message:
                passed[message["passed"]] = None
            elif message["end"] is None:
                return
            else:
                print_traceback(message["traceback"])
                raise (CheckFailed if message["is_check"] else BadInput)(message["end"])
    finally:
        _kill(process, strangers)
        _adopt_orphans(False)
    code = process.returncode
    ended = f"the command ended {f'with code {code}' if code >= 0 else f'by signal {-code}'}"
    if path.with_name(CLAIM).exists():
        raise BadInput(f"{ended} while its loader was being compared.")
    if not passed:
        raise BadInput(f"{ended} before it iterated a torch DataLoader.")
    raise BadInput(f"{ended}, and no loader was taken. Choose one with --loader: {', '.join(passed)}.")


def _messages(process: "subprocess.Popen[bytes]", path: Path) -> Iterator[dict[str, Any]]:
    unfinished, has_ended = b"", False
    with path.open("rb") as file:
        while not has_ended:
            with contextlib.suppress(subprocess.TimeoutExpired):
                has_ended = process.wait(_POLL_S) is not None
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            yield from map(json.loads, lines)


def _kill(process: "subprocess.Popen[bytes]", strangers: set[psutil.Process]) -> None:
    """Nothing gets to clean up, since a `finally` may save the untrained model over a checkpoint.

    All are stopped first, so that no launcher sees a rank die and starts it again.
    """
    stopped: set[psutil.Process] = set()
    try:
        while running := _family() - strangers - stopped:
            stopped |= running
            for each in running:
                with contextlib.suppress(psutil.Error):
                    each.suspend()
    finally:
        for each in stopped:
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.wait()
        psutil.wait_procs(set(psutil.Process().children(recursive=True)) - strangers, _CLEANING_S)


def _adopt_orphans(does: bool) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, int(does), 0, 0, 0)


def _family() -> set[psutil.Process]:
    return {each for each in psutil.Process().children(recursive=True) if not _is_cleaner(each)}


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    except psutil.Error:
        return False
