"""What `slabwatch status` knows of a job: its record, its supervisor's live view, and its worker tables.

All of it is read from outside, so looking never disturbs the job.
"""

from __future__ import annotations

import os
import time
from typing import Any

from slabwatch import linux
from slabwatch.job import health, journal, records
from slabwatch.workers import worker_table

_INTERNAL = ("boot_id", "keeper_started", "socket")
_SUMMARY = ("heartbeat_timeout_s", "heartbeat_timeout_auto", "step", "unequal_batches")


def snapshot(record: records.Record) -> dict[str, Any]:
    """The job as `status --json` gives it."""
    job = {key: value for key, value in record.items() if key not in _INTERNAL}
    job |= {"last_beat_s": None, "memory_bytes": None, "samples_per_s": None, "wait_share": None, "ranks": []}
    job |= {**dict.fromkeys(_SUMMARY), "healthy": health.trouble(record) is None}
    if record["state"] in records.ENDED or (supervisor := records.supervisor_of(record)) is None:
        return job
    summary = journal.read_live(supervisor)
    job |= {key: summary.get(key) for key in _SUMMARY}
    sources = {each["pid"]: each for each in summary.get("sources", ())}
    memory = {pid: linux.proportional_memory(pid) for pid in linux.descendants(supervisor)}
    ranks = []
    for pid in memory:
        workers = _workers(pid, memory)
        rank = linux.rank_of(pid)
        launched = rank is not None and rank != linux.rank_of(linux.parent_of(pid))
        if sources.get(pid, {}).get("beat_ns") or workers or launched:
            ranks.append(_rank(pid, rank, sources.get(pid, {}), memory[pid], workers))
    ranks.sort(key=lambda each: (each["rank"] is None, each["rank"], each["pid"]))
    beats = [each["beat_ns"] for each in sources.values() if each["beat_ns"]]
    rates = [each["samples_per_s"] for each in ranks if each["samples_per_s"] is not None]
    job |= {
        "last_beat_s": _age(min(beats, default=0)),  # The quietest process is the one that matters.
        "memory_bytes": sum(memory.values()),
        "samples_per_s": sum(rates) if rates else None,
        "wait_share": max(
            (each["wait_share"] for each in ranks if each["wait_share"] is not None), default=None
        ),
        "ranks": ranks,
    }
    if record["state"] == "running" and linux.is_stopped(record["runner_pid"]):
        job["state"] = "paused"
    return job


def _rank(
    pid: int, rank: int | None, source: dict[str, Any], memory: int, workers: list[dict[str, Any]]
) -> dict[str, Any]:
    state = "no_heartbeat" if source.get("suspending") else "running"
    return {
        "rank": rank if source.get("rank") is None else source["rank"],
        "pid": pid,
        "command": linux.command_line(pid),
        "state": "paused" if linux.is_stopped(pid) else state,
        "last_beat_s": _age(source.get("beat_ns", 0)),
        "memory_bytes": memory,
        **{key: source.get(key) for key in ("samples", "samples_per_s", "wait_share", "restart_reason")},
        "restarts": source.get("restarts", 0),
        "workers": workers,
    }


def _workers(trainer: int, memory: dict[int, int]) -> list[dict[str, Any]]:
    workers = []
    for loader, table in enumerate(_tables(trainer)):
        for index in range(table.header[worker_table.COUNT]):
            row = table.row(index)
            pid = row[worker_table.PID]
            if row[worker_table.ENDED] and not (row[worker_table.ENDED_PID] or row[worker_table.EXIT_CODE]):
                continue  # It was never needed.
            workers.append(
                {
                    "loader": loader,
                    "worker": index,
                    "pid": pid or None,
                    "state": _worker_state(row),
                    "last_beat_s": _age(row[worker_table.MOVED_NS]) if pid else None,
                    "memory_bytes": memory.get(pid),
                    "restarts": row[worker_table.RESTARTS],
                    "restart_reason": table.reason(index) or None,
                }
            )
    return workers


def _worker_state(row: memoryview) -> str:
    if not row[worker_table.PID]:
        return "ended"
    if linux.is_stopped(row[worker_table.PID]):
        return "paused"
    return "busy" if row[worker_table.ALLOWANCE] else "idle" if row[worker_table.PROGRESS] else "starting"


def _tables(trainer: int) -> list[worker_table.WorkerTable]:
    """Copies of the tables of this process's own worker groups. Its supervisors and forks hold them too."""
    found = []
    for fd in linux.open_memfds_of(trainer, worker_table.MEMFD_NAME):
        data = os.pread(fd, os.fstat(fd).st_size, 0)
        os.close(fd)
        if len(data) >= worker_table.size(1):
            table = worker_table.WorkerTable(memoryview(data))
            if (table.header[worker_table.VERSION], table.header[worker_table.TRAINER]) == (
                worker_table.LAYOUT,
                trainer,
            ):
                found.append(table)
    return found


def _age(then_ns: int) -> float | None:
    return max(time.monotonic_ns() - then_ns, 0) / 1e9 if then_ns else None
