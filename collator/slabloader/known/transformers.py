"""What we know of Hugging Face's collators: how they pad and stack. Masks are drawn by their own code."""

import copy
import os
import sys
from typing import Any

import numpy as np
import torch

from slabloader.known.backend import spread
from slabloader.known.collation import Collation, collation_of, name_of
from slabloader.known.columns import Column, Columns, columns_of
from slabloader.known.guard import Guard, code_of
from slabloader.known.plan import Declined
from slabloader.known.registry import COLLATORS, Library
from slabloader.known.same import is_same
from slabloader.slabs.backend import Pool

TRANSFORMERS = Library("transformers", (4, 51), (5, 27))
_COLLATORS = "data.data_collator"
_MASK, _SPECIAL = "attention_mask", "special_tokens_mask"


def _collators() -> Any:
    return sys.modules[f"transformers.{_COLLATORS}"]


def _tokenizers() -> Any:
    return sys.modules["transformers.tokenization_utils_base"]


class _OfColumns(Collation):
    def from_samples(self, samples: list[Any], pool: "Pool | None") -> tuple[Any, Any]:
        if not set(map(type, samples)) <= {dict, _tokenizers().BatchEncoding}:
            raise Declined("its samples are not dicts")
        return self.from_columns(columns_of(samples), pool)

    def from_columns(self, columns: Columns, pool: "Pool | None") -> tuple[Any, Any]:
        if getattr(self.fn, "return_tensors", "pt") != "pt":
            raise Declined("it does not return torch's tensors")
        kind = tuple([(key, column and column.kind) for key, column in columns.items()])
        return self.build(columns, pool), kind

    def build(self, columns: Columns, pool: "Pool | None") -> Any:
        raise NotImplementedError


def _guard_methods(fn: Any, guard: Guard, *names: str) -> None:
    for name in names:
        guard.inherits(fn, type(fn), name)
        guard.include(code_of(type(fn), name))


def _as_if_from_lists(column: Column) -> Any:
    """The dtype that `torch.tensor` gives to its Python numbers."""
    if column.form == "numpy" and column.lengths is None and column.values.dtype == np.bool_:
        raise Declined("a column holds NumPy's booleans")
    return {"b": np.bool_, "f": np.float32}.get(column.values.dtype.kind, np.int64)


@COLLATORS.add(TRANSFORMERS, _COLLATORS, "default_data_collator", "DefaultDataCollator")
class _Default(_OfColumns):
    def __init__(self, fn: Any, guard: Guard) -> None:
        super().__init__(fn, guard)
        for name in ("default_data_collator", "torch_default_data_collator"):
            guard.name_in(_collators(), name)
        if fn is not _collators().default_data_collator:
            _guard_methods(fn, guard, "__call__")

    def build(self, columns: Columns, pool: "Pool | None") -> Any:
        batch = {}
        if "label_ids" in columns:
            raise Declined("it has a column `label_ids`")
        if "label" in columns:
            label = columns["label"]
            if label is None or (label.lengths is not None and label.form != "python"):
                raise Declined("its `label` is text, a tensor or an array")
            is_whole = label.lengths is None and _as_if_from_lists(label) is not np.float32
            label = label if is_whole else label._replace(values=label.values.astype(np.float64))
            batch["labels"] = label.stacked(pool, np.int64 if is_whole else np.float32)
        for key, column in columns.items():
            if key != "label" and column is not None:
                is_array = column.form == "torch" or (column.form == "numpy" and column.lengths is not None)
                batch[key] = column.stacked(pool, None if is_array else _as_if_from_lists(column))
        return batch


class _Padding(_OfColumns):
    def __init__(self, fn: Any, guard: Guard) -> None:
        super().__init__(fn, guard)
        _guard_methods(fn, guard, "__call__", *["torch_call"] * hasattr(type(fn), "torch_call"))
        guard.name_in(_collators(), "pad_without_fast_tokenizer_warning")
        self.tokenizer, base = guard.attribute(fn, "tokenizer"), _tokenizers().PreTrainedTokenizerBase
        for name in ("pad", "_pad", "_get_padding_truncation_strategies"):
            guard.inherits(self.tokenizer, base, name)
        guard.include(code_of(base, "pad"))
        guard.include(code_of(guard.name_in(_tokenizers(), "BatchEncoding"), "convert_to_tensors"))

    def width(self, column: Column) -> int:
        assert column.lengths is not None
        longest = width = int(column.lengths.max())
        padding, most = getattr(self.fn, "padding", True), getattr(self.fn, "max_length", None)
        if padding == "max_length" and type(most) is int:
            width = most
        elif not ((padding is True and most is None) or padding == "longest"):
            raise Declined(f"it has padding={padding!r} with max_length={most!r}")
        if (multiple := self.fn.pad_to_multiple_of) is not None:
            if type(multiple) is not int or multiple < 1:
                raise Declined(f"its pad_to_multiple_of is {multiple!r}")
            width += -width % multiple
        if not 0 < longest <= width:
            raise Declined("all rows are empty, or one is longer than max_length")
        return width

    def padded(self, column: Column, width: int, fill: Any, pool: "Pool | None") -> torch.Tensor:
        assert column.lengths is not None
        if type(fill) is not int or (side := self.tokenizer.padding_side) not in ("left", "right"):
            raise Declined("it has no whole number to pad with, or no side")
        values = column.values.astype(np.int64, copy=False)
        return spread(pool, values, column.lengths, width, fill, side == "left").tensor()

    def inputs(self, columns: Columns, pool: "Pool | None") -> dict[str, Any]:
        """What the tokenizer's `pad` gives."""
        tokenizer, batch = self.tokenizer, {}
        names = tokenizer.model_input_names
        ids = _tokens(columns, names[0])
        fills = {"token_type_ids": tokenizer.pad_token_type_id, _SPECIAL: 1, names[0]: tokenizer.pad_token_id}
        fills |= {_MASK: 0} if _MASK in names else {}
        if fills[names[0]] < 0:
            raise Declined("its tokenizer has no token to pad with")
        width, lengths = self.width(ids), np.asarray(ids.lengths).tobytes()
        if _MASK in names and _MASK not in columns:
            columns = columns | {_MASK: ids._replace(values=np.ones(len(ids.values), np.int64))}
        for key, column in columns.items():
            # The tokenizer turns all columns into lists only if the first one is none.
            if column is None or (ids.form == "python" and column.form != "python"):
                raise Declined(f"its column {key!r} is text, or no list among lists")
            if key not in fills:
                if key == _MASK and column.values.ndim > 1:
                    raise Declined("its attention mask has several axes")
                batch[key] = column.stacked(pool, _as_if_from_lists(column))
            elif np.asarray(_tokens(columns, key).lengths).tobytes() == lengths:
                batch[key] = self.padded(column, width, fills[key], pool)
            else:
                raise Declined(f"its column {key!r} differs in length from {names[0]!r}")
        return batch


def _tokens(columns: Columns, key: str) -> Column:
    column = columns.get(key)
    if (
        column is None
        or column.lengths is None
        or column.values.ndim != 1
        or column.values.dtype.kind not in "iu"
    ):
        raise Declined(f"its column {key!r} is not made of rows of whole numbers")
    return column


def _without_labels(columns: Columns) -> tuple[Columns, str, Column | None]:
    name = "label" if "label" in columns else "labels"
    labels = _tokens(columns, name) if name in columns else None
    return {key: column for key, column in columns.items() if key != name}, name, labels


@COLLATORS.add(TRANSFORMERS, _COLLATORS, "DataCollatorWithPadding")
class _WithPadding(_Padding):
    def build(self, columns: Columns, pool: "Pool | None") -> Any:
        batch = self.inputs(columns, pool)
        for key in ("label", "label_ids"):
            if key in batch:
                batch["labels"] = batch.pop(key)
        return _tokenizers().BatchEncoding(batch)


@COLLATORS.add(TRANSFORMERS, _COLLATORS, "DataCollatorForTokenClassification")
class _ForTokens(_Padding):
    def build(self, columns: Columns, pool: "Pool | None") -> Any:
        columns, name, labels = _without_labels(columns)
        batch = self.inputs(columns, pool)
        if labels is not None:
            batch[name] = self.padded(labels, batch["input_ids"].shape[1], self.fn.label_pad_token_id, pool)
        return _tokenizers().BatchEncoding(batch)


@COLLATORS.add(TRANSFORMERS, _COLLATORS, "DataCollatorForSeq2Seq")
class _ForSeq2Seq(_Padding):
    def build(self, columns: Columns, pool: "Pool | None") -> Any:
        columns, _, labels = _without_labels(columns)
        batch = self.inputs(columns, pool)
        batch["labels"] = labels and self.padded(labels, self.width(labels), self.fn.label_pad_token_id, pool)
        return _tokenizers().BatchEncoding(batch)

    def agrees(self, batch: Any, samples: list[Any]) -> bool:
        theirs = copy.copy(self.fn)
        theirs.model = None
        return is_same(batch, theirs(samples))

    def finish(self, batch: Any) -> Any:
        model = self.fn.model
        if batch["labels"] is not None and hasattr(model, "prepare_decoder_input_ids_from_labels"):
            batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])
        return batch


@COLLATORS.add(TRANSFORMERS, _COLLATORS, "DataCollatorForLanguageModeling")
class _ForLanguageModeling(_Padding):
    def __init__(self, fn: Any, guard: Guard) -> None:
        super().__init__(fn, guard)
        _guard_methods(fn, guard, "torch_mask_tokens")
        try:
            base = _tokenizers().PreTrainedTokenizerBase
            guard.inherits(self.tokenizer, base, "get_special_tokens_mask")
            guard.include(code_of(base, "get_special_tokens_mask"))
            self._knows_special_tokens = True
        except Declined:
            self._knows_special_tokens = False

    def build(self, columns: Columns, pool: "Pool | None") -> Any:
        fn = self.fn
        if getattr(fn, "whole_word_mask", False) or "offset_mapping" in columns or "input_ids" not in columns:
            raise Declined("it masks whole words, or has no `input_ids`")
        is_this_process = getattr(fn, "_generator_pid", os.getpid()) == os.getpid()
        if fn.seed is not None and not (isinstance(fn.generator, torch.Generator) and is_this_process):
            raise Declined("it has yet to make its generator")
        return _tokenizers().BatchEncoding(self.inputs(columns, pool))

    def agrees(self, batch: Any, samples: list[Any]) -> bool:
        options = {"return_tensors": "pt", "pad_to_multiple_of": self.fn.pad_to_multiple_of}
        return is_same(
            batch, _collators().pad_without_fast_tokenizer_warning(self.tokenizer, samples, **options)
        )

    def finish(self, batch: Any) -> Any:
        special, ids = batch.pop(_SPECIAL, None), batch["input_ids"]
        if not self.fn.mlm:
            batch["labels"] = ids.masked_fill(ids == self.tokenizer.pad_token_id, -100)
            return batch
        if special is None and self._knows_special_tokens:
            special = torch.isin(
                ids, torch.tensor([it for it in self.tokenizer.all_special_ids if it is not None])
            )
        batch["input_ids"], batch["labels"] = self.fn.torch_mask_tokens(ids, special_tokens_mask=special)
        return batch


class _RemovingColumns(Collation):
    """The Trainer puts this around its collator. Its own code chooses the keys, and logs that once."""

    def __init__(self, fn: Any, inner: Collation) -> None:
        self.fn, self.name, self._inner = fn, inner.name, inner

    def from_samples(self, samples: list[Any], pool: "Pool | None") -> tuple[Any, Any]:
        return self._inner.from_samples(list(map(self.fn._remove_columns, samples)), pool)

    def from_columns(self, columns: Columns, pool: "Pool | None") -> tuple[Any, Any]:
        return self._inner.from_columns(self.fn._remove_columns(columns), pool)

    def agrees(self, batch: Any, samples: list[Any]) -> bool:
        return self._inner.agrees(batch, list(map(self.fn._remove_columns, samples)))

    def finish(self, batch: Any) -> Any:
        return self._inner.finish(batch)


@COLLATORS.add(TRANSFORMERS, "trainer_utils", "RemoveColumnsCollator")
def _remove_columns(fn: Any, guard: Guard) -> Collation:
    _guard_methods(fn, guard, "__call__", "_remove_columns")
    if (inner := collation_of(wrapped := guard.attribute(fn, "data_collator"), guard)) is None:
        raise Declined(f"{name_of(wrapped)}, which it calls, is not a collator that slabloader knows")
    return _RemovingColumns(fn, inner)
