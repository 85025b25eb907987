"""`slabwatch check` turns the verdict of job/health.py into an exit code."""

from __future__ import annotations

import argparse

from slabwatch.errors import CommandError
from slabwatch.job import health, records


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")


def execute(arguments: argparse.Namespace) -> int:
    record = records.load(arguments.name)
    if trouble := health.trouble(record):
        raise CommandError(f"job {record['name']!r} {trouble}")
    return 0
