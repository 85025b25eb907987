"""`slabwatch stacks` asks the job's processes itself, so it works while their supervisor is stuck."""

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
