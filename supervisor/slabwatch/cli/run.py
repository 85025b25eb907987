"""Runs a command, restarts it when it fails or hangs, and leaves nothing of it behind."""

from __future__ import annotations

import argparse
import errno
import os
import re
import shlex
import sys

from slabwatch.cli import seconds
from slabwatch.errors import CannotRun, CommandError
from slabwatch.job import records
from slabwatch.job.heartbeat_timeout import AUTO_FLOOR_S
from slabwatch.job.options import Options
from slabwatch.job.runner import Runner
from slabwatch.units import is_time_unit, parse_time

_QUOTED = r"""(?s)\\.|'[^']*'|"(?:\\.|[^"\\])*\""""


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.epilog = (
        "Times are seconds, or text such as 90s, 10m or 1h30m. The exit code is the job's, or 128+N for "
        "signal N, 124 for a hang, 125 if slabwatch failed, 126 or 127 if the command could not be run."
    )
    add = parser.add_argument
    add("--name", metavar="N", help="for status, stacks and stop (default: the script's or program's name)")
    add("--restarts", metavar="K", type=_count, default=0, help="restart at most K times (default: 0)")
    add(
        "--heartbeat-timeout",
        metavar="T|auto|auto:T",
        type=_heartbeat_timeout,
        default=(0.0, False),
        help="a process that has beaten hangs after T of silence. "
        "auto is five times the job's longest pause, and at least 10m, or T",
    )
    add("--startup-timeout", metavar="T", type=seconds, help="the job hangs if it has not beaten after T")
    add("--grace", metavar="T", type=seconds, default=30.0, help="from SIGTERM to SIGKILL (default: 30s)")
    add("--log-dir", metavar="D", help="keep the output, the events and a hang's stacks in this folder")
    add(
        "--on-event",
        metavar="COMMAND",
        type=_hook,
        action="append",
        help="run this, with no shell, for each hang, restart and end. The event is JSON on its stdin",
    )
    add("--detach", action="store_true", help="run in the background, free of this terminal")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command
    if "--" in command[1:] and is_time_unit(command[0]):
        raise CommandError(
            f"{command[0]!r} stands by itself. Write a time with no space in it, such as 10{command[0]}."
        )
    if "--" in command[1:] and command[0] != "--" and arguments.heartbeat_timeout[1] and _is_time(command[0]):
        raise CommandError(f"{command[0]!r} stands by itself. Write --heartbeat-timeout auto:{command[0]}.")
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        raise CommandError("there is no command to run. For example: slabwatch run -- python train.py")
    if arguments.log_dir == "":
        raise CommandError("--log-dir is empty. Give a folder, or leave the option out.")
    if len(arguments.on_event or ()) > 1:
        raise CommandError("--on-event is given twice. Give one script that does both things.")
    heartbeat_timeout, auto = arguments.heartbeat_timeout
    options = Options(
        command=command,
        name=None if arguments.name is None else records.checked_name(arguments.name),
        restarts=arguments.restarts,
        heartbeat_timeout=heartbeat_timeout or None,  # 0 is no limit, as for timeout(1)
        auto_timeout=auto,
        startup_timeout=arguments.startup_timeout or None,
        grace=arguments.grace,
        log_dir=arguments.log_dir and _absolute(arguments.log_dir),
        detach=arguments.detach,
        on_event=arguments.on_event and arguments.on_event[0],
    )
    return Runner(options).run()


def _absolute(path: str) -> str:
    try:
        return os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError:
        raise CommandError(
            f"the working folder has been deleted, so --log-dir {path!r} leads nowhere"
        ) from None


def _heartbeat_timeout(text: str) -> tuple[float, bool]:
    """The seconds, and whether they are only where `auto` starts."""
    word, colon, floor = text.partition(":")
    auto = word.strip().lower() == "auto"
    if auto and not colon:
        return AUTO_FLOOR_S, True
    try:
        found = parse_time(floor, "the T of auto:T") if auto else parse_time(text, "it")
    except ValueError as error:
        others = "" if auto else ". It can also be auto, or auto:T"
        raise argparse.ArgumentTypeError(f"{error}{others}") from None
    if auto and not found:
        raise argparse.ArgumentTypeError(
            "the T of auto:T is the timeout until a pause is seen, so it cannot be 0"
        )
    return found, auto


def _is_time(text: str) -> bool:
    try:
        parse_time(text)
    except ValueError:
        return False
    return True


def _hook(text: str) -> list[str]:
    """A mistake shows now, and not at the first hang some days from now."""
    import shutil

    try:
        words = shlex.split(text.replace("\\\n", ""))
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} cannot be split into words: {str(error).lower()}"
        ) from None
    if not words:
        raise argparse.ArgumentTypeError("it is empty. Give a command, or leave the option out.")
    words[0] = os.path.expanduser(words[0])
    if (program := shutil.which(words[0])) is None:
        code = errno.EACCES if "/" in words[0] and os.path.exists(words[0]) else errno.ENOENT
        raise argparse.ArgumentTypeError(str(CannotRun(words[0], code)))
    if _lacks_interpreter(program):
        raise argparse.ArgumentTypeError(str(CannotRun(os.path.abspath(program), errno.ENOENT)))
    if found := re.search(r"[|&;<>$`]|(?<=\s)~", re.sub(_QUOTED, "_", text.strip())):
        note = f"no shell runs --on-event, so its {found[0]!r} is plain text. For a shell, write: sh -c '...'"
        print(f"slabwatch: {note}", file=sys.stderr)
    return words


def _lacks_interpreter(program: str) -> bool:
    """Also true of a script with Windows line ends, whose carriage return the kernel takes for a letter."""
    try:
        with open(program, "rb") as file:
            found = re.match(rb"#![ \t]*([^ \t\n\0]+)", file.read(256))
    except OSError:
        return False
    return found is not None and not os.path.exists(found[1])


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"it must be a whole number, 0 or more, not {text!r}")
    return int(text)
