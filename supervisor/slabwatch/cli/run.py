"""Runs a command, restarts it when it fails or hangs, and leaves nothing of it behind."""

from __future__ import annotations

import argparse
import os

from slabwatch.cli import seconds
from slabwatch.errors import CommandError
from slabwatch.job import records
from slabwatch.job.options import Options
from slabwatch.job.runner import Runner
from slabwatch.units import is_time_unit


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
        metavar="T",
        type=seconds,
        help="a process that has beaten hangs after T of silence",
    )
    add("--startup-timeout", metavar="T", type=seconds, help="the job hangs if it has not beaten after T")
    add("--grace", metavar="T", type=seconds, default=30.0, help="from SIGTERM to SIGKILL (default: 30s)")
    add("--log-dir", metavar="D", help="keep the output, the events and a hang's stacks in this folder")
    add("--detach", action="store_true", help="run in the background, free of this terminal")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command
    if "--" in command[1:] and is_time_unit(command[0]):
        raise CommandError(
            f"{command[0]!r} stands by itself. Write a time with no space in it, such as 10{command[0]}."
        )
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        raise CommandError("there is no command to run. For example: slabwatch run -- python train.py")
    if arguments.log_dir == "":
        raise CommandError("--log-dir is empty. Give a folder, or leave the option out.")
    options = Options(
        command=command,
        name=None if arguments.name is None else records.checked_name(arguments.name),
        restarts=arguments.restarts,
        heartbeat_timeout=arguments.heartbeat_timeout or None,  # 0 is no limit, as for timeout(1)
        startup_timeout=arguments.startup_timeout or None,
        grace=arguments.grace,
        log_dir=arguments.log_dir and _absolute(arguments.log_dir),
        detach=arguments.detach,
    )
    return Runner(options).run()


def _absolute(path: str) -> str:
    try:
        return os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError:
        raise CommandError(
            f"the working folder has been deleted, so --log-dir {path!r} leads nowhere"
        ) from None


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"it must be a whole number, 0 or more, not {text!r}")
    return int(text)
