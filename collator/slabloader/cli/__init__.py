"""The `slabloader` command. Each subcommand is a module with `describe(parser)` and `execute(arguments)`."""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from slabloader.cli import compare, demo, doctor, run
from slabloader.cli.errors import BadInput, CheckFailed
from slabloader.cli.output import printable, version_of
from slabwatch.cli import drop_unwritable_output
from slabwatch.errors import CannotRun

_COMMANDS = {"run": run, "compare": compare, "demo": demo, "doctor": doctor}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        _COMMANDS[arguments.command].execute(arguments)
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


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("slabloader", description="A fast, supervised data loader for PyTorch.")
    parser.add_argument("--version", action="version", version=f"slabloader {version_of('slabloader')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        module.describe(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser
