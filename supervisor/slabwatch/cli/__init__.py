"""The `slabwatch` command. Each subcommand is a module with `describe(parser)` and `execute(arguments)`.

Only the chosen one is imported, so that `run` starts quickly.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from slabwatch.errors import CommandError, printable
from slabwatch.units import parse_time

_COMMANDS = {
    "run": "run a command, restart it when it fails or hangs, and leave nothing behind",
    "status": "show jobs, their ranks and their loaders' workers",
    "check": "exit with 0 while a job runs and is within its deadline, and else with 1",
    "stacks": "print the Python stacks of a running job",
    "stop": "stop a job for good",
}


class _Parser(argparse.ArgumentParser):
    usage_code = 2

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(self.usage_code, f"{self.prog}: {printable(message)}\n")


def seconds(text: str) -> float:
    """An argparse type."""
    try:
        return parse_time(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def summary_of(command: object) -> str:
    """The rest of its docstring is for the manual's reference."""
    return (command.__doc__ or "").partition("\n")[0]


def drop_unwritable_output() -> None:
    """Or the flush at exit would complain, and change the exit code."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, sys.stdout.fileno())
        os.close(null)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in _COMMANDS:
        _explain(words)
    # Every other code of `run` may be the job's own.
    failure = 125 if words[0] == "run" else 1
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        if sys.platform != "linux":
            raise CommandError("this command needs Linux")
        command = importlib.import_module(f"{__name__}.{words[0]}")
        parser = _Parser(f"slabwatch {words[0]}", description=summary_of(command), allow_abbrev=False)
        parser.usage_code = max(failure, parser.usage_code)
        command.describe(parser)
        code: int = command.execute(parser.parse_args(words[1:]))
        if sys.stdout is not None:
            sys.stdout.flush()
        return code
    except BrokenPipeError:
        return 128 + 13
    except (CommandError, OSError) as error:
        print(f"slabwatch: {printable(str(error))}", file=sys.stderr)
        return failure
    except KeyboardInterrupt:
        # A shell takes any exit code to mean that we dealt with the Ctrl-C, and goes on with its loop.
        drop_unwritable_output()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.raise_signal(signal.SIGINT)
        return 128 + signal.SIGINT  # a container's first process cannot die that way
    finally:
        drop_unwritable_output()


def _explain(words: list[str]) -> NoReturn:
    from importlib import metadata

    parser = _Parser("slabwatch", description="Supervises long jobs.")
    try:
        version = metadata.version("slabloader")
    except metadata.PackageNotFoundError:
        version = "(not installed)"
    parser.add_argument("--version", action="version", version=f"slabwatch {version}")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(words)
    parser.print_help(sys.stderr)
    sys.exit(parser.usage_code)
