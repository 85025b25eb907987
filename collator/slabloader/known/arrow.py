"""What we know of Hugging Face's `datasets`: which values its formats make of an Arrow table's numbers.

Columns of numbers, and of lists and arrays of them, are read from their buffers. The library reads every
other column, and any column in which this batch has a null.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from slabloader.known.backend import MOST_DEPTH, ColumnReader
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
_NUMBERS = {name: name for name in ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")}
_NUMBERS |= {"float": "float32", "double": "float64"}


class _Chunks:
    """The record batches of one of the library's tables, which it has listed when it opened that."""

    def __init__(self, table: Any, guard: Guard) -> None:
        self._batches, self._starts = guard.attribute(table, "_batches"), guard.attribute(table, "_offsets")
        self.schema = guard.attribute(table, "_schema")

    def reader(self, position: int, levels: list[int], dtype: Any) -> "ColumnReader":
        batches = self._batches
        return ColumnReader(lambda chunk: batches[chunk].column(position), levels, dtype)

    def locate(self, rows: Indices) -> tuple[list[int], list[int]]:
        chunks = self._starts.searchsorted(rows, "right") - 1
        if min(numbers := chunks.tolist()) < 0 or max(numbers) >= len(self._batches):
            raise Declined("the index is for the dataset to judge")
        return numbers, (rows - self._starts[chunks]).tolist()


class _Numbers(NamedTuple):
    reader: "ColumnReader"
    dtype: Any  # in the format
    shape: tuple[int | None, ...] | None  # that an Array2D or the like has declared
    is_borrowed: bool  # Uneven rows are read-only views of the table in the library too.

    def read(self, chunks: list[int], rows: list[int], form: Form) -> Column | None:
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


def _numbers(chunks: _Chunks, position: int, form: Form) -> _Numbers | None:
    arrow, kind, levels, shape = sys.modules["pyarrow"], chunks.schema.types[position], [], None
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
    return _Numbers(chunks.reader(position, levels, stored), dtype, shape, is_borrowed)


class TableBatch:
    """Stands for the list that `__getitems__` gives, until it is known who collates it."""

    def __init__(self, table: "Table", rows: Indices, numbers: dict[str, Column]) -> None:
        self._table, self._rows, self._numbers = table, rows, numbers
        # Text is read only if it is wanted. The rest can raise, and must do so as a part of loading.
        self._others = table.in_library(rows, [each for each in table.others if each not in numbers])

    def __len__(self) -> int:
        return len(self._rows)

    def columns(self) -> Columns:
        if self._others:
            raise Declined(f"its column {next(iter(self._others))!r} is not made of numbers or text")
        return {name: self._numbers.get(name) for name in self._table.forms}

    def samples(self) -> list[dict[str, Any]]:
        cells = {name: column.cells() for name, column in self._numbers.items()} | self._others
        cells |= self._table.in_library(self._rows, [name for name in self._table.forms if name not in cells])
        rows = zip(*(cells[name] for name in self._table.forms), strict=True)
        return [dict(zip(self._table.forms, row, strict=True)) for row in rows]


class Table(Plan):
    has_items = True

    def __init__(self, dataset: Any, base: type, needs: Needs) -> None:
        self._guard = guard = Guard()
        dataset, self._subsets = inside_subsets(dataset, guard)
        super().__init__([(type(dataset).__name__, None)])
        self._dataset, self._verifies = dataset, needs.verifies
        self._format = _guard_code(dataset, base, guard)
        self._chunks = _Chunks(guard.attribute(dataset, "_data"), guard)
        self.forms = dict(_shown(dataset, self._chunks.schema.names, _FORMS[self._format], guard))
        features = guard.attribute(guard.attribute(dataset, "_info"), "features")
        guard.contents(decoded := features._column_requires_decoding)
        self._numbers, self.others = {}, []  # The second lists all that are not text.
        for position, (name, kind) in enumerate(
            zip(self._chunks.schema.names, self._chunks.schema.types, strict=True)
        ):
            if name in self.forms and (decoded[name] or str(kind) not in ("string", "large_string")):
                self.others.append(name)
                if not decoded[name] and (numbers := _numbers(self._chunks, position, self.forms[name])):
                    self._numbers[name] = numbers
        if not self._numbers:
            raise Declined("it has no column of numbers")
        self._mapping = None
        if (indices := guard.attribute(dataset, "_indices")) is not None:
            chunks = _Chunks(indices, guard)
            if (kind := str(chunks.schema.types[0])) not in ("uint64", "int64"):
                raise Declined(f"its indices are {kind}")
            self._mapping = chunks, chunks.reader(0, [], np.int64)
        if reason := guard.result(why_torch_is_not_plain):
            raise Declined(reason)
        self._kind = tuple(map(str, self._chunks.schema.types)), tuple(self.forms.items())

    def holds(self) -> bool:
        return self._guard.holds()

    def items(self, indices: Indices) -> TableBatch:
        rows = stored = through(self._subsets, indices)
        if self._mapping is not None:
            chunks, reader = self._mapping
            if (found := reader.read(*chunks.locate(rows))) is None:
                raise Declined("one of its indices is null")
            stored = found[0]
        where, numbers = self._chunks.locate(stored), {}
        for name, each in self._numbers.items():
            if (column := each.read(*where, self.forms[name])) is not None:
                numbers[name] = column
        kinds = [
            (name, form == "python" or numbers[name].rectangle() is None)
            for name, form in self.forms.items()
            if name in numbers
        ]

        def agrees() -> bool:
            theirs = self.in_library(rows, list(numbers))
            return all(is_same(column.cells(), theirs[name]) for name, column in numbers.items())

        confirm((self._kind, *kinds), agrees, "the dataset", self._verifies)
        return TableBatch(self, rows, numbers)

    def in_library(self, rows: Indices, names: list[str]) -> dict[str, list[Any]]:
        """The cells of these columns. What the library makes of one does not depend on the others."""
        cells: dict[str, list[Any]] = {}
        for form in {self.forms[name] for name in names}:
            batch = self._dataset._getitem(
                rows.tolist(),
                format_type=None if form == "python" else form,
                format_columns=[name for name in names if self.forms[name] == form],
                output_all_columns=False,
            )
            cells |= {name: [column[row] for row in range(len(rows))] for name, column in batch.items()}
        return cells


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
    return form


def _shown(dataset: Any, names: list[str], form: Form, guard: Guard) -> Iterator[tuple[str, Form]]:
    """The keys of a sample, in their order."""
    if len(set(names)) < len(names):
        raise Declined("two of its columns have one name")
    chosen = guard.attribute(dataset, "_format_columns")
    guard.contents(chosen or ())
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
