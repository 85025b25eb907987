"""Batches under `concurrency`, where samples share the global generators and each has its own rng()."""

from typing import Any

from slabloader.loader.fetch.concurrent import ConcurrentSource, Flight
from slabloader.loader.fetch.fetcher import Place, RetryPlan
from slabloader.loader.fetch.seeded_fetcher import SeededFetcher
from slabloader.loader.progress import Once
from slabloader.loader.sampling.randomness import GLOBALS, Snapshot, differing
from slabloader.loader.sampling.seeds import current_sample, derive, samples_in_flight

_SHARED = (
    "With concurrency={}, samples drew from {}. Samples in flight share that generator, so those draws "
    "differ from run to run and after a resume. For augmentations, use slabloader.rng() in __getitem__."
)


class ConcurrentFetcher(SeededFetcher):
    """After a worker's death, a batch is loaded one sample at a time, so that the next death names one."""

    source: ConcurrentSource
    started: list[Flight] | None = None  # the samples of the next fetch(), if start() has begun them
    _flights: list[Flight] | None = None
    _watched: Snapshot | None = None
    _has_warned = False

    def start(self, indices: Any, place: Place) -> list[Flight]:
        rows = indices if self._config.batched else [indices]
        return self.source.start(
            rows, samples_in_flight(derive(place.key, "sample"), place.position, len(rows))
        )

    def _fetch_rows(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        if self._gather is not None:
            return super()._fetch_rows(number, indices, retry)
        self._seed("shared")
        self._watched = None if self._has_warned else self.generators.snapshot()
        outer, started, self.started = self._flights, self.started, None
        flights = self._flights = started or (None if retry else self.start(indices, self.place))
        try:
            return super()._fetch_rows(number, indices, retry)
        finally:
            self._flights, self.source.due = outer, None
            for flight in flights or ():
                flight.cancel()
            self._check_generators()

    def _before_sample(self, row: int) -> None:
        if self._flights is not None and self._replaced_row is None:
            self.source.due = self._flights[row]
        else:
            row = row if self._replaced_row is None else self._replaced_row
            (sample,) = samples_in_flight(derive(self._key, "sample"), self.place.position + row, 1)
            current_sample.set(sample)

    def _seed(self, step: str) -> None:
        self._check_generators()
        super()._seed(step)

    def _check_generators(self) -> None:
        before, self._watched = self._watched, None
        if before is not None and (moved := differing(before, self.generators.snapshot())):
            name, self._has_warned = next(iter(moved)), True
            what = f"the global generator of {name}" if name in GLOBALS else name
            self.found().warnings.append(Once(_SHARED.format(self._config.concurrency, what)))
