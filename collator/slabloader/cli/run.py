"""`slabloader run` checks its arguments and becomes the command. run_inside.py goes on from there.

All that can be refused is refused before the report is emptied. docs/reference/scripts.md has the rules.
"""

import argparse
import os
import signal
import subprocess
import sys
from typing import Any, NoReturn

from slabloader.cli import no_loader
from slabloader.cli.launch import command_of, environment
from slabloader.cli.report_file import empty, report_path
from slabwatch import programs
from slabwatch.command import count, option, seconds, size


def _mode(text: str, *modes: str) -> dict[str, Any]:
    return {"metavar": "MODE", "type": lambda word: word.strip().lower(), "choices": modes, "help": text}


@option
def _timeout(text: str) -> float:
    if not (found := seconds(text)):
        raise ValueError("it must be more than zero. For no limit, leave the option out.")
    return found


# Each is the keyword of install() with the same name, which holds its default.
_OPTIONS: dict[str, dict[str, Any]] = {
    "fast_samples": _mode(
        "on (the default) runs known datasets and steps natively, with the same bytes, "
        "off leaves them to their libraries, and verify loads every sample both ways",
        *("on", "off", "verify"),
    ),
    "cache": {
        "metavar": "SIZE",
        "type": size,
        "help": "keep up to SIZE of decoded image files, such as 8GiB, once for each machine",
    },
    "on_error": _mode(
        "what a bad sample of a training loader gets: raise (the default), skip or replace",
        *("raise", "skip", "replace"),
    ),
    "sample_timeout": {
        "metavar": "T",
        "type": _timeout,
        "help": "replace a worker that spends T on a sample",
    },
    "on_worker_death": _mode(
        "verify (the default) goes on only if a new worker loads what the dead one did, "
        "replace takes the new worker on trust, and raise stops as torch does",
        *("verify", "replace", "raise"),
    ),
    "pin": _mode(
        "for pin_memory=True: copy (the default) on a background thread as torch does, "
        "or pin the slabs in-place",
        *("copy", "in-place"),
    ),
    "prefetch_factor": {
        "metavar": "N",
        "type": count(1),
        "help": "have each worker load N batches ahead, in place of the script's own number",
    },
}
_SWITCHES = {"on": True, "off": False}


def describe(parser: argparse.ArgumentParser) -> None:
    forms = ("SCRIPT.py [ARGS...]", "-m MODULE [ARGS...]", "-- COMMAND..., such as -- python -u train.py")
    parser.usage = "\n       ".join(f"%(prog)s [options] {form}" for form in forms)
    add = parser.add_argument
    for name, settings in _OPTIONS.items():
        add("--" + name.replace("_", "-"), **settings)
    add("--report", metavar="FILE", help="write a JSON line for each loader of each process")
    add("--quiet", action="store_true", help="print no closing report")
    add("-m", dest="is_module", action="store_true", help=argparse.SUPPRESS)
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(arguments: argparse.Namespace) -> None:
    words, report = arguments.words, arguments.report
    report = None if report is None else report_path(report, is_before_dashes=words[:1] == ["--"])
    command = command_of(words, arguments.is_module)
    programs.check_startable(command[0])
    if report is not None:
        empty(report)
    given = {name: getattr(arguments, name) for name in _OPTIONS}
    options = {name: _SWITCHES.get(value, value) for name, value in given.items() if value is not None}
    settings = {"options": options, "report": report, "quiet": arguments.quiet}
    settings["watcher"] = None if arguments.quiet else no_loader.watch()
    become(command, environment("SLABLOADER_RUN", settings))


def become(command: list[str], variables: dict[str, str]) -> NoReturn:
    if os.name != "posix":  # There an exec would return to the shell at once.
        sys.exit(subprocess.call(command, env=variables))
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would hand that on.
        signal.signal(signum, signal.SIG_DFL)
    programs.start(command, lambda words: os.execvpe(words[0], words, variables))
    raise AssertionError("exec has returned")
