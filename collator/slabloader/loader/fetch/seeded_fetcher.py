"""Batches of a map-style dataset under sample seeding: any process gives the same for the same place."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from slabloader.datasets.protocols import reads_batches
from slabloader.introspect.walk import AttributeWatch
from slabloader.known.gather import plan_gather
from slabloader.loader.config import Config
from slabloader.loader.fetch.fetcher import FatalSamples, RetryPlan
from slabloader.loader.fetch.map_fetcher import MapFetcher, spares_in_turn
from slabloader.loader.progress import Once
from slabloader.loader.sampling.seeds import SampleSeeder, Seeder, current_sample, derive, torch_seeds

_MOST_WATCHES = 32  # that bring no generator, as in a dataset that fills a cache
_MADE_LATE = (
    "The random generator {} was made in mid-epoch, so a few batches may have drawn from it before sample "
    "seeding found it. Their numbers depend on the workers, and may repeat. Make it in __init__, or use "
    "slabloader.rng()."
)


def can_fill_in_parts(config: Config) -> bool:
    """Anything else needs the whole batch in one process, or like a gather gains nothing."""
    is_ours = config.recipe.fn is None and config.recipe.pad is None and config.batch_transform is None
    return (
        config.batched and is_ours and not reads_batches(config.dataset) and not plan_gather(config.dataset)
    )


class SeededFetcher(MapFetcher):
    """`place` says where in which epoch the rows of the next fetch() lie."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.reader.before_sample = functools.partial(
            type(self)._before_sample, weakref.proxy(self)
        )  # no cycle
        self._seeders: dict[str, Seeder] = {}
        self._sample_seeder: SampleSeeder | None = None
        self._rows: Any = None  # the indices of the batch in hand, if they can be looked up by row
        self._key, self._is_new = -1, True
        self._is_unsearched = self._has_reported_late = False  # the first: since the batch before this
        self._watch: AttributeWatch | None = None
        self._watches_left = _MOST_WATCHES
        self._replaced_row: int | None = None  # the one for which a spare is being read

    def fetch(self, number: int, indices: Any, retry: RetryPlan | None = None) -> Any:
        if isinstance(indices, Iterator) and self._batched:
            indices = list(indices)
        if self._is_new:  # worker_init_fn may have made generators
            self.generators.search()
        held, diagnostics = self.generators.own, self.diagnostics
        batch = self._fetch_seeded(number, indices, retry)
        is_seen_at_once = self._look_for_generators()
        now, is_new, self._is_new = self.generators.own, self._is_new, False
        may_be_late, self._is_unsearched = self._is_unsearched and not is_seen_at_once, now is held
        if now is not held and any(now[name] is not held.get(name) for name in now):
            self._seeders, self._sample_seeder = {}, None
            # Many make their generator on first use in a process, and this batch got it unseeded.
            if is_new or now.keys() - held.keys():
                self.diagnostics, batch = diagnostics, None
                if may_be_late and not self._has_reported_late:
                    self._has_reported_late = True
                    self.found().warnings.append(Once(_MADE_LATE.format(min(now.keys() - held.keys()))))
                return self._fetch_seeded(number, indices, retry)
        return batch

    def _look_for_generators(self) -> bool:
        """True if it has searched because this batch changed an attribute."""
        generators, watch = self.generators, self._watch
        before = generators.own
        if has_changed := watch is not None and watch.has_changed():
            generators.search()
            self._watches_left -= generators.own.keys() == before.keys()
        else:
            generators.note_batch()
        if generators.own is not before:
            self._watch = AttributeWatch(generators.roots) if self._watches_left > 0 else None
        return has_changed

    def _fetch_seeded(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        if self.place.key != self._key:
            self._key, self._seeders, self._sample_seeder = self.place.key, {}, None
        rows = indices if self._batched else [indices]
        self._rows = rows if type(rows) in (list, memoryview) else None
        self._replaced_row = None
        if self._gather is not None:
            self._torch_seed = torch_seeds(derive(self._key, "sample"), self.place.position)
        if self._config.workers:
            return self._fetch_rows(number, indices, retry)
        of_trainer, outer = self.generators.snapshot(), current_sample.get()
        try:
            return self._fetch_rows(number, indices, retry)
        finally:
            self.generators.restore(of_trainer)
            current_sample.set(outer)

    def _fetch_rows(self, number: int, indices: Any, retry: RetryPlan | None) -> Any:
        return super().fetch(number, indices, retry)

    def _seed(self, step: str) -> None:
        if (seeder := self._seeders.get(step)) is None:
            seeder = self._seeders[step] = Seeder(derive(self._key, step), self.generators.own)
        seeder(self.place.position)

    def _before_sample(self, row: int) -> None:
        if (seeder := self._sample_seeder) is None:
            key, held = derive(self._key, "sample"), self.generators.own
            seeder = self._sample_seeder = SampleSeeder(key, held, self._config.dataset)
        if self._replaced_row is None:
            seeder(self.place.position + row, None if self._rows is None else self._rows[row])
        else:
            seeder(self.place.position + self._replaced_row, None)

    def _read_on(
        self, source: Any, number: int, rows: list[Any], sink: Any, fatal: FatalSamples, at: int
    ) -> list[Any] | None:
        if at < len(rows) and self.place.is_guess:  # what a bad sample gets is for its own epoch to say
            self.reader.take_error()
            return None
        return super()._read_on(source, number, rows, sink, fatal, at)

    def _candidates(self, number: int, row: int, count: int) -> Iterator[int]:
        return spares_in_turn(derive(self._key, "spare", self.place.position + row), count)

    def _read_spare(
        self, source: Any, spares: list[Any], spare: int, row: int, sink: Any, offset: int
    ) -> bool:
        self._replaced_row = row
        try:
            return super()._read_spare(source, spares, spare, row, sink, offset)
        finally:
            self._replaced_row = None

    def _get_items(self, indices: Any) -> Any:
        self._seed("getitems")
        return super()._get_items(indices)

    def _collate(self, samples: Any, labels: Any, count: int) -> Any:
        self._seed("collate")
        return super()._collate(samples, labels, count)

    def _transformed(self, batch: Any) -> Any:
        self._seed("transform")
        return super()._transformed(batch)
