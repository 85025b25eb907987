"""Run a training script or command, unchanged, with every torch DataLoader on slabs.

Options go before the script. `run` replaces itself with the command, so the pid, arguments, streams, signals
and exit code are the command's own. It sets `SLABLOADER_RUN`, and puts a `sitecustomize.py` in front of
`PYTHONPATH`. Each Python that inherits both calls `install()` once it has imported torch, and any other
`sitecustomize` still runs. One that a launcher puts ahead of ours does not turn it off.

Without an option, batches and errors are torch's. `--on-error` is left out for a loader that reads in order
with gradients off, and in the Trainer's evaluation, where each row must belong to its own sample.

`python -I`, `-E` and `-S` skip that file, and are refused. A launcher that replaces `PYTHONPATH` skips it
too, so across `ssh` or into a container, put `slabloader run` inside. A Python that has torch but not
slabloader says so, and keeps torch's loaders.

Each process that iterated a loader reports on stderr when it ends, unless a signal, `os._exit` or `exec` ends
it. Loaders from one line are summed, and the ten that waited most are shown. The best change is the one with
the largest estimated gain. None is shown below 5% or 0.1 s of waiting.

The file of `--report` has the dicts of `slabloader.report()`, each with `version` (1), `pid` and `rank`. An
earlier report is emptied once the command has been found, and a pipe or a device is written to. Any other
existing file is refused, as is a name that ends in `.py` or is a program's.
"""

import argparse

from slabloader.cli.launch import become, check_startable, command_of, environment
from slabloader.cli.report_file import empty, report_path
from slabwatch.units import parse_size, parse_time

_OPTIONS = ("on_error", "sample_timeout", "on_worker_death", "pin", "prefetch_factor", "cache")
_FAST_SAMPLES = {"on": True, "off": False, "verify": "verify"}


def describe(parser: argparse.ArgumentParser) -> None:
    forms = ("SCRIPT.py [ARGS...]", "-m MODULE [ARGS...]", "-- COMMAND...")
    parser.usage = "\n       ".join(f"%(prog)s [options] {form}" for form in forms)
    parser.allow_abbrev = False
    add = parser.add_argument
    add(
        "--on-error",
        metavar="MODE",
        type=_word,
        choices=("raise", "skip", "replace"),
        default="raise",
        help="what a bad sample of a training loader gets: raise (the default), skip or replace",
    )
    add("--sample-timeout", metavar="T", type=_seconds, help="replace a worker that spends T on one sample")
    add(
        "--on-worker-death",
        metavar="MODE",
        type=_word,
        choices=("verify", "replace", "raise"),
        default="verify",
        help="verify (the default) goes on only if a new worker loads what the dead one did, "
        "replace takes the new worker on trust, and raise stops as torch does",
    )
    add(
        "--pin",
        metavar="MODE",
        type=_word,
        choices=("copy", "in-place"),
        default="copy",
        help="for pin_memory=True: copy (the default) on a background thread as torch does, "
        "or pin the slabs in-place",
    )
    add(
        "--prefetch-factor",
        metavar="N",
        type=_count,
        help="have each worker load N batches ahead, in place of the script's own number",
    )
    add(
        "--fast-samples",
        metavar="MODE",
        type=_word,
        choices=_FAST_SAMPLES,
        help="on (the default) runs known datasets and steps natively, with the same bytes, "
        "off leaves them to their libraries, and verify loads every sample both ways",
    )
    add(
        "--cache",
        metavar="SIZE",
        type=_size,
        help="keep up to SIZE of decoded image files, such as 8GiB, once for each machine",
    )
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
    options = {name: getattr(arguments, name) for name in _OPTIONS}
    options["fast_samples"] = _FAST_SAMPLES.get(arguments.fast_samples)
    settings = {
        "options": {name: value for name, value in options.items() if value is not None},
        "report": report,
        "quiet": arguments.quiet,
    }
    become(command, environment("SLABLOADER_RUN", settings))


def _word(text: str) -> str:
    return text.strip().lower()


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"it must be a whole number, 1 or more, but got {text!r}.")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = parse_time(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not seconds:
        raise argparse.ArgumentTypeError("it must be more than zero. For no limit, leave the option out.")
    return seconds


def _size(text: str) -> int:
    try:
        return parse_size(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
