"""`slabwatch stop` sends the job's supervisor a message, and waits until that process has gone."""

from __future__ import annotations

import argparse
import time

from slabwatch.command import seconds
from slabwatch.errors import CommandError, printable
from slabwatch.job import notify, records

_CLEANUP_S = 15.0  # After the grace, it may take so long to take stacks and for SIGKILL to end everything.


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument(
        "--grace", metavar="T", type=seconds, help="from SIGTERM to SIGKILL (default: the job's)"
    )


def execute(arguments: argparse.Namespace) -> int:
    record = records.load(arguments.name)
    name = record["name"]
    if record["state"] in records.ENDED:
        print(printable(f"job {name!r} had already ended: {record['outcome']}"))
        return 0
    grace = record["grace"] if arguments.grace is None else arguments.grace
    # The supervisor does the signalling. We signal nobody, so no record can make us hit a stranger.
    try:
        notify.ask_to_stop(record["socket"], grace)
    except OSError as error:
        if records.load(arguments.name)["state"] not in records.ENDED:
            raise CommandError(f"job {name!r} cannot be reached at {record['socket']}: {error}") from None
    deadline = time.monotonic() + grace + _CLEANUP_S
    while records.supervisor_of(record) is not None:
        if time.monotonic() > deadline:
            raise CommandError(
                f"job {name!r} was told to stop, but its supervisor (process {record['keeper_pid']}) is "
                "still running. See `slabwatch status`, or end that process with kill -9."
            )
        time.sleep(0.01)
    last = records.load(arguments.name)
    outcome = last["outcome"] if last["keeper_pid"] == record["keeper_pid"] else "a new job has its name"
    print(printable(f"job {name!r} has ended: {outcome}"))
    return 0
