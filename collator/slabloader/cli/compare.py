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

`compare FILE.py:FUNCTION` imports the file, so keep its training under `if __name__ == "__main__":`. It calls
the function several times, with no arguments, for a new loader. It times that beside a Collator and a
`slabloader.DataLoader` with the same arguments. Methods that a subclass overrides are not carried over.

Batches are compared by their containers, dtypes, shapes and a CRC-32 of every field, under one seed. The
timed rounds follow, in turns and with no training step. Without `--batches`, an epoch is cut off after 2,000
batches or 5 s. The added memory misses batches in torch's queue that no process has mapped.

The exit code is 1 if batches differ, and 2 if the arguments or your code could not be used. It is 126 or 127
if the command cannot be run or was not found. Paths may have quotes, `~`, variables or `file://`.
"""

import argparse
import os
import re

from slabloader.cli.compare_command import compare_command
from slabloader.cli.errors import BadInput

MOST_BATCHES, MOST_SECONDS = 2000, 5.0  # without --batches: a stream may be endless, and an epoch take hours
_FUNCTION = re.compile(r"""[^:].*:[\w.]+(\(\))?['"\s]*""")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND...\n       %(prog)s [options] FILE.py:FUNCTION"
    add = parser.add_argument
    add("target", nargs="?", metavar="FILE.py:FUNCTION", help="a function that returns your loader")
    add(
        "--batches",
        type=_count,
        metavar="N",
        help=f"batches in a round (default: an epoch, cut off at {MOST_BATCHES} or {MOST_SECONDS:g} s)",
    )
    add("--rounds", type=_count, default=5, metavar="N", help="timed rounds (default: 5)")
    add("--loader", metavar="[FILE:]LINE", type=_line, help="where COMMAND makes the loader to compare")


def execute(arguments: argparse.Namespace) -> None:
    target, words = arguments.target, arguments.after_dashes
    if target is None and len(words) == 1 and _FUNCTION.fullmatch(words[0]) and not os.path.exists(words[0]):
        target, words = words[0], []
    limits = (arguments.batches, None) if arguments.batches else (MOST_BATCHES, MOST_SECONDS)
    if target is None:
        compare_command(words, limits, arguments.rounds, arguments.loader)
    elif words or arguments.loader:
        raise BadInput(f"{target!r} must come after --, as in: slabloader compare -- python train.py")
    else:
        from slabloader.cli.compare_function import compare_function  # which imports torch

        compare_function(target, limits, arguments.rounds)


def _count(text: str) -> int:
    digits = text.strip().replace("_", "").replace(",", "")
    if not digits.isdecimal() or int(digits) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, but got {text!r}")
    return int(digits)


def _line(text: str) -> tuple[str, int]:
    file, _, line = text.strip().removesuffix(":").rpartition(":")
    if not line.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a line, as in train.py:41 or 41, but got {text!r}")
    return file and os.path.normpath(os.path.expanduser(file)), int(line)
