"""What `slabloader run` prints when a process ends."""

import collections
import os
from collections.abc import Callable
from typing import Any

from slabloader.integrations.registry import Record
from slabloader.integrations.source_lines import short_source
from slabloader.loader.hooks import Advice, Machine, Stats, advise
from slabwatch.errors import printable
from slabwatch.units import format_time

_MOST_SHOWN, _MOST_PARTS, _BAR = 10, 12, 20
_KEEPS_UP = 0.05  # the share of waiting below which no change is worth making
_TOO_SHORT_S = 0.1  # of waiting in all


Command = Callable[
    [dict[str, Any], str | None], str
]  # It takes flags, and the one loader that is to get them.


def closing_report(records: list[Record], command: Command | None = None, chosen: str | None = None) -> str:
    """Loaders that one line made alike, as a script may in every epoch, are summed into one entry."""
    groups = collections.defaultdict(list)
    for record in records:
        how = record.reason, record.stats.setup, *record.stats.steps[:1]
        groups[record.name, record.loader, record.dataset, how].append(record)
    by_waiting = sorted(groups, key=lambda key: -sum(each.stats.wait_s for each in groups[key]))
    shown, machine, lines = set(by_waiting[:_MOST_SHOWN]), Machine.here(), list[str]()
    totals = {key: _total(groups[key]) for key in groups if key in shown}
    changes = {key: _best_change(groups[key], totals[key], machine) for key in totals}
    # One command can give only one loader flags of its own.
    is_for_one = len(groups) > 1 and sum(bool(change.flags) for change in changes.values()) == 1
    for key, change in changes.items():
        line = command(change.flags, key[0] if is_for_one else None) if command and change.flags else None
        lines += _entry(groups[key], totals[key], change, line)
    if hidden := len(groups) - len(shown):
        lines.append(f"{hidden} more waited less. --report FILE lists them all.")
    if chosen is not None and not any(record.is_named(chosen) for record in records):
        lines.append(f"No loader is named {chosen}, so the options had no effect. The names are above.")
    rank = next((record.rank for record in records if record.rank is not None), None)
    prefix = "slabloader: " if rank is None else f"slabloader: [rank {rank}] "
    return "".join(f"{prefix}{printable(line)}\n" for line in lines)


def _total(group: list[Record]) -> Stats:
    stats = Stats()
    for record in group:
        stats.add(record.stats)
    return stats


def _best_change(group: list[Record], stats: Stats, machine: Machine) -> Advice:
    wait_s = stats.wait_s + stats.iter_s
    if wait_s < max(_KEEPS_UP * (stats.loop_s + stats.iter_s), _TOO_SHORT_S):
        return Advice(0, "None is needed, since loading costs next to no time", "")
    if group[0].reason is not None:
        return Advice(0, "Remove what keeps it on torch", "Then its work can be measured too.")
    left_out = {name for record in group for name in record.left_out}
    left_out |= {"prefetch_next_epoch"} if "persistent_workers" in left_out else set()
    possible = (each for each in advise(stats, machine) if not each.flags.keys() & left_out)
    return next(possible, Advice(0, "None stands out", ""))


def _entry(group: list[Record], stats: Stats, change: Advice, command: str | None) -> list[str]:
    first = group[0]
    figures = stats.as_dict(0, False, 0)
    times = f", made {len(group):,} times," if len(group) > 1 else ""
    where = "ran on slabs" if first.reason is None else f"stayed on torch, because {first.reason}"
    lines = [f"{first.name}: {first.loader} of {first.dataset}{times} {where}."]
    for name, why in {name: why for record in group for name, why in record.left_out.items()}.items():
        lines.append(f"  --{name.replace('_', '-')} was left out, because {why}.")
    if not stats.batches:
        return [*lines, "  It gave no batch." if first.reason is None else "  Its waiting was not measured."]
    counts = {"batches": stats.batches, "workers replaced": stats.restarts, "bad samples": stats.bad_samples}
    listed = ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
    share, loop_s = figures["wait_share"], figures["loop_s"]
    lines.append(f"  Its loop spent {share:.0%} of {format_time(loop_s)} waiting for data ({listed}).")
    lines.append(f"  Best change: {short_source(change.text)}")
    lines += [f"    {command}"] if command else []
    return [*lines, *_fast_samples(stats.steps), *_profile(figures["profile"])]


def _profile(parts: list[dict[str, Any]]) -> list[str]:
    if not (total := sum(part["computing_s"] + part["waiting_s"] for part in parts)):
        return []
    rows = [(short_source(part["name"]), part["computing_s"], part["waiting_s"]) for part in parts]
    if len(rows) > _MOST_PARTS:
        rest = rows[_MOST_PARTS - 1 :]
        rows[_MOST_PARTS - 1 :] = [
            (f"{len(rest)} smaller parts", sum(it[1] for it in rest), sum(it[2] for it in rest))
        ]
    width = _BAR * os.isatty(2)
    gap = " " * (width and width + 1)
    lines = [f"  share  computing   waiting  {gap}where loading took its time"]
    for name, computing_s, waiting_s in rows:
        bar = "#" * round(width * computing_s / total) + "-" * round(width * waiting_s / total)
        bar = f"{bar[:width]:{width}} " if width else ""
        share = (computing_s + waiting_s) / total
        lines.append(f"  {share:>5.0%} {computing_s:>9.2f}s {waiting_s:>8.2f}s  {bar}{name}")
    return lines


def _fast_samples(steps: list[tuple[str, str | None]]) -> list[str]:
    """Steps that share a reason share a line."""
    by_reason = collections.defaultdict[str | None, dict[str, None]](dict)
    for name, reason in steps:
        by_reason[reason][name] = None
    return [
        f"  Not fast: {', '.join(names)}, because {reason}." if reason else f"  Fast: {', '.join(names)}."
        for reason, names in by_reason.items()
    ]
