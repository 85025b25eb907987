"""Which memory this process shares with others, as the kernel sees it."""

import mmap
import re
from pathlib import Path

import numpy as np

_SHARED = re.compile(rb"^(\w+)-(\w+) rw.s \S+ \S+ \S+ *(.*)$", re.MULTILINE)
_OURS_OR_A_DEVICE = re.compile(rb"/memfd:slab|/dev/(?!shm/|zero)")
_RESIDENT = re.compile(rb"^([0-9a-f]+)-[0-9a-f]+ .*?^Rss: +(\d+)", re.MULTILINE | re.DOTALL)
_PAGEMAP = "/proc/self/pagemap"
_MOST_PAGES = 1 << 18


def has_used_shared_memory() -> bool:
    """Whether it has touched writable shared memory that is not slabloader's. A fork begins with none.

    Where that cannot be told, it raises OSError.
    """
    spans = [
        (int(start, 16), int(end, 16))
        for start, end, name in _SHARED.findall(Path("/proc/self/maps").read_bytes())
        if not _OURS_OR_A_DEVICE.match(name)
    ]
    try:
        return any(_is_touched(start // mmap.PAGESIZE, end // mmap.PAGESIZE) for start, end in spans)
    except OSError:  # a sandbox without pagemap. The kernel takes far longer over smaps.
        found = _RESIDENT.findall(Path("/proc/self/smaps").read_bytes())
        resident = {int(start, 16): int(kilobytes) for start, kilobytes in found}
        return any(resident.get(start, 1) for start, _ in spans)


def _is_touched(first: int, end: int) -> bool:
    if end - first > _MOST_PAGES:
        return True
    with open(_PAGEMAP, "rb", buffering=0) as pages:
        pages.seek(8 * first)
        return bool((np.frombuffer(pages.read(8 * (end - first)), np.uint64) >> 63).any())
