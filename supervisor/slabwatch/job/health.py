"""Whether a job runs and is within its deadline.

The supervisor keeps the deadlines, and stops a job that misses one. So this only has to see that the
supervisor is at work.
"""

from __future__ import annotations

import time

from slabwatch import linux
from slabwatch.job import journal, records
from slabwatch.units import format_time

STALE_S = 30.0  # The supervisor publishes four times a second, except while it takes stacks.


def trouble(record: records.Record) -> str | None:
    """None if all is well. The text follows the job's name."""
    if record["state"] in records.ENDED or (supervisor := records.supervisor_of(record)) is None:
        return f"is not running: {record['outcome'] or 'it has just ended'}"
    summary = journal.read_live(supervisor)
    if summary.get("hang"):
        return f"hangs: {summary['hang']}"
    if record["state"] != "running":
        return f"is {record['state']}"
    if linux.is_stopped(record["runner_pid"]):
        return "is paused"
    if linux.is_stopped(supervisor):
        return f"is not watched: its supervisor (process {supervisor}) is stopped"
    if summary and (age := time.monotonic() - summary["time"]) > STALE_S:
        return f"is not watched: its supervisor (process {supervisor}) has been stuck for {format_time(age)}"
    return None
