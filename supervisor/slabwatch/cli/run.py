"""`slabwatch run` turns its arguments into the Options of job/runner.py."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import signal
import sys

from slabwatch import programs
from slabwatch.command import count, option, seconds
from slabwatch.errors import CommandError
from slabwatch.job import records
from slabwatch.job.heartbeat_timeout import AUTO_FLOOR_S
from slabwatch.job.options import Options
from slabwatch.job.runner import Runner
from slabwatch.units import is_time_unit, parse_time

# The others cannot be caught, mean a crash, or already have a meaning for a job.
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGXCPU)
_QUOTED = r"""(?s)\\.|'[^']*'|"(?:\\.|[^"\\])*\""""


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.epilog = (
        "Times are seconds, or text such as 90s, 10m or 1h30m. The exit code is the job's, or 128+N for "
        "signal N, 124 for a hang, 125 if slabwatch failed, 126 or 127 if the command could not be run."
    )
    add = parser.add_argument
    add("--name", metavar="N", help="for status, stacks and stop (default: the script's or program's name)")
    add("--restarts", metavar="K", type=count(0), default=0, help="restart at most K times (default: 0)")
    add(
        "--heartbeat-timeout",
        metavar="T|auto|auto:T",
        type=_heartbeat_timeout,
        default=(0.0, False),
        help="a pause of T between heartbeats counts as a hang (default: no limit). "
        "auto is five times the job's longest pause, and at least 10m, or at least T",
    )
    add(
        "--startup-timeout",
        metavar="T",
        type=seconds,
        help="the same for the time until the first heartbeat (default: no limit)",
    )
    add("--grace", metavar="T", type=seconds, default=30.0, help="from SIGTERM to SIGKILL (default: 30s)")
    add(
        "--warning-signal",
        metavar="SIG",
        type=_warning_signal,
        default="USR1",
        help="the scheduler's early warning that the time is nearly up (default: USR1; submitit uses USR2)",
    )
    add("--log-dir", metavar="D", type=_folder, help="keep the output, events and stacks in this folder")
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
    if "--" in command[1:] and arguments.heartbeat_timeout[1] and command[0][:1].isdecimal():
        raise CommandError(f"{command[0]!r} stands by itself. Write --heartbeat-timeout auto:{command[0]}.")
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        raise CommandError("there is no command to run. For example: slabwatch run -- python train.py")
    if len(arguments.on_event or ()) > 1:
        raise CommandError("--on-event is given twice. Give one script that does both things.")
    heartbeat_timeout, auto = arguments.heartbeat_timeout
    options = Options(
        command=command,
        name=None if arguments.name is None else records.checked_name(arguments.name),
        restarts=arguments.restarts,
        heartbeat_timeout=heartbeat_timeout or None,  # 0 is no limit, as for timeout(1).
        auto_timeout=auto,
        startup_timeout=arguments.startup_timeout or None,
        grace=arguments.grace,
        warning_signal=arguments.warning_signal,
        log_dir=arguments.log_dir,
        detach=arguments.detach,
        on_event=arguments.on_event and arguments.on_event[0],
    )
    return Runner(options).run()


@option
def _folder(path: str) -> str:
    if not path:
        raise ValueError("it is empty. Give a folder, or leave the option out.")
    try:
        return os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError:
        raise ValueError(f"the working folder has been deleted, so {path!r} leads nowhere") from None


@option
def _heartbeat_timeout(text: str) -> tuple[float, bool]:
    """The seconds, and whether they are only where `auto` starts."""
    word, colon, floor = text.partition(":")
    if word.strip().lower() != "auto":
        try:
            return parse_time(text, "it"), False
        except ValueError as error:
            raise ValueError(f"{error}. It can also be auto, or auto:T") from None
    if not (found := parse_time(floor, "the T of auto:T") if colon else AUTO_FLOOR_S):
        raise ValueError("the T of auto:T is the timeout until a pause is seen, so it cannot be 0")
    return found, True


@option
def _warning_signal(text: str) -> int:
    """It may also be written as for SLURM's --signal, such as USR1@300."""
    word = text.partition("@")[0].strip().upper().removeprefix("SIG")
    for signum in _WARNINGS:
        if word in (signum.name[3:], str(signum.value)):
            return signum.value
    names = ", ".join(signum.name[3:] for signum in _WARNINGS)
    note = ". SIGTERM needs no option: it always stops the job, with the grace"
    raise ValueError(f"it must be one of {names}, not {text!r}{note if word in ('TERM', '15') else ''}")


@option
def _hook(text: str) -> list[str]:
    """A mistake shows now, and not at the first hang some days from now."""
    try:
        words = shlex.split(text.replace("\\\n", ""))
    except ValueError as error:
        raise ValueError(f"{text!r} cannot be split into words: {str(error).lower()}") from None
    if not words:
        raise ValueError("it is empty. Give a command, or leave the option out.")
    words[0] = os.path.expanduser(words[0])
    programs.check_startable(words[0])
    if found := re.search(r"[|&;<>$`]|(?<=\s)~", re.sub(_QUOTED, "_", text.strip())):
        note = f"no shell runs --on-event, so its {found[0]!r} is plain text. For a shell, write: sh -c '...'"
        print(f"slabwatch: {note}", file=sys.stderr)
    return words
