"""`slabloader compare` turns either of its forms into a command, which compare_command.py follows."""

import argparse
import json
import os
import re
import sys

from slabloader.cli.compare_command import comparing, follow
from slabloader.cli.errors import BadInput
from slabloader.cli.launch import command_of, environment, existing_path
from slabloader.cli.options import as_shown, loader_name
from slabwatch.command import count

MOST_BATCHES, MOST_SECONDS = 2000, 5.0  # A stream may be endless, and an epoch may take hours.
_FUNCTION = re.compile(r"(.+?)::?([\w.]+)(?:\(\))?")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND...\n       %(prog)s [options] FILE.py:FUNCTION"
    add = parser.add_argument
    add(
        "--batches",
        type=count(1),
        metavar="N",
        help=f"batches in a round (default: an epoch, cut off at {MOST_BATCHES} or {MOST_SECONDS:g} s)",
    )
    add("--rounds", type=count(1), default=5, metavar="N", help="timed rounds (default: 5)")
    add("--loader", metavar="NAME", type=loader_name, help="the loader to compare, as in train.py:41")
    add("-m", dest="is_module", action="store_true", help=argparse.SUPPRESS)
    add("words", nargs="*", help=argparse.SUPPRESS)


def execute(arguments: argparse.Namespace) -> None:
    words = arguments.words
    limits = (arguments.batches, None) if arguments.batches else (MOST_BATCHES, MOST_SECONDS)
    function = _FUNCTION.fullmatch(words[0]) if words and not os.path.exists(words[0]) else None
    if function and (words[1:] or arguments.loader):
        raise BadInput("FILE.py:FUNCTION takes no arguments, and no --loader.")
    with comparing() as folder:
        settings = {"folder": folder, "pid": os.getpid(), "limits": limits, "rounds": arguments.rounds}
        settings |= {"loader": arguments.loader, "command": "..."}
        if function:
            launcher = [sys.executable, "-m", "slabloader.cli.compare_function"]
            follow(
                [*launcher, _source_file(function[1]), function[2], json.dumps(settings)],
                dict(os.environ),
                folder,
            )
        else:
            command = command_of(["--", *words], arguments.is_module)
            settings["command"] = as_shown(["-m" if arguments.is_module else "--", *words])
            follow(command, environment("SLABLOADER_COMPARE", settings), folder)


def _source_file(text: str) -> str:
    """`text` is a file, or the name of a module below the working folder."""
    module = text.replace(".", os.sep) + ".py"
    path = existing_path(module if os.path.isfile(module) and not os.path.isfile(text) else text)
    if path.suffix == ".ipynb" or not path.is_file():
        raise BadInput(f"{path} is not a file of Python. Give FILE.py:FUNCTION, as in train.py:make_loader.")
    return str(path)
