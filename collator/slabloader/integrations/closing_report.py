"""What `slabloader run` prints when a process ends."""

import collections
import os

from slabloader.integrations.registry import Record
from slabloader.loader.hooks import Machine, Stats, advise
from slabwatch.errors import printable
from slabwatch.units import format_time

_MOST_SHOWN = 10
_KEEPS_UP = 0.05  # the share of waiting below which no change is worth making
_TOO_SHORT_S = 0.1  # of waiting in all


def closing_report(records: list[Record]) -> str:
    """Loaders that one line made alike, as a script may in every epoch, are summed into one entry."""
    groups = collections.defaultdict(list)
    for record in records:
        how = record.reason, record.stats.setup, *record.stats.steps
        groups[record.source, record.loader, record.dataset, how].append(record)
    by_waiting = sorted(groups, key=lambda key: -sum(each.stats.wait_s for each in groups[key]))
    shown, machine = set(by_waiting[:_MOST_SHOWN]), Machine.here()
    lines = [line for key, group in groups.items() if key in shown for line in _entry(group, machine)]
    if hidden := len(groups) - len(shown):
        lines.append(f"{hidden} more waited less. --report FILE lists them all.")
    rank = next((record.rank for record in records if record.rank is not None), None)
    prefix = "slabloader: " if rank is None else f"slabloader: [rank {rank}] "
    return "".join(f"{prefix}{printable(line)}\n" for line in lines)


def _entry(group: list[Record], machine: Machine) -> list[str]:
    first, stats = group[0], Stats()
    for record in group:
        stats.add(record.stats)
    figures = stats.as_dict(0, False, 0)
    times = f", made {len(group):,} times," if len(group) > 1 else ""
    where = "ran on slabs" if first.reason is None else f"stayed on torch, because {first.reason}"
    lines = [f"{short_source(first.source)}: {first.loader} of {first.dataset}{times} {where}."]
    lines += sorted({f"  {record.left_out}" for record in group if record.left_out})
    if not stats.batches:
        return [*lines, "  It gave no batch." if first.reason is None else "  Its waiting was not measured."]
    counts = {"batches": stats.batches, "workers replaced": stats.restarts, "bad samples": stats.bad_samples}
    listed = ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
    share, loop_s = figures["wait_share"], figures["loop_s"]
    lines.append(f"  Its loop spent {share:.0%} of {format_time(loop_s)} waiting for data ({listed}).")
    if share < _KEEPS_UP or share * loop_s < _TOO_SHORT_S:
        change = "None is needed, since loading costs next to no time."
    elif first.reason is not None:
        change = "Remove what keeps it on torch. Then its work can be measured too."
    else:
        change = next(iter(advise(stats, first.takes_options, machine)), "None stands out.")
    return [*lines, f"  Best change: {change}", *_fast_samples(stats.steps)]


def _fast_samples(steps: list[tuple[str, str | None]]) -> list[str]:
    """Steps that share a reason share a line."""
    by_reason = collections.defaultdict[str | None, dict[str, None]](dict)
    for name, reason in steps:
        by_reason[reason][name] = None
    return [
        f"  Not fast: {', '.join(names)}, because {reason}." if reason else f"  Fast: {', '.join(names)}."
        for reason, names in by_reason.items()
    ]


def short_source(source: str) -> str:
    try:
        return source.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:  # the working directory is gone
        return source
