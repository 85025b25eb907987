"""A map-style dataset that has a state_dict. Each worker has its own, and the batches since it was taken.

A replacement proves itself by the checksum of the last of those batches. If there is none yet, it goes from
the snapshot before.
"""

from typing import Any

import slabwatch
from slabloader.errors import WorkerError, is_from_a_handler
from slabloader.introspect.checksum import evidence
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
_UNCONFIRMED = (
    "A new worker could not show that it goes on where the old one stopped: {}. Put all that loading changes "
    'into the dataset\'s state_dict(). To take a new worker on trust, pass on_worker_death="replace".'
)


class StatefulMapFetcher(MapFetcher):
    cursor: Cursor
    _refusal: str | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.cursor = Cursor(since=())
        self._keeps_evidence = bool(self._config.workers) and self._config.on_worker_death == "verify"

    def fetch(self, number: int, indices: Any, retry: RetryPlan | None = None) -> Any:
        plain = plain_indices(indices) if retry is None else None  # a sample that killed must not be replayed
        is_first = self.cursor.latest is None
        if is_first and self._keeps_evidence:
            self.take_snapshot()
        try:
            batch = super().fetch(number, indices, retry)
        except Exception as error:
            if not is_from_a_handler(error):  # The samples before the bad one have moved the state.
                self._note(number, plain, 0, is_first)
            raise
        if self._config.on_error == "replace" and self.diagnostics is not None and self.diagnostics.bad:
            plain = None  # Another process may choose other spares.
        self._note(number, plain, self._evidence(batch), is_first)
        return batch

    def _evidence(self, batch: Any) -> int | None:
        return evidence(batch) if self._keeps_evidence and self.samples else 0

    def _note(self, number: int, indices: Any, crc: int | None, is_first: bool) -> None:
        since = (*(self.cursor.since or ()), (number, indices))
        is_full = len(since) > _MOST_REPLAYED and not self._config.snapshot_every_n_steps
        self.cursor = Cursor(checksum=crc, latest=self.cursor.latest, since=since)
        if (must := indices is None or is_full or is_first) or self.dataset_state.is_due():
            self.take_snapshot(must)

    def take_snapshot(self, at_any_cost: bool = True) -> None:
        if (state := self.dataset_state.take(at_any_cost)) is not None:
            if len(state) > _LARGE_STATE:
                self.found().warnings.append(Once(_STATE_IS_LARGE))
            self.generators.note_batch()
            random, cursor = self.generators.snapshot() if self._config.workers else {}, self.cursor
            self.cursor = Cursor(latest=DatasetSnapshot(state, 0, None, random), since=())
            if self._keeps_evidence and cursor.since and cursor.since[-1][1] is not None:
                self.cursor = self.cursor._replace(
                    checksum=cursor.checksum, earlier=cursor.latest, between=cursor.since
                )
        elif not self.dataset_state.is_kept():
            self.cursor = Cursor(since=(), failure=self.dataset_state.failure)

    def _restore_dataset(self, saved: WorkerState) -> None:
        cursor, must_prove = saved.cursor, self.is_replacement and self._keeps_evidence
        origin, batches, crc = cursor.latest, cursor.since or (), None
        if must_prove and cursor.between:
            origin, batches = cursor.earlier, cursor.between
        if origin is not None and self._refusal is None:
            self.dataset_state.keeping_a_later_epoch(lambda: self.dataset_state.load(origin.state))
            self.generators.restore(origin.random)
            for number, indices in batches:
                crc = self._load_again(number, indices)
                slabwatch.heartbeat()
            self.cursor = cursor
        if must_prove and cursor.failure is not None:
            self._refusal = f"the dataset's state_dict() had failed with {cursor.failure}"
        elif must_prove and batches and cursor.checksum is None:
            self._refusal = "nothing in the dataset's batches can be compared"
        elif must_prove and batches and cursor.checksum not in (0, crc):
            self._refusal = "from the dataset's state, the last batch came out differently"
        if self._refusal is not None:
            self._doing = "taking over the dataset's state"
            raise WorkerError(_UNCONFIRMED.format(self._refusal))
        self.is_replacement = False

    def _load_again(self, number: int, indices: Any) -> int | None:
        try:
            return self._evidence(super().fetch(number, indices))
        except Exception as error:  # The program has had this error.
            if is_from_a_handler(error):
                raise
            return 0
