"""A run's options, and the pieces of its Markdown."""

import dataclasses
import platform
import re
import statistics
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch

from slabloader.collate._views import kernel_name
from slabloader.system.cpus import usable_cpus


@dataclasses.dataclass(frozen=True)
class Options:
    workloads: list[str] | None
    contenders: list[str] | None
    rounds: int
    workers: int
    shrink: int
    photos: str | None

    def pick_workloads(self, names):
        return [name for name in names if self.workloads is None or name in self.workloads]

    def pick_contenders(self, names):
        return [name for name in names if self.contenders is None or name in self.contenders]

    def size(self, full):
        return max(1, full // self.shrink)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{usable_cpus()} cores of {model[1] if model else platform.machine()} ({kernel_name()}), "
        f"Python {platform.python_version()}, torch {torch.__version__}, NumPy {np.__version__}"
    )


def progress(text):
    print(text, file=sys.stderr, flush=True)


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def section(title, *parts):
    blocks = (part if part[0] in "|-" else textwrap.fill(part, 120) for part in parts if part)
    return "\n\n".join([f"## {title}", *blocks])


def ms(seconds):
    value = seconds * 1000
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 2}f}"


def spread(seconds):
    """The median in milliseconds, with the range."""
    middle = ms(statistics.median(seconds))
    return f"{middle} ({ms(min(seconds))}-{ms(max(seconds))})" if len(seconds) > 1 else middle


def times(ratio):
    return f"{ratio:.{2 if ratio < 2 else 1}f}x"
