"""For a machine that lacks the package: the one function that the checks reach."""

import re
import types
from pathlib import Path


def virtual_memory() -> types.SimpleNamespace:
    (kibibytes,) = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    return types.SimpleNamespace(available=int(kibibytes) << 10)
