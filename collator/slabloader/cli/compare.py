"""Run your own torch loader beside slabloader's: equal batches, speed, memory, and what to change next.

`compare -- COMMAND` runs the command until it iterates its training loader, and times that loader on torch's
iterator and on slabs. With several ranks, the first to arrive compares. Then the command and all below it get
SIGKILL, so that no exit handler saves an untrained model over a checkpoint. What a subclass adds in its own
`__iter__` is not timed.

Without `--loader`, it takes the first loader that looks like training, by the first rule that applies:

1. Its variable's name says `train`. A name or a line that says `val`, `eval` or `test` rules it out.
2. It shuffles.
3. It is passed over if another loader exists that shuffles and is not ruled out.
4. Its line says `train`, or gradients are enabled.

`compare FILE.py:FUNCTION` does the same for the loader that a function with no arguments returns. It imports
the file, so keep its training under `if __name__ == "__main__":`.

Batches are compared by their containers, dtypes, shapes and a digest of every field, under one seed. The
timed rounds follow, in turns and with no training step. Without `--batches`, an epoch is cut off after 2,000
batches or 5 s. The added memory misses batches in torch's queue that no process has mapped.

The exit code is 1 if batches differ, and 2 if the arguments or your code could not be used. It is 126 or 127
if the command cannot be run or was not found.
"""

import argparse
import json
import os
import re
import sys

from slabloader.cli.compare_command import comparing, follow
from slabloader.cli.errors import BadInput
from slabloader.cli.launch import command_of, environment, existing_path
from slabwatch.command import count, option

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
    add("--loader", metavar="[FILE:]LINE", type=_line, help="where COMMAND makes the loader to compare")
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
        settings["line"] = arguments.loader
        if function:
            launcher = [sys.executable, "-m", "slabloader.cli.compare_function"]
            follow([*launcher, _source_file(function[1]), function[2], json.dumps(settings)], None, folder)
        else:
            command = command_of(["--", *words], arguments.is_module)
            follow(command, environment("SLABLOADER_COMPARE", settings), folder)


def _source_file(text: str) -> str:
    """A file, or the name of a module below the working folder."""
    module = text.replace(".", os.sep) + ".py"
    path = existing_path(module if os.path.isfile(module) and not os.path.isfile(text) else text)
    if path.suffix == ".ipynb" or not path.is_file():
        raise BadInput(f"{path} is not a file of Python. Give FILE.py:FUNCTION, as in train.py:make_loader.")
    return str(path)


@option
def _line(text: str) -> tuple[str, int]:
    file, _, line = text.strip().removesuffix(":").rpartition(":")
    if not line.isdecimal():
        raise ValueError(f"expected a line, as in train.py:41 or 41, but got {text!r}")
    return file and os.path.normpath(os.path.expanduser(file)), int(line)
