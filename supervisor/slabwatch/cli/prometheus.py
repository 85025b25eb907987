"""The jobs of `slabwatch status` in Prometheus's text exposition format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from slabwatch.job import records

_Entry = dict[str, Any]
_Sample = tuple[dict[str, object], float | None]

_STATES = ("running", "paused", "restarting", "stopping", *records.ENDED)
# Each has the metric's name, the key in `status --json`, and the help.
_OF_BOTH = (
    ("heartbeat_age_seconds", "last_beat_s", "Time since the last beat."),
    ("memory_bytes", "memory_bytes", "Resident memory, with shared pages divided among their users."),
    ("samples_per_second", "samples_per_s", "Samples that loaders delivered, over about the last 10 s."),
    ("data_wait_ratio", "wait_share", "The share of that time spent waiting for a batch."),
)
_OF_JOBS = (
    ("healthy", "healthy", "1 while the job runs and is within its deadline."),
    ("start_time_seconds", "started", "Unix time of the first start."),
    ("end_time_seconds", "ended", "Unix time of the end."),
    ("exit_code", "exit_code", "The exit code of a job that has ended."),
    ("restarts_total", "restarts", "Restarts of the job."),
    ("max_restarts", "max_restarts", "The restarts that it is allowed."),
    ("heartbeat_timeout_seconds", "heartbeat_timeout_s", "The current heartbeat timeout."),
    ("step", "step", "The furthest step that this attempt gave to progress()."),
    *_OF_BOTH,
)
_OF_RANKS = (("worker_restarts_total", "restarts", "Loader workers that were replaced."), *_OF_BOTH)


def exposition(jobs: list[_Entry]) -> str:
    """The label is `name`, because Prometheus sets `job` itself."""
    named: dict[str, _Entry] = {}
    for job in jobs:  # A copied record would repeat a series, for which a collector drops the whole file.
        named.setdefault(job["name"], {**job, "restarts": len(job["restarts"])})
    states: list[_Sample] = [
        ({"name": name, "state": state}, job["state"] == state)
        for name, job in named.items()
        for state in _STATES
    ]
    lines = list(_family("job_state", "1 for the state that the job is in.", states))
    for metric, key, text in _OF_JOBS:
        lines += _family(f"job_{metric}", text, [({"name": name}, job[key]) for name, job in named.items()])
    for metric, key, text in _OF_RANKS:
        samples: list[_Sample] = [
            ({"name": name, "rank": rank["rank"], "pid": rank["pid"]}, rank[key])
            for name, job in named.items()
            for rank in job["ranks"]
        ]
        lines += _family(f"rank_{metric}", text, samples)
    return "".join(f"{line}\n" for line in lines)


def _family(metric: str, text: str, samples: list[_Sample]) -> Iterator[str]:
    yield f"# HELP slabwatch_{metric} {text}"
    yield f"# TYPE slabwatch_{metric} {'counter' if metric.endswith('_total') else 'gauge'}"
    for labels, value in samples:
        if value is not None:
            pairs = ",".join(f'{key}="{_escaped(each)}"' for key, each in labels.items() if each is not None)
            yield f"slabwatch_{metric}{{{pairs}}} {+value}"


def _escaped(value: object) -> str:
    text = str(value).encode(errors="backslashreplace").decode()
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
