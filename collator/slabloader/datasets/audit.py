"""A SharedCache loads some samples again, to notice a dataset that is not the one that was cached.

It compares the samples' data, so they need no `__eq__`, and it leaves the random generators as they were.

- When a dataset joins a key, is copied or has an attribute set, up to 64 samples are compared before any is
  used. That stops after a second, but not before 3 samples. After 8 harmless changes it is 3 samples, within
  1% of the time.
- When the cache has doubled or is complete, up to 16 samples that other datasets cached are compared.
- A worker compares one such sample every 1.5 s at most, and any sample after 30 s without a comparison. That
  finds changed files, and arrays that were written in place.

The 500 values nearest to the dataset are watched for changes. Each read looks at the nearest 40, and at the
others every 0.2 ms, so a read within that time of a change can still give the old sample. Outside a worker, a
short-lived fork does the comparing, so that a file that the dataset opens on first use stays unopened. If
that fork fails or is slow, the first read compares.

- Another dataset's sample under the key differs: `ValueError`, at every use from then on. The length and the
  class name must match too. A sample that depends on the rank counts as different.
- The dataset has changed: one warning, and it loads uncached until the change is undone. With another length
  and no key, it gets a new cache.
- The sample is random, holds the time or a process id, differs only by rounding, or no longer loads: one
  warning that the cache cannot tell, and the cached samples are used.

A difference in a few samples may be found late or never, so put a version in the key.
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
    """What one dataset object has found out about a store, and how much more comparing it can afford.

    It lies in the store, because workers end with their epoch and the next ones must not start over. The
    workers update it without a lock: a lost update only repeats a comparison.
    """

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
