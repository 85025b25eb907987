"""The compiled collator leaves odd types, odd containers and the wording of errors to this module."""

import copy
import enum
import functools
import json
import operator
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from slabloader.errors import NestingError, annotate, collate_error
from slabloader.torch_internals import HANDLERS, TEXT_HANDLER, active_mode, is_stock_handler

MAX_DEPTH = 64
_DTYPE = operator.attrgetter("dtype")

Path = tuple[Any, ...]
Labels = Sequence[Any] | None


class Kind(enum.Enum):
    COLUMN = enum.auto()
    TEXT = enum.auto()
    MAPPING = enum.auto()
    NAMEDTUPLE = enum.auto()
    SEQUENCE = enum.auto()
    OTHER = enum.auto()


class LengthMismatch(Exception):
    """Has the length that was found and the one that was expected. `located` puts it into words."""


def _handler_key(item: Any) -> Any:
    if type(item) in HANDLERS:
        return type(item)
    return next((key for key in HANDLERS if isinstance(item, key)), None)


def classify(item: Any) -> Kind:
    """Dispatches in the order of default_collate, so that registered handlers win."""
    if (key := _handler_key(item)) is not None:
        if HANDLERS[key] is TEXT_HANDLER:
            return Kind.TEXT
        # Torch hands arrays on to the handler for tensors.
        stock = is_stock_handler(key) and (key is not np.ndarray or is_stock_handler(torch.Tensor))
        return Kind.COLUMN if stock else Kind.OTHER
    if isinstance(item, Mapping):
        return Kind.MAPPING
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return Kind.NAMEDTUPLE
    return Kind.SEQUENCE if isinstance(item, Sequence) else Kind.OTHER


def rebuild_mapping(first: Any, values: dict[Any, Any]) -> Any:
    try:
        if not isinstance(first, MutableMapping):
            return type(first)(values)
        batch = copy.copy(first)
        batch.update(values)
    except TypeError:
        return values
    return batch


def rebuild_sequence(first: Any, values: list[Any]) -> Any:
    try:
        if not isinstance(first, MutableSequence):
            return type(first)(values)
        batch = copy.copy(first)
        for position, value in enumerate(values):
            batch[position] = value
    except TypeError:
        return values
    return batch


def quoted(key: Any) -> str:
    return json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)


@functools.lru_cache(maxsize=1024)  # A fallback is named for every batch.
def field_name(path: Path) -> str:
    return "batch" + "".join(f"[{quoted(key)}]" for key in path)


def sample_name(labels: Labels, row: int) -> str:
    return f"sample {row if labels is None else quoted(labels[row])}"


def _misfit(path: Path, labels: Labels, row: int, found: str, expected: str) -> str:
    return f"{field_name(path)}: {sample_name(labels, row)} {found}, but {sample_name(labels, 0)} {expected}."


def _pad_advice(path: Path) -> str:
    field = quoted(path[0]) if len(path) == 1 else f"({', '.join(map(quoted, path))})"
    return f"To pad this field, use Collator(pad={{{field}: 0}})."


def nested_too_deeply(path: Path) -> NestingError:
    return NestingError(
        f"{field_name(path[:4])}...: the first sample contains itself, or is nested more than {MAX_DEPTH} "
        "levels deep, so it cannot be padded. Flatten it, or leave this field out."
    )


def located(error: Exception, path: Path, labels: Labels, row: int) -> Exception:
    """Returns the error to raise for one that was noted while a sample's container was read."""
    if isinstance(error, LengthMismatch):
        found, expected = error.args
        misfit = _misfit(path, labels, row, f"has length {found}", f"has {expected}")
        # Programs look for torch's words "equal size".
        torchs = "each element in list of batch should be of equal size"
        return collate_error(f"{misfit} ({torchs})\n{_pad_advice(path)}", torchs)
    return annotate(
        error,
        f"{field_name(path)}: {sample_name(labels, row)} does not have the structure of "
        f"{sample_name(labels, 0)}. Give every sample the same fields.",
    )


def _description(item: Any) -> str:
    """Describes what decides whether an item can join a column."""
    name = type(item).__name__
    if isinstance(item, np.ndarray):
        return f"{name} of {item.dtype}"
    if not isinstance(item, torch.Tensor):
        return name
    traits = {
        "requires_grad": item.requires_grad,
        "the conjugate bit": item.is_conj(),
        "the negative bit": item.is_neg(),
        f"device {item.device}": not item.is_cpu,
    }
    return " with ".join([f"{name} of {item.dtype}", *(trait for trait, holds in traits.items() if holds)])


def _first_difference(items: Sequence[Any], describe: Any) -> tuple[int, Any, Any] | None:
    first = describe(items[0])
    return next(((row, it, first) for row, it in enumerate(map(describe, items)) if it != first), None)


def _shape(item: Any) -> tuple[int, ...] | None:
    plain = isinstance(item, np.ndarray) or (isinstance(item, torch.Tensor) and not item.is_nested)
    return tuple(item.shape) if plain else None


def _explained(error: Exception, items: Sequence[Any], path: Path, labels: Labels) -> Exception:
    if isinstance(error, RecursionError):
        return annotate(error, f"{field_name(path)}: {sample_name(labels, 0)} may contain itself.")
    shapes = _first_difference(items, _shape)
    if type(error) is RuntimeError and shapes and None not in shapes:
        row, found, expected = shapes
        misfit = _misfit(path, labels, row, f"has shape {found}", f"has {expected}")
        ours = f"{misfit} (stack expects each tensor to be equal size)\n{_pad_advice(path)}"
        return collate_error(ours, str(error))
    if kinds := _first_difference(items, _description):
        row, found, expected = kinds
        misfit = _misfit(path, labels, row, f"is {found}", f"is {expected}")
        advice = f"{misfit} Give this field one type in every sample."
        if type(error) is RuntimeError:
            return collate_error(f"{advice}\n{error}", str(error))
        return annotate(error, advice)
    return annotate(error, f"{field_name(path)}: {sample_name(labels, 0)} is {_description(items[0])}.")


def reason(items: Sequence[Any]) -> str:
    """Says why these went to torch, for the statistics."""
    kind = type(items[0])
    if not (kind in (int, float) and is_stock_handler(kind)) and classify(items[0]) is Kind.OTHER:
        return f"a registered handler for {kind.__name__}"
    if len(set(map(type, items))) > 1:
        return "mixed types"
    if kind in (np.ndarray, torch.Tensor) and len(set(map(_DTYPE, items))) > 1:
        return "mixed dtypes"
    return active_mode() or _description(items[0])


def collate_in_torch(items: Any, path: Path, labels: Labels) -> Any:
    """Returns torch's own result for one field. Its errors gain the field and the sample."""
    try:
        return default_collate(items)
    except Exception as error:
        raise _explained(error, items, path, labels) from error.__cause__
