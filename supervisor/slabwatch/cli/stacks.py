"""Prints the Python stacks of a running job's processes, with identical ones grouped. The job goes on.

Stacks come from Python 3.8 or later, through signal 61, and show no C frames. A Python started with `-I`,
`-E` or `-S` gives them only after its first beat. A short-lived helper process reads
them, so asking cannot crash the job. From Python 3.13 on that helper is a fork, which holds a large process
up for a moment. Like any signal, the request can end a sleep in C early.
"""

from __future__ import annotations

import argparse

from slabwatch.errors import CommandError
from slabwatch.job import records, report


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")


def execute(arguments: argparse.Namespace) -> int:
    record = records.load(arguments.name)
    if record["state"] in records.ENDED or (supervisor := records.supervisor_of(record)) is None:
        saved = f" The stacks of its last hang are in {record['stacks']}" if record["stacks"] else ""
        raise CommandError(f"job {record['name']!r} is not running: {record['outcome']}.{saved}")
    print(report.stacks_below(supervisor, with_arguments=True))
    return 0
