"""The `slabloader` command. Each subcommand is a module with `describe(parser)` and `execute(arguments)`.

Only the chosen one is imported, since `run` and `compare -- COMMAND` must not import torch.
"""

import argparse
import importlib
import io
import shlex
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from slabloader.cli.errors import BadInput, CheckFailed
from slabwatch.cli import drop_unwritable_output, summary_of
from slabwatch.errors import CannotRun, printable

_COMMANDS = ("run", "compare", "demo", "doctor")
_WITH_A_VALUE = (
    *("--on-error", "--sample-timeout", "--on-worker-death", "--pin", "--prefetch-factor"),
    *("--fast-samples", "--cache", "--report", "--batches", "--rounds", "--loader"),
)
_WITH_NONE = ("--quiet", "-h", "--help")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        _module(arguments.command).execute(arguments)
        return 0
    except (BadInput, CheckFailed) as error:
        if error.__cause__ is not None:
            for line in "".join(traceback.format_exception(error.__cause__)).splitlines():
                print(printable(line.expandtabs()), file=sys.stderr)
        print(f"slabloader {arguments.command}: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except CannotRun as error:
        print(f"slabloader {arguments.command}: {error}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:
        return 128 + 13
    except OSError as error:
        print(f"slabloader {arguments.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + 2
    finally:
        drop_unwritable_output()


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"slabloader.cli.{name}")


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser("slabloader", description="A fast, supervised data loader for PyTorch.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    chosen = [name for name in _COMMANDS if words[:1] == [name]]
    if not chosen:
        version = _module("output").version_of("slabloader")
        parser.add_argument("--version", action="version", version=f"slabloader {version}")
    for name in chosen or _COMMANDS:
        module = _module(name)
        module.describe(commands.add_parser(name, help=summary_of(module), description=summary_of(module)))
    if not words:
        parser.print_help(sys.stderr)
        parser.exit(2)
    start = _end_of_options(words) if chosen in (["run"], ["compare"]) else len(words)
    if words[start : start + 1] == ["-m"]:
        words = [*words[:start], "--", *words[start:]]
    # argparse would not tell `compare train.py` from `compare -- train.py`.
    cut = words.index("--") if chosen == ["compare"] and "--" in words else len(words)
    arguments, unknown = parser.parse_known_args(words[:cut])
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{_what_to_type(words, start)}")
    arguments.after_dashes = words[cut + 1 :]
    return arguments


def _end_of_options(words: list[str]) -> int:
    at = 1
    while at < len(words) and words[at].partition("=")[0] in (*_WITH_A_VALUE, *_WITH_NONE):
        at += 2 if words[at] in _WITH_A_VALUE else 1
    return at


def _what_to_type(words: list[str], start: int) -> str:
    """`compare train.py --batches 3` could mean either's option, so a command is not guessed at."""
    if start >= len(words):
        return ""
    if words[start].startswith("-"):
        return f". Python's own options go after it, as in: slabloader {words[0]} -- python -u train.py"
    if ":" in words[start]:
        return ". FILE.py:FUNCTION takes no arguments."
    return f". A command goes after --: {shlex.join(['slabloader', *words[:start], '--', *words[start:]])}"
