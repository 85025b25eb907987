"""Run your own torch loader beside slabloader's: equal batches, speed, memory, and what to change next."""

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
