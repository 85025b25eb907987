"""`slabloader run` checks its arguments and becomes the command. run_inside.py goes on from there.

All that can be refused is refused before the report is emptied. docs/reference/scripts.md has the rules.
"""

import argparse
import os
import signal
import subprocess
import sys
from typing import NoReturn

from slabloader.cli import no_loader
from slabloader.cli.errors import BadInput
from slabloader.cli.launch import command_of, environment
from slabloader.cli.options import OTHER_BATCHES, SAME_BATCHES, as_shown, flag_of, given_in
from slabloader.cli.report_file import empty, report_path
from slabloader.trace_file import start_trace
from slabwatch import programs

_CHANGING = "options that change the random numbers, or which samples come"


def describe(parser: argparse.ArgumentParser) -> None:
    forms = ("SCRIPT.py [ARGS...]", "-m MODULE [ARGS...]", "-- COMMAND..., such as -- python -u train.py")
    parser.usage = "\n       ".join(f"%(prog)s [options] {form}" for form in forms)
    add = parser.add_argument
    for title, options in (("options that change no batch", SAME_BATCHES), (_CHANGING, OTHER_BATCHES)):
        group = parser.add_argument_group(title)
        for name, settings in options.items():
            group.add_argument(flag_of(name), **settings)
    add("--report", metavar="FILE", help="write a JSON line for each loader of each process")
    add("--quiet", action="store_true", help="print no closing report")
    add("-m", dest="is_module", action="store_true", help=argparse.SUPPRESS)
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(arguments: argparse.Namespace) -> None:
    words, report = arguments.words, arguments.report
    report = None if report is None else report_path(report, is_before_dashes=words[:1] == ["--"])
    command = command_of(words, arguments.is_module)
    programs.check_startable(command[0])
    options = given_in(arguments)
    needs_sample_seeding = {
        "--prefetch-next-epoch": arguments.prefetch_next_epoch,
        "--concurrency": options.get("concurrency", 1) > 1,
        "--workers auto": arguments.workers == "auto",
    }
    if arguments.seeding == "torch" and (
        flag := next(filter(needs_sample_seeding.get, needs_sample_seeding), None)
    ):
        raise BadInput(f"{flag} needs --seeding sample. Leave out --seeding torch.")
    if "trace" in options:
        options["trace"] = _trace_path(options["trace"], report)
    if report is not None:
        empty(report)
    settings = {"options": options, "report": report, "quiet": arguments.quiet, "token": os.urandom(12).hex()}
    settings["command"] = as_shown([*["-m"] * arguments.is_module, *words])
    settings["watcher"] = None if arguments.quiet else no_loader.watch()
    become(command, environment("SLABLOADER_RUN", settings))


def _trace_path(text: str, report: str | None) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    if not text.strip() or text.endswith(".py") or path == report:
        raise BadInput(
            f"--trace needs a file of its own to write, as in --trace trace.json, but got {text!r}."
        )
    try:
        start_trace(path)
    except (OSError, ValueError) as error:
        raise BadInput(f"--trace cannot be written: {error}") from None
    return path


def become(command: list[str], variables: dict[str, str]) -> NoReturn:
    if os.name != "posix":  # There an exec would return to the shell at once.
        sys.exit(subprocess.call(command, env=variables))
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would hand that on.
        signal.signal(signum, signal.SIG_DFL)
    programs.start(command, lambda words: os.execvpe(words[0], words, variables))
    raise AssertionError("exec has returned")
