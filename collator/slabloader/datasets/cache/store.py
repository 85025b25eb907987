"""The shared memory of one cache: a header, one slot for each sample, and then the entries.

A writer reserves a range, writes its entry there, and publishes it with one atomic swap of the slot. An entry
never changes or moves after that, so readers take no lock, and a writer's death only wastes its range. Claims
are kernel locks that save others from loading the same sample; nothing is wrong if they are ignored.
"""

import contextlib
import functools
import os
import struct
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabloader import messages
from slabloader.datasets.cache import codec, rendezvous
from slabloader.datasets.cache._shared import Words
from slabloader.datasets.cache.linux import MemoryFile
from slabloader.system.memory import available_memory
from slabloader.torch_internals import is_spawning

# The version covers this layout and the codec. It is in the file's name, so other versions never meet.
_VERSION = 5

# The header's words. Word 0 is the rendezvous's.
_LENGTH, _LIMIT, _SPARE, _USED, _COUNT, _SLOWEST_MS, _REFUSED, _DEPARTURES, _RANDOM, _SAID = range(1, 11)
# What is said only once, by whichever process meets it first. Each has a word, from _SAID on.
_NOTICES = ("full", "unstorable", "unreadable", "odd index", "stale", "rivals", "differ", "slow", "crowded")
_SLOTS = 32
NOTE = -1  # This entry is no sample. Its slot is the header's last word.

# A published slot holds the entry's offset above the size of its head.
# Lower values count fill()'s attempts.
_SIZE_BITS = 20
_LONG_HEAD = (1 << _SIZE_BITS) - 1  # The true size then stands before the rest.
_WORD = struct.Struct("=Q")
_MAX_BYTES = 1 << 43
_MAX_ATTEMPTS = 2  # A filler may have been killed for reasons that are not the sample's.
_GIVEN_UP = _MAX_ATTEMPTS + 1

_CHECK_MEMORY_EVERY = 8 << 20  # Asking costs as much as writing half a MiB.
_SHORTAGE_S = 1.0  # A shortage is believed for so long before we ask again.
_PATIENCE_S = (1.0, 30.0)  # A reader waits for twice the slowest load so far, within these bounds.

MISSING: Any = object()


def warn(text: str) -> None:
    messages.warn(f"SharedCache: {text}")


def name_of(identity: str) -> str:
    return f"slabcache{_VERSION}-{os.geteuid()}-{identity}"


class Store:
    """One process's handle. The memory lives until the last handle on the machine is dropped."""

    def __init__(self, file: MemoryFile, identity: str, max_bytes: int | None) -> None:
        self.file, self.identity, self.max_bytes = file, identity, max_bytes
        header = Words(file.map(8 * _SLOTS))
        self.length = header[_LENGTH]
        self._entries_at = self.table_bytes(self.length)
        self._table = file.map(self._entries_at)
        self.words = Words(self._table)
        self._short_until = 0.0
        self.limit = header[_LIMIT] if max_bytes is None else min(max_bytes, _MAX_BYTES)

    @staticmethod
    def table_bytes(length: int) -> int:
        return 8 * (_SLOTS + length)

    @classmethod
    def join(cls, identity: str, length: int, max_bytes: int | None) -> "Store":
        """Joins the store of that identity, or else makes it. Its maker decides the length."""
        name = name_of(identity)

        def build() -> MemoryFile:
            available, table_bytes = available_memory(), cls.table_bytes(length)
            if 8 * length > available // 4:
                raise MemoryError(f"the table for {length} samples would not fit in memory")
            file = MemoryFile.create(name)
            file.allocate(table_bytes)
            header = Words(file.map(8 * _SLOTS))
            header[_LENGTH] = length
            header[_LIMIT] = min(available // 2 if max_bytes is None else max_bytes, _MAX_BYTES)
            header[_SPARE] = available // (4 if max_bytes is None else 10)
            return file

        return cls(rendezvous.find_or_build(name, build), identity, max_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        if is_spawning():
            return Store, (self.file, self.identity, self.max_bytes)
        return Store.join, (self.identity, self.length, self.max_bytes)

    @property
    def count(self) -> int:
        return self.words[_COUNT]

    @property
    def used(self) -> int:
        return self.words[_USED]

    @property
    def has_refused(self) -> bool:
        return bool(self.words[_REFUSED])

    @property
    def is_full(self) -> bool:
        """One huge sample that was refused does not make it so."""
        return self.has_refused and (self.limit - self.used) * self.count < self.used

    def has_room(self, size: int) -> bool:
        return self.used + size <= self.limit and time.monotonic() >= self._short_until

    def stats(self) -> dict[str, int]:
        return {"cached": self.count, "bytes": self.used, "max_bytes": self.limit}

    def holds(self, index: int) -> bool:
        return self.words[_SLOTS + index] > _GIVEN_UP

    def get(self, index: int) -> Any:
        entry = self.entry(index)
        return MISSING if entry is None else codec.decode(entry[0], self.file.read_into, entry[1])

    def entry(self, index: int) -> tuple[bytes, int] | None:
        """The head, and the offset in `file` of what follows it."""
        slot = self.words[_SLOTS + index]
        if slot <= _GIVEN_UP:
            return None
        offset, size = slot >> _SIZE_BITS, slot & _LONG_HEAD
        if size == _LONG_HEAD:
            offset, size = offset + _WORD.size, _WORD.unpack(self.file.read(offset, _WORD.size))[0]
        return self.file.read(offset, size), offset + size

    def put(self, index: int, value: object) -> None:
        """Keeps it if there is room. It raises what pickling it raises."""
        if not self.holds(index) and (written := self.append(*codec.encode(value))) is not None:
            self.publish(index, written)

    def append(self, head: bytes, tail: list[memoryview]) -> int | None:
        """Writes an entry, and returns it for `publish`. None if there is no room."""
        parts: list[Any] = [_WORD.pack(len(head))] * (len(head) >= _LONG_HEAD) + [head, *tail]
        if (start := self._reserve(sum(map(len, parts)))) is not None:
            with contextlib.suppress(OSError):  # The kernel has no more to give.
                functools.reduce(self.file.write, parts, start)
                return start << _SIZE_BITS | min(len(head), _LONG_HEAD)
        self.words[_REFUSED] = 1
        return None

    def publish(self, index: int, written: int) -> bool:
        """False if the slot has an entry already."""
        is_first = self._set_unless_published(index, written)
        self.words.add(_COUNT, is_first and index != NOTE)
        return is_first

    def _reserve(self, size: int) -> int | None:
        while (used := self.used) + size <= self.limit:
            # The limit was right when the cache was made; other caches and the trainer have grown since.
            is_time_to_ask = used // _CHECK_MEMORY_EVERY != (used + size) // _CHECK_MEMORY_EVERY
            if is_time_to_ask and not self._machine_can_spare(size):
                break
            if self.words.replace(_USED, used, used + size):
                return self._entries_at + used
        return None

    def _machine_can_spare(self, size: int) -> bool:
        if time.monotonic() < self._short_until:
            return False
        spare = available_memory() - self.words[_SPARE]
        if spare < _CHECK_MEMORY_EVERY:
            self._short_until = time.monotonic() + _SHORTAGE_S
        return size <= spare

    def _set_unless_published(self, index: int, value: int) -> bool:
        while (slot := self.words[_SLOTS + index]) <= _GIVEN_UP:
            if self.words.replace(_SLOTS + index, slot, value):
                return True
        return False

    def claim(self, index: int, *, wait: bool) -> bool:
        """Whether to load the sample now; if so, `release` it after. Waiting on a stuck loader runs out."""
        if self.file.try_lock(index):
            return True
        least, most = _PATIENCE_S
        started = time.monotonic()
        while wait and not self.holds(index):
            waited = time.monotonic() - started
            if waited > min(max(least, 2 * self.words[_SLOWEST_MS] / 1000), most):
                return True
            time.sleep(min(1e-4 + waited / 8, 0.02))  # A blocking lock call has no timeout.
            if self.file.try_lock(index):
                return True
        return False

    def release(self, index: int) -> None:
        self.file.unlock(index)

    def note_load_time(self, seconds: float) -> None:
        self.words[_SLOWEST_MS] = max(self.words[_SLOWEST_MS], int(seconds * 1000))

    @property
    def departures(self) -> int:
        """How many workers have left for another store."""
        return self.words[_DEPARTURES]

    def note_departure(self) -> None:
        self.words.add(_DEPARTURES, 1)

    @property
    def random_sample(self) -> int | None:
        """The load of this sample was found to draw random numbers."""
        return self.words[_RANDOM] - 1 if self.words[_RANDOM] else None

    def note_random(self, index: int) -> None:
        self.words[_RANDOM] = index + 1

    def is_first_to_notice(self, notice: str) -> bool:
        return self.words.replace(_SAID + _NOTICES.index(notice), 0, 1)

    def warn_once(self, notice: str, text: str) -> None:
        if self.is_first_to_notice(notice):
            warn(text)

    # What fill() keeps in the slots of samples that are not cached. Ordinary reads ignore it.

    def begin_attempt(self, index: int) -> bool:
        slot = self.words[_SLOTS + index]
        return (
            slot < _GIVEN_UP and self.words.replace(_SLOTS + index, slot, slot + 1) and slot < _MAX_ATTEMPTS
        )

    def give_up(self, index: int) -> None:
        self._set_unless_published(index, _GIVEN_UP)

    def forget_failures(self) -> None:
        self.words[_RANDOM] = 0
        for index in self.failed():
            self.words.replace(_SLOTS + index, _GIVEN_UP, 0)

    def to_try(self, first: int = 0, step: int = 1) -> NDArray[np.intp]:
        return np.flatnonzero(self._slots()[first::step] < _GIVEN_UP) * step + first

    def in_hand(self) -> NDArray[np.intp]:
        return np.flatnonzero((self._slots() > 0) & (self._slots() < _GIVEN_UP))

    def failed(self) -> list[int]:
        return list(map(int, np.flatnonzero(self._slots() == _GIVEN_UP)))

    def _slots(self) -> NDArray[np.uint64]:
        return np.frombuffer(self._table, np.uint64)[_SLOTS:]
