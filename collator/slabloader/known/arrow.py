"""What we know of Hugging Face's `datasets`: which values its formats make of an Arrow table's numbers.

Columns of text, of numbers, and of lists and arrays of numbers are read from their buffers. Most of the
library's time goes to gathering the rows, whichever columns it is asked for. So a table with any other column
is left to it, and so is a batch that has a null.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from slabloader.known.backend import MOST_DEPTH, Chunks, ColumnReader, read_text
from slabloader.known.columns import Column, Columns, Form
from slabloader.known.guard import Guard, code_of
from slabloader.known.plan import Declined, Indices, Needs, Plan
from slabloader.known.registry import TABLES, Library
from slabloader.known.same import confirm, is_same
from slabloader.known.wrappers import innermost, inside_subsets, through
from slabloader.torch_internals import why_torch_is_not_plain

DATASETS = Library("datasets", (3, 0), (5, 2))
_FORMS: dict[str | None, Form] = {None: "python", "torch": "torch", "numpy": "numpy"}
_OFFSETS_32, _OFFSETS_64 = -4, -8  # as in arrow_rows.h
_TEXTS = {"string": _OFFSETS_32, "large_string": _OFFSETS_64}
_LONGEST_CELLS = 8 << 10  # The library makes a tensor or an array of a row of more bytes with fewer copies.
_NUMBERS = {name: name for name in ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")}
_NUMBERS |= {"float": "float32", "double": "float64"}


class _Chunks:
    """The record batches of one of the library's tables, which it has listed when it opened that."""

    def __init__(self, table: Any, guard: Guard) -> None:
        batches, self._starts = guard.attribute(table, "_batches"), guard.attribute(table, "_offsets")
        self.schema, self._count = guard.attribute(table, "_schema"), len(batches)
        self._chunks = Chunks(batches, len(self.schema))

    def locate(self, rows: Indices) -> tuple[list[Any], list[int]]:
        """The chunk of each row, and its place in that."""
        chunks = self._starts.searchsorted(rows, "right") - 1
        if min(numbers := chunks.tolist()) < 0 or max(numbers) >= self._count:
            raise Declined("the index is for the dataset to judge")
        return self._chunks.exported(numbers), (rows - self._starts[chunks]).tolist()


class _Text(NamedTuple):
    position: int
    offsets: int

    def read(self, chunks: list[Any], rows: list[int], form: Form) -> list[Any] | None:
        texts = read_text(chunks, rows, self.position, self.offsets)
        if texts is None or form == "python":
            return texts
        return list(np.array(texts)) if form == "numpy" else np.array(texts).tolist()  # That drops last NULs.


class _Numbers(NamedTuple):
    reader: "ColumnReader"
    dtype: Any  # in the format
    shape: tuple[int | None, ...] | None  # that an Array2D or the like has declared
    is_borrowed: bool  # Uneven rows are read-only views of the table in the library too.

    def read(self, chunks: list[Any], rows: list[int], form: Form) -> Column | None:
        if (found := self.reader.read(chunks, rows)) is None:
            return None
        values, lengths = found
        if values.dtype.kind == "f":
            with np.errstate(over="raise"):  # The library has its own warning for that.
                values = values.astype(self.dtype, copy=False)
        column = Column(values.astype(self.dtype, copy=False), lengths, form)
        if self.shape is not None and lengths is not None:
            if values.shape[1:] != self.shape[1:] or (self.shape[0] and (lengths != self.shape[0]).any()):
                return None
        elif self.is_borrowed and column.rectangle() is None:
            column.values.flags.writeable = False
        return column


def _reader(position: int, kind: Any, form: Form) -> _Numbers | _Text | None:
    if str(kind) in _TEXTS:
        return _Text(position, _TEXTS[str(kind)])
    arrow, levels, shape = sys.modules["pyarrow"], [], None
    if isinstance(kind, sys.modules["datasets.features.features"]._ArrayXDExtensionType):
        kind, shape = kind.storage_type, tuple(kind.shape)
    lists = {arrow.ListType: _OFFSETS_32, arrow.LargeListType: _OFFSETS_64}
    while type(kind) in (*lists, arrow.FixedSizeListType):
        levels.append(lists.get(type(kind)) or kind.list_size)
        kind = kind.value_type
    if str(kind) not in _NUMBERS or len(levels) > MOST_DEPTH:
        return None
    stored = np.dtype(_NUMBERS[str(kind)])
    dtype = {"b": np.bool_, "f": np.float64 if form == "python" else np.float32}.get(stored.kind, np.int64)
    is_borrowed = form == "numpy" and len(levels) == 1 and stored == dtype and stored.kind != "b"
    return _Numbers(ColumnReader(position, levels, stored), dtype, shape, is_borrowed)


class TableBatch:
    """Stands for the list that `__getitems__` gives, until it is known who collates it."""

    def __init__(self, cells: dict[str, Column | list[Any]], count: int) -> None:
        self.cells, self._count = cells, count

    def __len__(self) -> int:
        return self._count

    def columns(self) -> Columns:
        return {name: each if isinstance(each, Column) else None for name, each in self.cells.items()}

    def samples(self) -> list[dict[str, Any]]:
        columns = (each.cells() if isinstance(each, Column) else each for each in self.cells.values())
        return [dict(zip(self.cells, row, strict=True)) for row in zip(*columns, strict=True)]


class Table(Plan):
    has_items = True

    def __init__(self, dataset: Any, base: type, needs: Needs) -> None:
        self._guard = guard = Guard()
        dataset, self._subsets = inside_subsets(dataset, guard)
        super().__init__([(type(dataset).__name__, None)])
        self._dataset, self._needs = dataset, needs
        form = _FORMS[_guard_code(dataset, base, guard)]
        self._chunks = _Chunks(guard.attribute(dataset, "_data"), guard)
        names, kinds = self._chunks.schema.names, self._chunks.schema.types
        features = guard.attribute(guard.attribute(dataset, "_info"), "features")
        guard.contents(decoded := features._column_requires_decoding)
        positions, self._readers = {name: at for at, name in enumerate(names)}, []
        for name, its_form in _shown(dataset, names, form, guard):
            reader = None if decoded[name] else _reader(positions[name], kinds[positions[name]], its_form)
            if reader is None:
                raise Declined(f"its column {name!r} is not made of numbers or text")
            self._readers.append((name, its_form, reader))
        if not self._readers:
            raise Declined("it shows no column")
        self._mapping = None
        if (indices := guard.attribute(dataset, "_indices")) is not None:
            self._mapping = _Chunks(indices, guard)
            if (kind := str(self._mapping.schema.types[0])) not in ("uint64", "int64"):
                raise Declined(f"its indices are {kind}")
        if reason := guard.result(why_torch_is_not_plain):
            raise Declined(reason)
        self._kind = hash((*map(str, kinds), *(each[:2] for each in self._readers)))
        self._has_tensors = form != "python"

    def holds(self) -> bool:
        return self._guard.holds()

    def items(self, indices: Indices) -> TableBatch:
        rows = stored = through(self._subsets, indices)
        if self._mapping is not None:
            if (found := ColumnReader(0, [], np.int64).read(*self._mapping.locate(rows))) is None:
                raise Declined("one of its indices is null")
            stored = found[0]
        where, cells = self._chunks.locate(stored), dict[str, Column | list[Any]]()
        for name, form, reader in self._readers:
            if (column := reader.read(*where, form)) is None:
                raise Declined("the batch has a null, or uneven inner lists")
            cells[name] = column
        batch, kind = TableBatch(cells, len(rows)), [self._kind]
        if self._has_tensors:
            numbers = list(filter(None, batch.columns().values()))
            kind += (each.rectangle() is None for each in numbers)
            is_long = any(each.values.nbytes > _LONGEST_CELLS * len(rows) for each in numbers)
            if is_long and not self._needs.takes_columns:
                self.has_items, self.steps = False, [(self.steps[0][0], "its rows are too long to gain")]

        def agrees() -> bool:
            return is_same(batch.samples(), self._dataset.__getitems__(rows.tolist()))

        confirm(tuple(kind), agrees, "the dataset", self._needs.verifies)
        return batch


def _guard_code(dataset: Any, base: type, guard: Guard) -> str | None:
    """Returns the format."""
    guard.reader(dataset, base)
    guard.inherits(dataset, base, "_getitem")
    for name in ("get_formatter", "query_table", "format_table"):
        guard.name_in(sys.modules[base.__module__], name)
    form: str | None = guard.attribute(dataset, "_format_type")
    if form not in _FORMS:
        raise Declined("it has a transform" if form == "custom" else f"its format is {form!r}")
    guard.contents(arguments := guard.attribute(dataset, "_format_kwargs") or {})
    if arguments:
        raise Declined(f"its format has the argument {next(iter(arguments))!r}")
    formatter = guard.item(sys.modules["datasets.formatting"]._FORMAT_TYPES, form)
    guard.include(code_of(formatter, "format_batch"))
    formatting = sys.modules["datasets.formatting.formatting"]
    for name in ("PythonArrowExtractor", "NumpyArrowExtractor"):
        guard.include(code_of(guard.name_in(formatting, name), "extract_batch"))
    guard.include(code_of(guard.name_in(formatting, "PythonFeaturesDecoder"), "decode_batch"))
    return form


def _shown(dataset: Any, names: list[str], form: Form, guard: Guard) -> Iterator[tuple[str, Form]]:
    """The keys of a sample, in their order."""
    if len(set(names)) < len(names):
        raise Declined("two of its columns have one name")
    chosen = guard.attribute(dataset, "_format_columns")
    guard.contents(chosen or ())
    chosen = None if chosen is None else set(chosen)
    yield from ((name, form) for name in names if chosen is None or name in chosen)
    if guard.attribute(dataset, "_output_all_columns") and chosen is not None:
        yield from ((name, "python") for name in names if name not in chosen)


TABLES.add(DATASETS, "arrow_dataset", "Dataset")(Table)


def plan_table(dataset: Any, needs: Needs) -> Plan | None:
    for base in type(innermost(dataset)).__mro__:
        if (found := TABLES.find(base)) is not None:
            library, entry = found
            library.require_known_version()
            if not needs.is_batched:
                raise Declined("the loader makes no batches")
            return entry(dataset, base, needs)  # type: ignore[no-any-return]
    return None
