"""`slabwatch status` shows what job/snapshot.py finds, as a table, as JSON or as metrics."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from slabwatch import command
from slabwatch.cli.prometheus import exposition
from slabwatch.errors import CommandError, printable
from slabwatch.job import records
from slabwatch.job.snapshot import snapshot
from slabwatch.units import format_size, format_time

if TYPE_CHECKING:
    from rich.console import RenderableType

_REFRESH_S = 1.0
_COLUMNS = ("JOB", "PID", "STATE", "BEAT", "MEMORY", "RESTARTS", "SAMPLES/S", "WAIT")
_COLOURS = {"running": "green", "busy": "green", "failed": "red", "hung": "red", "lost": "red"}

_Entry = dict[str, Any]


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="only this job")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print a list of jobs as JSON")
    forms.add_argument("--prometheus", action="store_true", help="print metrics for a textfile collector")
    parser.add_argument("--watch", action="store_true", help="refresh every second, until Ctrl-C")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.prometheus and arguments.watch:
        raise CommandError(
            "--prometheus prints one set of metrics. Leave --watch out, and run it from a timer."
        )
    complaints: set[str] = set()
    with _display(arguments) as show:
        show(_jobs(arguments.name, complaints))
        with contextlib.suppress(KeyboardInterrupt):
            while arguments.watch:
                time.sleep(_REFRESH_S)
                show(_jobs(arguments.name, complaints))
    return 0


def _jobs(name: str | None, complaints: set[str]) -> list[_Entry]:
    if name is not None:
        return [snapshot(records.load(name))]
    jobs = []
    for each in records.names():
        try:
            jobs.append(snapshot(records.load(each)))
        except (CommandError, OSError) as error:  # One bad record must not hide the others.
            if each not in complaints:
                complaints.add(each)
                print(f"slabwatch: {printable(str(error))}", file=sys.stderr)
    return sorted(jobs, key=lambda job: (job["state"] in records.ENDED, -job["started"]))


@contextlib.contextmanager
def _display(arguments: argparse.Namespace) -> Iterator[Callable[[list[_Entry]], None]]:
    if arguments.json:
        yield lambda jobs: print(json.dumps(jobs, indent=None if arguments.watch else 2), flush=True)
        return
    if arguments.prometheus:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # The format demands it, whatever the locale.
        yield lambda jobs: print(exposition(jobs), end="")
        return
    from rich.live import Live

    console = command.console()
    if arguments.watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda jobs: live.update(_page(jobs), refresh=True)
    else:
        yield lambda jobs: console.print(_page(jobs))


def _page(jobs: list[_Entry]) -> RenderableType:
    """Cells are Text, never str, which rich would read as markup."""
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    if not jobs:
        return Text("No jobs. Start one with: slabwatch run -- COMMAND")
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column(_COLUMNS[0], overflow="fold")  # It gives way on a narrow terminal.
    for title in _COLUMNS[1:]:
        table.add_column(title, justify="left" if title == "STATE" else "right", no_wrap=True)
    notes = []
    for job in jobs:
        for label, entry in _rows(job):
            texts = [Text(printable(cell)) for cell in (label, *_cells(entry))]
            texts[_COLUMNS.index("STATE")].stylize(_COLOURS.get(entry["state"], ""))
            table.add_row(*texts)
        notes += ["", *_notes(job)]
    return Group(table, *(Text(printable(note)) for note in notes))


def _rows(job: _Entry) -> Iterator[tuple[str, _Entry]]:
    yield (
        job["name"],
        {**job, "pid": job["job_pid"], "restarts": f"{len(job['restarts'])}/{job['max_restarts']}"},
    )
    for rank in job["ranks"]:
        yield f"  {_rank_label(rank)}", rank
        several = any(worker["loader"] for worker in rank["workers"])
        for worker in rank["workers"]:
            loader = f"{worker['loader']}." if several else ""
            yield f"    worker {loader}{worker['worker']}", worker


def _rank_label(rank: _Entry) -> str:
    return "process" if rank["rank"] is None else f"rank {rank['rank']}"


def _cells(entry: _Entry) -> list[str]:
    formats: dict[str, Callable[[Any], str]] = {
        "pid": str,
        "state": str,
        "last_beat_s": format_time,
        "memory_bytes": format_size,
        "restarts": str,
        "samples_per_s": lambda rate: f"{rate:,.{0 if rate >= 100 else 1}f}",
        "wait_share": lambda share: f"{share:.0%}",
    }
    return ["-" if entry.get(key) is None else show(entry[key]) for key, show in formats.items()]


def _notes(job: _Entry) -> Iterator[str]:
    """The reasons, which are too long for a column."""
    words = shlex.join(job["command"])
    yield f"{job['name']}: {words if len(words) <= 200 else words[:197] + '...'}"
    if job["ended"] is not None:
        ago, lasted = (
            format_time(max(s, 0)) for s in (time.time() - job["ended"], job["ended"] - job["started"])
        )
        yield f"  ended {ago} ago after {lasted}: {job['outcome']}"
    elif job["outcome"]:
        yield f"  {job['outcome']}"
    if job["heartbeat_timeout_s"] is not None:
        auto = " (auto)" if job["heartbeat_timeout_auto"] else ""
        yield f"  heartbeat timeout: {format_time(job['heartbeat_timeout_s'])}{auto}"
    if job["step"] is not None:
        yield f"  step: {job['step']}"
    if job["unequal_batches"]:
        yield f"  {job['unequal_batches']}"
    for number, restart in list(enumerate(job["restarts"], start=1))[-3:]:
        yield f"  restart {number}: {restart['reason']}"
    for rank in job["ranks"]:
        if rank["restart_reason"]:
            yield f"  {_rank_label(rank)}: {rank['restart_reason']}"
    yield from (f"  {key}: {job[key]}" for key in ("output", "stacks") if job[key])
