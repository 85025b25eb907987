"""What `slabloader run` prints when a process ends."""

from slabloader.integrations.registry import Record


def closing_report(records: list[Record]) -> str:
    lines = []
    for record in records:
        stats = record.statistics()
        where = "on slabs" if record.reason is None else f"on torch, because {record.reason}"
        lines.append(
            f"slabloader: {record.source} {record.loader}: {where}, {stats['wait_share']:.0%} waiting\n"
        )
    return "".join(lines)
