"""Counts the batches of each pass over a loader, so that the counts of a job's ranks can be compared.

Ranks are a batch or so apart at any moment, so a difference alone says nothing. It does when one rank's data
has ended, and another has had more in the same pass. A pass is known by the kind of its loader, by which
loader of that kind it is, and by its number. A loader that only one rank has is then usually of its own kind.
"""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
import zlib
from collections.abc import Iterable, Iterator

from slabwatch.heartbeat_table import PASSES, RANK

_NAMED_RANKS = 8

_loaders_of_kind: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
# The key is the loader's id, since it may be unhashable.
_passes: dict[int, tuple[weakref.ref[object], str, Iterator[int]]] = {}
_holders: dict[int, weakref.ref[Tally]] = {}
_places = itertools.cycle(PASSES)


class Tally:
    """Holds its place in the row until its data ends or it is dropped."""

    def __init__(self, row: memoryview, place: int, key: int) -> None:
        self.row: memoryview | None = row
        self.count = place + 1
        row[place], row[self.count] = 0, 0  # The old count must never be seen under the new key.
        row[place] = key

    def end(self) -> None:
        if self.row is not None:
            self.row[self.count] |= 1
            self.row = None


def new_tally(row: memoryview, loader: object) -> Tally | None:
    """None if every place is taken by a pass that is still open."""
    if id(loader) not in _passes:
        parts = [loader, *(vars(loader).get(name) for name in ("dataset", "sampler"))]
        kind = " ".join(type(part).__name__ for part in parts)
        # The callback is all C: a Ctrl-C that lands in a Python one is swallowed.
        reference = weakref.ref(loader, functools.partial(_passes.pop, id(loader)))
        _passes[id(loader)] = reference, f"{kind} {next(_loaders_of_kind[kind])}", itertools.count()
    _, name, numbers = _passes[id(loader)]
    key = zlib.crc32(name.encode()) << 30 | next(numbers) % (1 << 29) + 1
    for place in itertools.islice(_places, len(PASSES)):
        holder = _holders[place]() if place in _holders else None
        if holder is None or holder.row is not row:
            _holders[place] = weakref.ref(tally := Tally(row, place, key))
            return tally
    return None


def describe_unequal(rows: Iterable[memoryview]) -> str | None:
    passes: dict[int, dict[int, int]] = collections.defaultdict(dict)
    for row in (each.tolist() for each in rows):
        for place in PASSES if row[RANK] >= 0 else ():
            if row[place]:
                passes[row[place]][row[RANK]] = row[place + 1]
    unequal = [
        counts
        for counts in passes.values()
        if any(count & 1 and count // 2 < max(counts.values()) // 2 for count in counts.values())
    ]
    if not unequal:
        return None
    # A pass that some rank is still in is the one that the job is stuck on.
    counts = min(unequal, key=lambda counts: all(count & 1 for count in counts.values()))
    ranks: dict[int, list[int]] = collections.defaultdict(list)
    for rank in sorted(counts):
        ranks[counts[rank]].append(rank)
    parts = (
        f"{_names(ranks[count])} had {count // 2}{'' if count & 1 else ' so far'}" for count in sorted(ranks)
    )
    return f"the ranks had unequal numbers of batches: {'; '.join(parts)}"


def _names(ranks: list[int]) -> str:
    more = " and more" if ranks[_NAMED_RANKS:] else ""
    return f"rank{'s' if ranks[1:] else ''} {', '.join(map(str, ranks[:_NAMED_RANKS]))}{more}"
