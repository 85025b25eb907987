"""What the `slabwatch` and `slabloader` commands share: subcommands, option types and exit codes.

A subcommand is a module with `describe(parser)` and `execute(arguments)`. Only the chosen one is imported, so
that a launcher starts quickly and never imports torch.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeVar

from slabwatch import units
from slabwatch.errors import CommandError, printable

if TYPE_CHECKING:
    from rich.console import Console

_Value = TypeVar("_Value")
_WRONG_USAGE = 2


class _Parser(argparse.ArgumentParser):
    usage_code = _WRONG_USAGE

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(self.usage_code, f"{self.prog}: {printable(message)}\n")


def run(program: str, about: str, commands: Mapping[str, str], words: Sequence[str], failure: int) -> int:
    """Runs the subcommand in `program.cli` that `words` name. `failure` is for errors that have no code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if not words or words[0] not in commands:
        _explain(_Parser(program, description=about), commands, words)
    try:
        module = importlib.import_module(f"{program}.cli.{words[0]}")
        parser = _Parser(f"{program} {words[0]}", description=commands[words[0]], allow_abbrev=False)
        parser.usage_code = max(failure, _WRONG_USAGE)
        module.describe(parser)
        code = module.execute(parser.parse_args(words[1:]))
        if sys.stdout is not None:
            sys.stdout.flush()
        return code or 0
    except BrokenPipeError:
        return 128 + 13
    except (CommandError, OSError) as error:
        if error.__cause__ is not None:
            print_traceback("".join(traceback.format_exception(error.__cause__)))
        print(f"{program}: {printable(str(error))}", file=sys.stderr)
        return getattr(error, "exit_code", 0) or failure
    except KeyboardInterrupt:
        # A shell takes any exit code to mean that we dealt with the Ctrl-C, and goes on with its loop.
        _drop_unwritable_output()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if os.name == "posix":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            signal.raise_signal(signal.SIGINT)
        return 128 + signal.SIGINT  # A container's first process cannot die that way.
    finally:
        _drop_unwritable_output()


def _explain(parser: _Parser, commands: Mapping[str, str], words: Sequence[str]) -> NoReturn:
    parser.add_argument("--version", action="version", version=f"{parser.prog} {version()}")
    listed = parser.add_subparsers(metavar="COMMAND")
    for name, summary in commands.items():
        listed.add_parser(name, help=summary)
    parser.parse_args(words)
    parser.print_help(sys.stderr)
    sys.exit(_WRONG_USAGE)


def _drop_unwritable_output() -> None:
    """Otherwise the flush at exit would complain, and change the exit code."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, sys.stdout.fileno())
        os.close(null)


def version() -> str:
    from importlib import metadata

    return next((each.version for each in metadata.distributions(name="slabloader")), "(not installed)")


def print_traceback(text: str) -> None:
    for line in text.splitlines():
        print(printable(line.expandtabs()), file=sys.stderr)


def console() -> Console:
    """A pipe gets whole lines. Pass it Text, because rich reads a str as markup."""
    from rich.console import Console

    class Output(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # Rich would exit with a code of its own.

    return Output(width=None if sys.stdout and sys.stdout.isatty() else 10_000)


def option(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """Makes an argparse type of a function, whose own message argparse would otherwise drop."""

    def typed(text: str) -> _Value:
        try:
            return parse(text)
        except (ValueError, CommandError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return typed


seconds = option(functools.partial(units.parse_time, name="it"))
size = option(functools.partial(units.parse_size, name="it"))


def count(least: int) -> Callable[[str], int]:
    @option
    def parse(text: str) -> int:
        digits = text.strip().replace("_", "").replace(",", "")
        if not digits.isdecimal() or int(digits) < least:
            raise ValueError(f"it must be a whole number, {least} or more, not {text!r}")
        return int(digits)

    return parse
