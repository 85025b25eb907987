"""The stacks of a whole job as text, with identical ones grouped."""

from __future__ import annotations

import re

from slabwatch import linux, stacks
from slabwatch.errors import printable

# From Python 3.14 on, the name of the thread follows, and each worker has another.
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x[0-9a-f]+(?: \[.*\])?", re.MULTILINE)
# pdb, and the debuggers built on it. One that only traces, after `continue`, has no such frame.
_PROMPT = re.compile(r'^  File ".*/pdb\.py", line \d+ in interaction$', re.MULTILINE)


def stacks_below(supervisor: int, with_arguments: bool = False) -> str:
    """Arguments can be secrets, so they are only for the job's owner."""
    pids = [pid for pid in linux.descendants(supervisor) if linux.start_time(pid) is not None]
    # The labels come first, because a stopped process runs in order to answer.
    labels = {pid: _label(pid, with_arguments) for pid in pids}
    groups: dict[str, list[int]] = {}
    for pid, stack in stacks.take(pids).items():
        threads = _THREAD.sub("Thread", stack).split("\n\n")
        groups.setdefault("\n\n".join(reversed(threads)), []).append(pid)  # The main thread goes first.
    sections = []
    # The odd one out is the likely culprit, so small groups come first.
    for stack, members in sorted(groups.items(), key=lambda group: (not group[0], len(group[1]))):
        count = "1 process" if len(members) == 1 else f"{len(members)} processes"
        heading = f"=== {count} with {'this' if stack else 'no Python'} stack"
        body = [printable(line) for line in stack.splitlines()]
        sections.append("\n".join([heading, *(labels[pid] for pid in members), *body]))
    return "\n\n".join(sections) or "The job has no processes just now."


def shows_debugger_prompt(text: str) -> bool:
    return bool(_PROMPT.search(text))


def _label(pid: int, with_arguments: bool) -> str:
    rank, state = linux.rank_of(pid), linux.state_of(pid)
    notes = [f"pid {pid}", *([] if rank is None else [f"rank {rank}"])]
    if state in ("T", "t", "D"):
        notes.append("waiting in the kernel" if state == "D" else "stopped")
    command = linux.command_line(pid) if with_arguments else linux.program_of(pid)
    return f"{', '.join(notes)}: {printable(command)[:160]}"
