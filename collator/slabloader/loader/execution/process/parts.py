"""One batch that several workers fill: when to split it, the slabs that they share, and how it is joined.

A part is an ordinary Builder's batch over some of the rows. Each of its columns goes into a window of the
batch's slab if the layout was known beforehand. Any other column travels with the reply, and is copied in.
All but Joined.batch() runs inside the signal gate.

A dead worker's part is posted again only once that process is gone. Otherwise the batch is loaded anew into
other slabs, since a late writer would change a delivered batch. If a sample does not fit the layout, one
worker loads the batch whole, and splitting pauses for longer each time.
"""

import ctypes
import dataclasses
import io
import math
import pickle
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from slabloader.loader.config import Config
from slabloader.loader.execution.process.protocol import Indices, Job, load_payload
from slabloader.loader.sampling.seeds import Place
from slabloader.slabs._field import SMALL_BYTES, Field, received
from slabloader.slabs._loans import blank, end_loan, lend
from slabloader.slabs._pool import Pool

_SHORTEST_PART_S = 0.005  # A job costs the trainer and its worker about 1% of this each.

Layout = list[tuple[int, tuple[int, ...]]]  # It has the code of each column's dtype, and a row's shape.


class QueuedTask(Job):
    """A batch under sample seeding. It is posted as one or several Pieces."""

    is_posted = False

    def __init__(self, number: int, rows: int, place: Place, priority: int) -> None:
        super().__init__(number, None)
        self.rows = rows  # This is 0 if it must be loaded whole.
        self.place, self.priority = place, priority
        self.jobs: list[Piece] = []  # They stay until it is answered.


class Piece(Job):
    """What one worker does of a QueuedTask: all of it, or the `rows` from `start` on."""

    shared: "SharedBatch | None" = None
    start = rows = slot = epoch = 0
    place: tuple[int, int, bool]  # This is as it was posted.

    def __init__(self, task: QueuedTask, indices: Indices) -> None:
        super().__init__(task.number, indices)
        self._task = weakref.ref(task)  # A cycle would keep an abandoned batch's slabs until a collection.
        self.spares = task.spares

    def request(self) -> tuple[Any, ...]:
        part = self.shared and (self.start, self.rows, self.shared.loans)
        return self.serial, self.number, self.indices, self.retry, self.spares, self.place, self.epoch, part

    @property
    def task(self) -> QueuedTask | None:
        return None if self.abandoned else self._task()


class PartReply(NamedTuple):
    """It is sent as a plain tuple. With no `outline`, such samples cannot be collated in parts."""

    outline: bytes | None
    columns: list[tuple[int, tuple[int, ...], Any]]  # Field.travel gives these. In a window, Any is None.
    texts: Any  # They are packed.


def freeze_outline(outline: Any) -> bytes:
    """Equal outlines give equal bytes, so that the trainer can compare them without running user code."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # A memo would tell equal keys from identical ones.
    pickler.dump(outline)
    return file.getvalue()


@dataclasses.dataclass
class Splitter:
    """What a loader has learned about splitting its batches."""

    sample_s: float | None = None
    layout: Layout | None = None
    whole_for: float = 0  # So many of the coming batches are not split.
    _setbacks: int = 0

    def note_job(self, samples: int, busy_s: float) -> None:
        seconds = busy_s / samples
        self.sample_s = seconds if self.sample_s is None else 0.8 * self.sample_s + 0.2 * seconds

    def note_misfit(self) -> None:
        if self.whole_for <= 0:
            self._setbacks += 1
            self.whole_for = 8**self._setbacks

    def is_in_use(self, rows: int) -> bool:
        is_quick = self.sample_s is not None and rows * self.sample_s < 2 * _SHORTEST_PART_S
        return self.whole_for <= 0 and not is_quick

    def cuts(self, config: Config, rows: int, workers: int, slack: float) -> list[int]:
        """Returns the rows at which a batch's parts begin, if it may take as long as `slack` others.

        The sooner it is needed, the more workers share it. Far ahead, whole batches keep all of them busy.
        """
        self.whole_for -= 1
        parts = min(math.ceil(2 * workers / (slack + 1)), rows // config.concurrency)
        if self.sample_s is not None:
            parts = min(parts, int(rows * self.sample_s / _SHORTEST_PART_S))
        if parts < 2 or workers < 2 or self.whole_for >= 0:
            return [0]
        if self.layout is None and not slack and config.concurrency == 1:
            # One row tells the layout. Only the parts that are begun before that need a copy.
            parts = min(2 * parts, rows - 1)
            return [0, *(1 + (rows - 1) * part // parts for part in range(parts))]
        return [rows * part // parts for part in range(parts)]


class Joined(NamedTuple):
    outline: bytes
    columns: list[Field]
    texts: list[tuple[Any, Any]]  # Each part has its packed texts, and the slabs that they claim.

    def batch(self, pool: Pool) -> Any:
        texts = [load_payload(pool, *each) for each in self.texts]
        joined = ([item for part in column for item in part] for column in zip(*texts, strict=True))
        return _filled(pickle.loads(self.outline), iter(self.columns), joined)


def _filled(outline: Any, columns: Iterator[Field], texts: Iterator[list[Any]]) -> Any:
    """See Builder.write_into."""
    match outline:
        case "column", is_channels_last, *_:
            tensor = next(columns).tensor()
            return tensor.movedim(-1, 2) if is_channels_last else tensor
        case "text", kind:
            return kind(next(texts))
        case "mapping", kind, keys, children:
            return kind(zip(keys, [_filled(child, columns, texts) for child in children], strict=True))
    _, kind, children = outline
    values = [_filled(child, columns, texts) for child in children]
    return values if kind is list else kind(*values)


class SharedBatch:
    """Its slabs stay lent while any part is out, and for good if a worker that had one may still write."""

    def __init__(self, rows: int) -> None:
        self.rows, self.running = rows, 0
        self.loans: list[Any] = []  # There is one for each column.
        self.layout: Layout | None = None  # The loans were made for this one.
        self.is_haunted = False  # A worker that had a part was killed, but is not gone, and may still write.
        self._fields: list[Field | None] = []

    def lend(self, pool: Pool, layout: Layout, guardian: int) -> None:
        self.layout = layout
        for code, row in layout:
            try:
                field = blank(pool, code, (self.rows, *row))
            except MemoryError:  # If it lasts, join() reports it.
                return
            self._fields.append(field if field.nbytes > SMALL_BYTES else None)
            self.loans.append(lend(field, guardian))

    def end_part(self) -> None:
        self.running -= 1
        if not self.running and not self.is_haunted:
            for field in filter(None, self._fields):
                end_loan(field)

    def join(self, pool: Pool, parts: list[Piece]) -> Joined:
        """The parts all have samples, and one outline. The gaps that skipped samples have left are closed."""
        replies = [PartReply._make(part.packed[0]) for part in parts]
        total, columns = sum(part.samples for part in parts), []
        for at, (code, row) in enumerate(layout_of(replies[0])):
            field = self._fields[at] if at < len(self._fields) else None
            if field is None or (field.code, field.shape[1:]) != (code, row):
                field = blank(pool, code, (total, *row))
            row_bytes, done = field.nbytes // field.shape[0], 0
            for part, reply in zip(parts, replies, strict=True):
                if reply.columns[at][2] is None:
                    source = field.address + part.start * row_bytes
                else:
                    own = pool.read_claimed(
                        part.packed[1], lambda column: received(*column), reply.columns[at]
                    )
                    source = own.address
                if source != (target := field.address + done * row_bytes):
                    ctypes.memmove(target, source, part.samples * row_bytes)
                done += part.samples
            field.keep_rows(total)
            columns.append(field)
        assert replies[0].outline is not None
        texts = [(reply.texts, part.packed[1]) for part, reply in zip(parts, replies, strict=True)]
        return Joined(replies[0].outline, columns, texts)


def layout_of(reply: PartReply) -> Layout:
    return [(code, shape[1:]) for code, shape, _ in reply.columns]
