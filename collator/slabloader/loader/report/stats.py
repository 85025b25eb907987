"""Where a loader's time goes, over its whole life."""

import collections
from typing import Any

from slabloader.collate.recipe import report_fallback

_KEPT = 10


class Slowest:
    """The slowest samples so far, as (index, seconds). Whoever reports them resets `changed`."""

    def __init__(self) -> None:
        self.samples: list[tuple[Any, float]] = []
        self.changed = False

    def note(self, index: Any, seconds: float) -> float:
        """Returns the time that a sample must exceed to be worth noting."""
        samples = self.samples
        if len(samples) < _KEPT or seconds > samples[-1][1]:
            name = index if type(index) in (int, str) else repr(index)[:200]  # the index itself may be large
            best = dict(samples)
            best[name] = max(seconds, best.get(name, 0.0))
            samples = self.samples = sorted(best.items(), key=lambda item: -item[1])[:_KEPT]
            self.changed = True
        return samples[-1][1] if len(samples) == _KEPT else 0.0

    def merge(self, samples: list[tuple[Any, float]]) -> None:
        for index, seconds in samples:
            self.note(index, seconds)


class Stats:
    def __init__(self) -> None:
        self.batches = self.samples = self.restarts = self.bad_samples = 0
        self.wait_s = self.busy_s = self.fetch_s = 0.0
        self.loop_s = 0.0  # from each epoch's first next() to its latest batch
        self.slowest = Slowest()
        self._fallbacks: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def note_fallbacks(self, fallbacks: list[tuple[str, str]]) -> None:
        for field, reason in fallbacks:
            if not self._fallbacks[field][reason]:
                report_fallback(field, reason)
            self._fallbacks[field][reason] += 1

    def as_dict(self, pool_bytes: int, pinned: bool, workers: int) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "samples": self.samples,
            "wait_s": self.wait_s,
            "wait_share": self.wait_s / self.loop_s if self.loop_s else 0.0,
            "workers": workers,
            "fetch_s": self.fetch_s,
            "collate_s": max(self.busy_s - self.fetch_s, 0.0),
            "pool_bytes": pool_bytes,
            "pinned": pinned,
            "restarts": self.restarts,
            "bad_samples": self.bad_samples,
            "fallbacks": {field: dict(reasons) for field, reasons in self._fallbacks.items()},
            "slowest_samples": list(self.slowest.samples),
        }
