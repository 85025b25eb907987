"""A supervised worker under sample seeding: it claims jobs from the table, and answers on its channel.

The channel also brings it each BeginEpoch, an empty message when there is work again, and DISMISSED.
"""

import collections
import contextlib
import dataclasses
import pickle
from typing import Any

from slabloader.loader.execution.process.parts import freeze_outline
from slabloader.loader.execution.process.protocol import Request, decode_indices
from slabloader.loader.execution.process.worker import ProcessWorker, WorkerMain
from slabloader.loader.execution.worker import BeginEpoch
from slabloader.loader.fetch import heartbeat
from slabloader.loader.fetch.concurrent import Flight
from slabloader.loader.fetch.map_fetcher import MapFetcher
from slabloader.loader.progress import Outcome
from slabloader.loader.sampling.seeds import Place
from slabloader.slabs._field import SMALL_BYTES
from slabloader.slabs._loans import borrow
from slabloader.slabs.transport import pack
from slabwatch.workers import WorkerContext

WAKE_UP, DISMISSED = b"", b"dismissed"
_UNJOINABLE = None, (), None  # This is a PartReply.


@dataclasses.dataclass
class _Claim:
    priority: int
    job: Request
    started: list[Flight] | None = None  # These are its samples, if they are in flight already.


class QueueWorker(ProcessWorker):
    """Under `concurrency` it claims further jobs while it waits for the last samples of one."""

    _fetcher: MapFetcher

    def __init__(self, main: WorkerMain, context: WorkerContext) -> None:
        assert main.table is not None
        self._table, self._epoch, self._is_dismissed = main.table, 0, False
        self._claims: collections.deque[_Claim] = collections.deque()  # The first is in hand.
        super().__init__(main, context)

    def _is_needed(self) -> bool:
        return self._is_proving or any(self._table.is_needed(claim.priority) for claim in self._claims)

    def serve(self) -> bool:
        while not (self._heartbeat[heartbeat.STOP] or self._channel.ended or self._retiring):
            if self._listen(wait=not self._epoch):  # A Proof comes before the first BeginEpoch.
                continue
            if self._claims or self._claim():
                self._run(self._claims[0])
                self._claims.popleft()
            elif self._is_dismissed:
                break
            elif self._table.rest(self._index):
                self._listen(wait=True)
        return self._is_dismissed or self._retiring is not None

    def _claim(self) -> bool:
        if self._is_dismissed or (claimed := self._table.claim(self._index)) is None:
            return False
        self._claims.append(_Claim(claimed[0], tuple.__new__(Request, pickle.loads(claimed[1]))))
        return True

    def _claim_ahead(self) -> bool:
        """A job that is tried again runs alone."""
        claims = self._claims
        ahead = sum(len(claim.started or ()) for claim in claims) - len(claims[0].started or ())
        may_go_on = claims[0].job.retry is None and (len(claims) == 1 or claims[-1].started is not None)
        if may_go_on and ahead < 2 * self._config.concurrency and self._claim() and not claims[-1].job.retry:
            with contextlib.suppress(Exception):  # It comes again in the job's turn, and is reported then.
                job = claims[-1].job
                claims[-1].started = self._fetcher.start(decode_indices(job.indices), Place._make(job.place))
                return True
        return False

    def _listen(self, wait: bool) -> bool:
        if (frame := self._channel.receive(wait)) == DISMISSED:
            self._is_dismissed = True
        elif frame:
            message = pickle.loads(frame)
            self._obey(message)
            if type(message) is BeginEpoch:
                self._epoch = message.serial
        return frame is not None

    def _run(self, claim: _Claim) -> None:
        job = claim.job
        while self._epoch < job.epoch:
            if not self._listen(wait=True):
                return
        self._fetcher.windows = None
        if job.part is not None:
            start, rows, loans = job.part
            self._fetcher.windows = [loan and self._window(loan, start, rows) for loan in loans]
        if self._config.concurrency > 1 and self._fetcher.source is not None:
            self._fetcher.started, self._fetcher.source.on_room = claim.started, self._claim_ahead
        self._serve_one(*job[:5], tuple.__new__(Place, job.place))

    def _window(self, loan: Any, start: int, rows: int) -> Any:
        try:
            return borrow(self._pool, loan, start, rows)
        except MemoryError:  # The column then reports it for its own memory, or needs far less.
            return None

    def _packed(self, held: list[Any], indices: Any) -> tuple[Outcome, Any]:
        if (windows := self._fetcher.windows) is None:
            return super()._packed(held, indices)
        if self._witness.is_on:
            self._evidence = self._witness.look(held[0])
        (outline, columns, texts), self._nbytes = held[0], 0
        if outline is None:
            return Outcome.BATCH, _UNJOINABLE
        try:
            frozen, texts = freeze_outline(outline), pack(texts, self._pool)
            texts = texts if len(texts) <= SMALL_BYTES else self._in_a_slab(texts)
        except Exception:  # The whole batch will report it.
            return Outcome.BATCH, _UNJOINABLE
        travelling = [
            (each.code, each.shape, None) if each in windows else each.travel(self._pool) for each in columns
        ]
        return Outcome.BATCH, (frozen, travelling, texts)
