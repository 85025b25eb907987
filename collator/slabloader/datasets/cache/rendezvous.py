"""How separately started processes agree on one memory file for a name, with no server and no lock.

Word 0 of each file is its standing. A process that finds no chosen file builds one, marks it a candidate, and
only then looks for rivals. So of any two candidates, at least one sees the other. It withdraws each rival
with an atomic swap, or finds it chosen and takes it. Last, it swaps its own from candidate to chosen, which
fails if a rival got there first. A process that dies or stops midway costs the others a second.

Rejected: a socket that hands out the descriptor needs a thread in a process that is running, and its name can
be taken by another user. The remaining hole: processes that cannot see each other in /proc do not meet.
"""

import time
from collections.abc import Callable, Iterator

from slabloader.datasets.cache._shared import Words
from slabloader.datasets.cache.linux import MemoryFile, open_memory_files

_BUILDING, _CANDIDATE, _CHOSEN, _WITHDRAWN = range(4)
_COURTESY_S = 1.0


def find_or_build(name: str, build: Callable[[], MemoryFile]) -> MemoryFile:
    """`build` makes a whole file of that name. Its first word is allocated, zero, and left to this module."""
    while True:
        for file, standing in _contenders(name):
            if standing[0] == _CHOSEN:
                return file
        ours = build()
        our_standing = Words(ours.map(8))
        our_standing[0] = _CANDIDATE
        our_number = ours.stat().st_ino
        for rival, standing in _contenders(name):
            if rival.stat().st_ino == our_number:
                continue
            if rival.stat().st_ino < our_number:  # Were both to withdraw the other, neither might ever win.
                deadline = time.monotonic() + _COURTESY_S
                while standing[0] == _CANDIDATE and time.monotonic() < deadline:
                    time.sleep(0.002)
            if not standing.replace(0, _CANDIDATE, _WITHDRAWN) and standing[0] == _CHOSEN:
                return rival
        if our_standing.replace(0, _CANDIDATE, _CHOSEN):
            return ours


def _contenders(name: str) -> Iterator[tuple[MemoryFile, Words]]:
    for file in open_memory_files(name):
        if any(file.read(0, 8)):  # It is past _BUILDING, so the word exists and may be mapped.
            yield file, Words(file.map(8))
