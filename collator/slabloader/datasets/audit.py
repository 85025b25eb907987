"""What one dataset object has found out about a store, and how much more comparing it can afford.

It lies in the store, because workers end with their epoch and the next ones must not start over. The
workers update it without a lock: a lost update only repeats a comparison.
"""

import time

from slabloader.datasets.store import Notice, Store

_PAID_UNTIL, _SURVEYED_TAG, _SURVEYED_COUNT, _MISMATCH, _NOTICES = range(
    5
)  # the last is the first of several

# A token bucket. Comparing takes 1% of the time, after a first second or 64 times, whichever ends sooner.
_TIME_FACTOR = 100
_BURST_MS = 100_000
_LEAST_COST_MS = _BURST_MS // 64
_QUIET_MS = 30_000  # between routine checks


def _now_ms() -> int:
    return int(time.monotonic() * 1000)


class Audit:
    def __init__(self, store: Store) -> None:
        self._store, self._at = store, store.new_record()
        store.words[self._at + _PAID_UNTIL] = _now_ms()

    def can_afford(self) -> bool:
        return self._store.words[self._at + _PAID_UNTIL] < _now_ms() + _BURST_MS

    def is_check_due(self, is_urgent: bool) -> bool:
        return self._store.words[self._at + _PAID_UNTIL] + (0 if is_urgent else _QUIET_MS) < _now_ms()

    def charge(self, seconds: float) -> None:
        words, at = self._store.words, self._at + _PAID_UNTIL
        words[at] = max(words[at], _now_ms()) + max(_LEAST_COST_MS, int(seconds * 1000 * _TIME_FACTOR))

    def is_surveyed(self, tag: int) -> bool:
        return self._store.words[self._at + _SURVEYED_TAG] == tag

    def is_outgrown(self) -> bool:
        """Whether the store has doubled since the last survey, or has got its last samples."""
        store = self._store
        count, surveyed = store.count, store.words[self._at + _SURVEYED_COUNT]
        return count > surveyed and (count >= 2 * surveyed or count == store.length or store.is_full)

    def note_survey(self, tag: int, count: int) -> None:
        words = self._store.words
        words[self._at + _SURVEYED_TAG], words[self._at + _SURVEYED_COUNT] = tag, count

    def mismatch(self) -> int:
        """The index of a sample that one of the object's processes found to differ, or -1."""
        return self._store.words[self._at + _MISMATCH] - 1

    def note_mismatch(self, index: int) -> None:
        self._store.words[self._at + _MISMATCH] = index + 1

    def is_first_to_notice(self, notice: Notice) -> bool:
        return self._store.words.replace(self._at + _NOTICES + notice, 0, 1)
