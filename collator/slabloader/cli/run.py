"""Run a training script or command, unchanged, with every torch DataLoader on slabs."""

import argparse

from slabloader.cli.launch import become, check_startable, command_of, environment
from slabloader.cli.report_file import empty, report_path
from slabwatch.units import parse_time


def describe(parser: argparse.ArgumentParser) -> None:
    forms = ("SCRIPT.py [ARGS...]", "-m MODULE [ARGS...]", "-- COMMAND...")
    parser.usage = "\n       ".join(f"%(prog)s [options] {form}" for form in forms)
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
    words, report = arguments.words, arguments.report
    report = None if report is None else report_path(report, is_before_dashes=words[:1] == ["--"])
    command = command_of(words, "run")
    if report is not None:
        check_startable(command[0])
        empty(report)
    settings = {
        "options": {"on_error": arguments.on_error, "sample_timeout": arguments.sample_timeout},
        "report": report,
        "quiet": arguments.quiet,
    }
    become(command, environment("SLABLOADER_RUN", settings))


def _seconds(text: str) -> float:
    try:
        seconds = parse_time(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not seconds:
        raise argparse.ArgumentTypeError("it must be more than zero. For no limit, leave the option out.")
    return seconds
