"""Run a training script or command, unchanged, with every torch DataLoader on slabs."""

import argparse
import os

from slabloader.cli.errors import BadInput
from slabloader.cli.launch import become, command_of, environment
from slabwatch.units import parse_time


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT.py [ARGS...]\n       %(prog)s [options] -- COMMAND..."
    parser.allow_abbrev = False
    add = parser.add_argument
    add(
        "--on-error",
        metavar="MODE",
        type=lambda text: text.strip().lower(),
        choices=("raise", "skip", "replace"),
        default="raise",
        help="what a bad sample gets: raise (the default), skip or replace",
    )
    add("--sample-timeout", metavar="T", type=_seconds, help="replace a worker that spends T on one sample")
    add("--report", metavar="FILE", help="write a JSON line for each loader of each process")
    add("--quiet", action="store_true", help="print no closing report")
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(arguments: argparse.Namespace) -> None:
    command = command_of(arguments.words, "run")
    settings = {
        "options": {"on_error": arguments.on_error, "sample_timeout": arguments.sample_timeout},
        "report": None if arguments.report is None else _emptied(arguments.report),
        "quiet": arguments.quiet,
    }
    become(command, environment("SLABLOADER_RUN", settings))


def _emptied(text: str) -> str:
    """Now, so that a path that cannot be written does not come to light after the training."""
    if not text.strip() or text.endswith(".py"):
        raise BadInput(f"--report needs a file to write, as in --report loaders.jsonl, but got {text!r}.")
    path = os.path.abspath(os.path.expanduser(text))
    try:
        is_stream = path.startswith("/dev/") and not path.startswith("/dev/shm/")
        if not is_stream and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)):
            open(path, "wb").close()
    except OSError as error:
        raise BadInput(f"--report {text!r} cannot be written: {error.strerror}.") from None
    return path


def _seconds(text: str) -> float:
    try:
        seconds = parse_time(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not seconds:
        raise argparse.ArgumentTypeError("it must be more than zero. For no limit, leave the option out.")
    return seconds
