"""`compare -- COMMAND`: starts the command, prints what compare_inside.py finds in it, and ends it.

The two meet in a temporary folder. CLAIM is made by the one process that compares. MESSAGES gets a JSON
object a line: {"show": a block}, {"passed": a loader that was not taken}, and at last {"end": ...}.
"""

import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.launch import command_of, environment, through_the_shell
from slabloader.cli.output import printable, show
from slabwatch.errors import CannotRun

CLAIM, MESSAGES = "claim", "messages"
_POLL_S = 0.05
# These delete the shared memory of the others once those are gone, and then end.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")


def compare_command(
    words: list[str], limits: tuple[int, float | None], rounds: int, line: tuple[str, int] | None
) -> None:
    command = command_of(["--", *words], "compare")
    with _ending_on_signals(), tempfile.TemporaryDirectory(prefix="slabloader-compare-") as folder:
        settings = {"folder": folder, "pid": os.getpid(), "limits": limits, "rounds": rounds, "line": line}
        (path := Path(folder, MESSAGES)).touch()
        process = _start(command, environment("SLABLOADER_COMPARE", settings))
        try:
            _follow(process, path, line)
        finally:
            _kill(process)


@contextlib.contextmanager
def _ending_on_signals() -> Iterator[None]:
    fatal = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    fatal = [each for each in fatal if signal.getsignal(each) is signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


def _start(command: list[str], variables: dict[str, str]) -> "subprocess.Popen[bytes]":
    try:
        try:
            return subprocess.Popen(command, env=variables)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return subprocess.Popen(through_the_shell(command), env=variables)
    except OSError as error:
        raise CannotRun(command[0], error.errno or errno.EINVAL) from None


def _follow(process: "subprocess.Popen[bytes]", path: Path, line: tuple[str, int] | None) -> None:
    passed: dict[str, None] = {}
    for message in _messages(process, path):
        if "show" in message:
            show(message["show"])
        elif "passed" in message:
            passed[message["passed"]] = None
        elif message["end"] is None:
            return
        else:
            for text in message["traceback"].splitlines():
                print(printable(text.expandtabs()), file=sys.stderr)
            raise (CheckFailed if message["is_check"] else BadInput)(message["end"])
    code = process.returncode
    ended = f"the command ended {f'with code {code}' if code >= 0 else f'by signal {-code}'}"
    if path.with_name(CLAIM).exists():
        raise BadInput(f"{ended} while its loader was being compared.")
    if not passed:
        raise BadInput(f"{ended} before it iterated a torch DataLoader.")
    wanted = "looked like the training loader" if line is None else "was made at the line of --loader"
    raise BadInput(f"{ended}, and no loader {wanted}. Choose one with --loader: {', '.join(passed)}.")


def _messages(process: "subprocess.Popen[bytes]", path: Path) -> Iterator[dict[str, Any]]:
    unfinished, has_ended = b"", False
    with path.open("rb") as file:
        while not has_ended:
            with contextlib.suppress(subprocess.TimeoutExpired):
                has_ended = process.wait(_POLL_S) is not None
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            yield from map(json.loads, lines)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """With no chance to clean up, since a `finally` may save the untrained model over a checkpoint.

    All are stopped first, so that no launcher sees a rank die and starts it again.
    """
    stopped: set[psutil.Process] = set()
    try:
        while running := _family(process) - stopped:
            stopped |= running
            for each in running:
                with contextlib.suppress(psutil.Error):
                    each.suspend()
    finally:
        for each in stopped:
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.wait()


def _family(process: "subprocess.Popen[bytes]") -> set[psutil.Process]:
    if process.poll() is not None:
        return set()
    root = psutil.Process(process.pid)
    return {root, *(each for each in root.children(recursive=True) if not _is_cleaner(each))}


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    except psutil.Error:
        return False
