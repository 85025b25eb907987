"""What `slabwatch status` knows of a job: its record, its keeper's live view, and its crews' boards.

All of it is read from outside, so looking never disturbs the job.
"""

from __future__ import annotations

import os
import time
from typing import Any

from slabwatch import linux
from slabwatch.job import journal, records
from slabwatch.workers import board

_INTERNAL = ("boot_id", "keeper_started", "socket")


def survey(record: records.Record) -> dict[str, Any]:
    """The job as `status --json` gives it."""
    job = {key: value for key, value in record.items() if key not in _INTERNAL}
    job |= {"last_beat_s": None, "memory_bytes": None, "samples_per_s": None, "wait_share": None, "ranks": []}
    if record["state"] in records.ENDED or (keeper := records.keeper_of(record)) is None:
        return job
    beaters = {each["pid"]: each for each in journal.read_live(keeper) or []}
    memory = {pid: linux.fair_memory(pid) for pid in linux.descendants(keeper)}
    ranks = []
    for pid in memory:
        workers = _workers(pid, memory)
        rank = linux.rank_of(pid)
        launched = rank is not None and rank != linux.rank_of(linux.parent_of(pid))
        if beaters.get(pid, {}).get("beat_ns") or workers or launched:
            ranks.append(_rank(pid, rank, beaters.get(pid, {}), memory[pid], workers))
    ranks.sort(key=lambda each: (each["rank"] is None, each["rank"], each["pid"]))
    beats = [each["beat_ns"] for each in beaters.values() if each["beat_ns"]]
    rates = [each["samples_per_s"] for each in ranks if each["samples_per_s"] is not None]
    job |= {
        "last_beat_s": _age(min(beats, default=0)),  # the quietest process is the one that matters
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
    pid: int, rank: int | None, beater: dict[str, Any], memory: int, workers: list[dict[str, Any]]
) -> dict[str, Any]:
    state = "no_heartbeat" if beater.get("suspending") else "running"
    return {
        "rank": rank if beater.get("rank") is None else beater["rank"],
        "pid": pid,
        "command": linux.command_line(pid),
        "state": "paused" if linux.is_stopped(pid) else state,
        "last_beat_s": _age(beater.get("beat_ns", 0)),
        "memory_bytes": memory,
        **{key: beater.get(key) for key in ("samples", "samples_per_s", "wait_share", "restart_reason")},
        "restarts": beater.get("restarts", 0),
        "workers": workers,
    }


def _workers(trainer: int, memory: dict[int, int]) -> list[dict[str, Any]]:
    workers = []
    for loader, crew in enumerate(_boards(trainer)):
        for index in range(crew.header[board.COUNT]):
            row = crew.row(index)
            pid = row[board.PID]
            workers.append(
                {
                    "loader": loader,
                    "worker": index,
                    "pid": pid or None,
                    "state": _worker_state(row),
                    "last_beat_s": _age(row[board.MOVED_NS]) if pid else None,
                    "memory_bytes": memory.get(pid),
                    "restarts": row[board.RESTARTS],
                    "restart_reason": crew.reason(index) or None,
                }
            )
    return workers


def _worker_state(row: memoryview) -> str:
    if not row[board.PID]:
        return "ended"
    if linux.is_stopped(row[board.PID]):
        return "paused"
    return "busy" if row[board.ALLOWANCE] else "idle" if row[board.PROGRESS] else "starting"


def _boards(trainer: int) -> list[board.Board]:
    """Copies of the boards of this process's own crews. Its supervisors and forks hold them too."""
    found = []
    for fd in linux.open_memfds_of(trainer, board.MEMFD_NAME):
        data = os.pread(fd, os.fstat(fd).st_size, 0)
        os.close(fd)
        if len(data) >= board.size(1):
            crew = board.Board(memoryview(data))
            if (crew.header[board.VERSION], crew.header[board.TRAINER]) == (board.LAYOUT, trainer):
                found.append(crew)
    return found


def _age(then_ns: int) -> float | None:
    return max(time.monotonic_ns() - then_ns, 0) / 1e9 if then_ns else None
