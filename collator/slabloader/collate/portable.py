"""The Builder for platforms that have no compiled collator: torch does the work."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import default_collate

from slabloader.collate import fallback, padding
from slabloader.collate.fallback import Labels, Path
from slabloader.collate.padding import Pad, PadTree


class Builder:
    def __init__(self, pool: None, capacity: int, pad: PadTree | None, streaming: bool) -> None:
        self._pad = pad
        self._samples: list[Any] = []
        self.nbytes = 0
        self.fallbacks: list[tuple[str, str]] = []

    def __len__(self) -> int:
        return len(self._samples)

    def append(self, sample: Any) -> None:
        self._samples.append(sample)

    def extend(self, samples: Iterable[Any]) -> None:
        self._samples.extend(samples)

    def finish(self, labels: Labels = None, bare: bool = False) -> Any:
        return _collate(self._samples, self._pad, (), labels)


def stack_natively(pool: None, tensors: Any) -> None:
    """Leaves every stack to torch."""


def _collate(items: Any, tree: PadTree | None, path: Path, labels: Labels) -> Any:
    if tree is None:
        return default_collate(items)
    if isinstance(tree, Pad):
        return _pad(items, tree, path, labels)[0]
    first = items[0]
    tree = padding.resolve(tree, first, path)
    if isinstance(first, Mapping):
        fields = {}
        for key in first:
            column, pad = [item[key] for item in items], tree.get(key)
            if isinstance(pad, Pad):
                fields[key], beside = _pad(column, pad, (*path, key), labels)
                fields.update(beside)
            else:
                fields[key] = _collate(column, pad, (*path, key), labels)
        return fields if type(first) is dict else fallback.rebuild_mapping(first, fields)
    columns = enumerate(zip(*items, strict=True))
    values = [_collate(column, tree.get(at), (*path, at), labels) for at, column in columns]
    if hasattr(first, "_fields"):
        return type(first)(*values)
    return values if isinstance(first, tuple) else fallback.rebuild_sequence(first, values)


def _pad(items: Any, pad: Pad, path: Path, labels: Labels) -> tuple[torch.Tensor, dict[Any, torch.Tensor]]:
    rows = padding.as_uniform_tensors(list(items), path, labels)
    padding.filler(pad.value, rows[0].dtype, path)
    lengths = torch.tensor([len(row) for row in rows])
    width = -(-int(lengths.max()) // pad.multiple_of) * pad.multiple_of
    places = torch.arange(width)
    mask = (places.flip(0) if pad.side == "left" else places) < lengths[:, None]
    values = rows[0].new_full((len(rows), width, *rows[0].shape[1:]), pad.value)
    values[mask] = torch.cat(rows)
    return values, {key: it for key, it in ((pad.mask, mask), (pad.lengths, lengths)) if key is not None}
