"""The loop over samples, for platforms that have no compiled one. Nothing watches a heartbeat there."""

import time
from collections.abc import Callable
from typing import Any

from slabloader.loader.report.stats import Slowest


class PlainReader:
    def __init__(self, heartbeat: memoryview, timings: Slowest, none_is_bad: bool) -> None:
        self._timings, self._none_is_bad = timings, none_is_bad
        self._error: Exception | None = None
        self.fetch_s = 0.0
        self.before_sample: Callable[[int], None] | None = None  # It is given each sample's position.

    def take_error(self) -> Exception | None:
        """Returns the error at which read() stopped, or None if it stopped at a sample that is None."""
        error, self._error = self._error, None
        return error

    def work_on_batch(self, samples: int) -> None:
        """Announces a step that may take as long as this many samples."""

    def timed(self, load: Callable[[Any], Any], indices: Any) -> Any:
        """Calls `load(indices)`, and counts that as time spent fetching."""
        began = time.perf_counter()
        try:
            return load(indices)
        finally:
            self.fetch_s += time.perf_counter() - began

    def read(
        self, source: Any, indices: list[Any] | None, start: int, stop: int, sink: Any, offset: int = 0
    ) -> int:
        """Appends `source[index]` to `sink` for `indices[start:stop]`, or with no indices `next(source)`.

        Returns the position of the first sample that failed, or `stop`. The heartbeat shows `offset` more.
        """
        for at in range(start, stop):
            if self.before_sample is not None:
                self.before_sample(offset + at)
            began = time.perf_counter()
            try:
                sample = next(source) if indices is None else source[indices[at]]
            except Exception as error:
                self._error = error
                return at
            seconds = time.perf_counter() - began
            self.fetch_s += seconds
            if sample is None and self._none_is_bad:
                return at
            self._timings.note(at if indices is None else indices[at], seconds)
            sink.append(sample)
        return stop
