"""Exits with 0 while a job runs and is within its deadline, and else with 1. It serves as a probe.

Run it as the job's user, with the job's `SLABWATCH_DIR`. It also fails if the job's supervisor has been stuck
for 30 s. In a Kubernetes liveness probe, let `failureThreshold` times `periodSeconds` exceed the grace plus a
minute, or the pod is killed during slabwatch's own restart. It has not been run under Kubernetes.
"""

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
