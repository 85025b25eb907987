"""Which memory this process shares with others, as the kernel sees it."""

import mmap
import re

import numpy as np

_SHARED = re.compile(rb"^(\w+)-(\w+) rw.s \S+ \S+ \S+ *(.*)$", re.MULTILINE)
_OURS_OR_A_DEVICE = re.compile(rb"/memfd:slab|/dev/(?!shm/|zero)")
_MOST_PAGES = 1 << 18


def has_used_shared_memory() -> bool:
    """Whether it has touched writable shared memory that is not slabloader's. A fork begins with none.

    Where that cannot be told, it raises OSError.
    """
    with open("/proc/self/maps", "rb") as maps:
        found = _SHARED.findall(maps.read())
    return any(
        _is_touched(int(start, 16) // mmap.PAGESIZE, int(end, 16) // mmap.PAGESIZE)
        for start, end, name in found
        if not _OURS_OR_A_DEVICE.match(name)
    )


def _is_touched(first: int, end: int) -> bool:
    if end - first > _MOST_PAGES:
        return True
    with open("/proc/self/pagemap", "rb", buffering=0) as pages:
        pages.seek(8 * first)
        return bool((np.frombuffer(pages.read(8 * (end - first)), np.uint64) >> 63).any())
