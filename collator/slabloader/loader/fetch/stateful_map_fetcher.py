"""A map-style dataset that has a state_dict. Each worker has its own, and the batches since it was taken."""

import contextlib
from typing import Any

from slabloader.loader.fetch.fetcher import RetryPlan
from slabloader.loader.fetch.map_fetcher import MapFetcher
from slabloader.loader.progress import Cursor, DatasetSnapshot, Once, WorkerState
from slabloader.loader.sampling.index_sources import plain_indices

_MOST_REPLAYED = 64  # batches, whose indices travel with each reply
_LARGE_STATE = 32 << 20
_STATE_IS_LARGE = (
    f"The dataset's state_dict() is over {_LARGE_STATE >> 20} MiB. It is copied again and again, so that a "
    "new worker or a resume can go on from it, and that is slow. Leave the data out of it. If loading never "
    "changes the dataset, set state_dict = None in its class."
)


class StatefulMapFetcher(MapFetcher):
    cursor: Cursor

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.cursor = Cursor(since=())

    def fetch(self, number: int, indices: Any, retry: RetryPlan | None = None) -> Any:
        plain = plain_indices(indices) if retry is None else None  # a sample that killed must not be replayed
        batch = super().fetch(number, indices, retry)
        since = self.cursor.since or ()
        is_full = len(since) >= _MOST_REPLAYED and self._config.snapshot_every_n_steps is None
        self.cursor = self.cursor._replace(since=(*since, (number, plain)))
        if (must := plain is None or is_full or self.cursor.latest is None) or self.dataset_state.is_due():
            self.take_snapshot(must)
        return batch

    def take_snapshot(self, at_any_cost: bool = True) -> None:
        if (state := self.dataset_state.take(at_any_cost)) is not None:
            if len(state) > _LARGE_STATE:
                self.found().warnings.append(Once(_STATE_IS_LARGE))
            self.generators.note_batch()
            random = self.generators.snapshot() if self._config.workers else {}
            self.cursor = Cursor(latest=DatasetSnapshot(state, 0, None, random), since=())
        elif not self.dataset_state.is_kept():
            self.cursor = Cursor(since=())

    def _restore_dataset(self, saved: WorkerState) -> None:
        if (latest := saved.cursor.latest) is not None:
            self.dataset_state.keeping_a_later_epoch(lambda: self.dataset_state.load(latest.state))
            self.generators.restore(latest.random)
            for number, indices in saved.cursor.since or ():
                with contextlib.suppress(Exception):
                    super().fetch(number, indices)
            self.cursor = saved.cursor
