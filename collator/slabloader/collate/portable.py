"""On platforms that have no compiled collator, this Builder has torch stack each field.

It reads a sample's containers, and copies its values, at the same moments as the compiled one. So both give
the same batch, or the same error, when a dataset writes its next sample into the same objects.
"""

from collections.abc import Iterable
from typing import Any

import torch

from slabloader.collate import fallback, padding, snapshots
from slabloader.collate.fallback import Kind, Labels, Path
from slabloader.collate.padding import Pad, PadTree
from slabloader.errors import NestingError

_IMMUTABLE = (int, float, str)


class Builder:
    """Builds a batch of up to `capacity` samples. With `streaming`, a sample may change once added."""

    def __init__(self, pool: None, capacity: int, pad: PadTree | None, streaming: bool) -> None:
        self._capacity, self._pad = capacity, pad
        self._streaming = streaming
        self._root: _Node | None = None
        self._rows = 0
        self._as_tuple = False
        self.nbytes = 0
        self.fallbacks: list[tuple[str, str]] = []
        self.holds_tensors = True

    def __len__(self) -> int:
        return self._rows

    def append(self, sample: Any) -> None:
        if self._rows >= self._capacity:
            raise IndexError(f"This batch is full at {self._capacity} samples.")
        if self._root is None:
            try:
                self._root = _new_node((), sample, self._pad, self._as_tuple, self._streaming)
            except NestingError:
                if self._pad is not None:
                    raise
                self._root = _Leaf((), self._as_tuple, False)
        self._root.add(sample, self._rows)
        self._rows += 1

    def extend(self, samples: Iterable[Any]) -> None:
        self._as_tuple = type(samples) is tuple
        for sample in list(samples):
            self.append(sample)

    def finish(self, labels: Labels = None, bare: bool = False) -> Any:
        if (root := self._root) is None:
            raise IndexError("list index out of range: a batch needs at least one sample")
        self._root, self._capacity = None, 0
        return root.finish(labels)


def stack_natively(pool: None, tensors: Any) -> None:
    """Leaves every stack to torch."""


class _Node:
    """Stands for one place in a sample's structure. An error waits for finish(), to keep torch's order."""

    path: Path
    error: tuple[Exception, int] | None = None

    def add(self, item: Any, row: int) -> None:
        raise NotImplementedError

    def build(self, labels: Labels) -> Any:
        raise NotImplementedError

    def finish(self, labels: Labels) -> Any:
        if self.error is not None:
            raise fallback.located(self.error[0], self.path, labels, self.error[1])
        return self.build(labels)


class _Leaf(_Node):
    def __init__(self, path: Path, as_tuple: bool, copies: bool) -> None:
        self.path, self._as_tuple, self._copies = path, as_tuple, copies
        self.items: list[Any] = []
        self._watched: snapshots.Watched = {}

    def add(self, item: Any, row: int) -> None:
        copies = self._copies and type(item) not in _IMMUTABLE
        self.items.append(snapshots.snapshot(item, row, self._watched) if copies else item)

    def finish(self, labels: Labels) -> Any:
        snapshots.refuse_overwritten(self._watched, self.path, labels)
        return super().finish(labels)

    def build(self, labels: Labels) -> Any:
        items = tuple(self.items) if self._as_tuple else self.items
        return fallback.collate_in_torch(items, self.path, labels)


class _Padded(_Leaf):
    def __init__(self, path: Path, pad: Pad, copies: bool) -> None:
        super().__init__(path, False, copies)
        self._pad = pad
        self.beside: dict[Any, torch.Tensor] = {}

    def build(self, labels: Labels) -> torch.Tensor:
        rows = padding.as_uniform_tensors(self.items, self._pad, self.path, labels)
        if padding.is_whole(self._pad.value) and all(type(item) is list and not item for item in self.items):
            rows = [row.long() for row in rows]  # Lists are taken for ints until something says otherwise.
        values, self.beside = padding.pad_in_torch(rows, self._pad, self.path)
        return values


class _Keyed(_Node):
    """Takes any mapping. As in torch, the first sample's keys are looked up in every other."""

    def __init__(self, path: Path, first: Any, children: dict[Any, _Node]) -> None:
        self.path, self._first, self._children = path, first, children

    def add(self, item: Any, row: int) -> None:
        for key, child in self._children.items():
            if child.error is None:
                try:
                    value = item[key]
                except Exception as error:
                    child.error = error.with_traceback(None), row
                else:
                    child.add(value, row)

    def build(self, labels: Labels) -> Any:
        values = {}
        for key, child in self._children.items():
            values[key] = child.finish(labels)
            if isinstance(child, _Padded):
                values.update(child.beside)
        return values if type(self._first) is dict else fallback.rebuild_mapping(self._first, values)


class _Positional(_Node):
    """Takes any sequence. A namedtuple is `named`: torch cuts it to its shortest sample, with no check."""

    def __init__(self, path: Path, first: Any, children: list[_Node], named: bool) -> None:
        self.path, self._first, self._children, self._named = path, first, children, named

    def add(self, item: Any, row: int) -> None:
        if self.error is not None:
            return
        try:
            if not self._named and len(item) != len(self._children):
                raise fallback.LengthMismatch(len(item), len(self._children))
            values = tuple(item)
        except Exception as error:
            self.error = error.with_traceback(None), row
            return
        del self._children[len(values) :]
        for child, value in zip(self._children, values, strict=False):
            child.add(value, row)

    def build(self, labels: Labels) -> Any:
        values = [child.finish(labels) for child in self._children]
        if self._named:
            return type(self._first)(*values)
        is_list = type(self._first) is list or isinstance(self._first, tuple)
        return values if is_list else fallback.rebuild_sequence(self._first, values)


def _new_node(path: Path, first: Any, pad: PadTree | None, in_tuple: bool, streaming: bool) -> _Node:
    if len(path) > fallback.MAX_DEPTH:
        raise fallback.nested_too_deeply(path)
    if isinstance(pad, Pad):
        return _Padded(path, pad, streaming)
    kind = fallback.classify(first)
    pads = {} if pad is None else padding.resolve(pad, first, path)
    if kind is Kind.MAPPING:
        keyed = {key: _new_node((*path, key), first[key], pads.get(key), False, streaming) for key in first}
        return _Keyed(path, first, keyed)
    if kind in (Kind.SEQUENCE, Kind.NAMEDTUPLE):
        nodes = [_new_node((*path, at), it, pads.get(at), True, streaming) for at, it in enumerate(first)]
        return _Positional(path, first, nodes, kind is Kind.NAMEDTUPLE)
    return _Leaf(path, in_tuple and kind is not Kind.COLUMN, streaming and kind is not Kind.TEXT)
