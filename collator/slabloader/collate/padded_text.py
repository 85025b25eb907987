"""Does the work of Hugging Face's DataCollatorWithPadding in C, for the batches whose result is certain.

Those are rows of whole numbers, padded to the longest by a tokenizer that pads in the stock way. Every other
batch goes to the collator itself. So does the first of each kind, to compare: transformers may change.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from slabloader.collate.backend import Builder
from slabloader.collate.padding import Pad
from slabloader.slabs.backend import Pool
from slabloader.torch_internals import active_mode

_STOCK_METHODS = "pad", "_pad", "_get_padding_truncation_strategies"
_MASK = "attention_mask"
_LABELS = "label", "label_ids"
_agrees: dict[tuple[Any, ...], bool] = {}  # The key is the settings and the samples' keys.


def pads_text(fn: Any) -> bool:
    collators = sys.modules.get("transformers.data.data_collator")
    return (
        type(fn) is getattr(collators, "DataCollatorWithPadding", None)
        and fn.return_tensors == "pt"
        and ((fn.padding is True and fn.max_length is None) or fn.padding == "longest")
        and all(_is_stock(fn.tokenizer, name) for name in _STOCK_METHODS)
    )


def _tokenizers() -> Any:
    return sys.modules.get("transformers.tokenization_utils_base")


def _is_stock(tokenizer: Any, method: str) -> bool:
    function = getattr(getattr(tokenizer, method, None), "__func__", None)
    return getattr(function, "__globals__", None) is vars(_tokenizers())


def pad_text(fn: Any, samples: Any, pool: "Pool | None") -> Any:
    """Returns None where the collator itself must run."""
    if type(samples) is not list or not samples or not isinstance(samples[0], Mapping) or active_mode():
        return None
    tokenizer = fn.tokenizer
    fillers = tokenizer.pad_token_id, tokenizer.pad_token_type_id
    names, side = tuple(tokenizer.model_input_names), tokenizer.padding_side
    kind = names, tuple(samples[0]), fillers, side, fn.pad_to_multiple_of
    if _agrees.get(kind) is False:
        return None
    try:
        batch = _padded(samples, pool, names[0], _pads(names, fillers, side, fn.pad_to_multiple_of))
    except Exception:  # The collator has its own words for these.
        return None
    if batch is None or kind in _agrees:
        return batch
    theirs = fn(samples)
    _agrees[kind] = _same(batch, theirs)
    return theirs


def _same(ours: Any, theirs: Any) -> bool:
    return (type(ours), list(ours)) == (type(theirs), list(theirs)) and all(
        value.dtype is theirs[key].dtype and torch.equal(value, theirs[key]) for key, value in ours.items()
    )


@functools.lru_cache(maxsize=16)
def _pads(
    names: tuple[str, ...], fillers: tuple[int, int], side: Any, multiple: int | None
) -> dict[str, Pad]:
    values = {"token_type_ids": fillers[1], "special_tokens_mask": 1, names[0]: fillers[0]}
    values |= {_MASK: 0} if _MASK in names else {}
    multiple = 1 if multiple is None else multiple
    return {key: Pad(value, side=side, multiple_of=multiple) for key, value in values.items()}


def _padded(samples: list[Any], pool: "Pool | None", ids: str, pads: dict[str, Pad]) -> Any:
    keys = tuple(samples[0])
    columns = {key: [sample[key] for sample in samples] for key in keys}
    lengths = list(map(len, columns[ids]))
    if pads[ids].value < 0 or not min(lengths):
        return None
    if _MASK in pads and _MASK not in columns:
        ones = np.ones(max(lengths), np.int64)
        columns[_MASK] = [ones[:length] for length in lengths]
    batch, are_lists = {}, type(columns[ids][0]) is list
    for key, column in columns.items():
        kinds = set(map(type, column))
        if key in pads:
            is_made_here = key not in keys
            if not is_made_here and (
                kinds != {list} if are_lists else not kinds < {torch.Tensor, np.ndarray}
            ):
                return None
            if list(map(len, column)) != lengths:
                return None
        elif kinds == {float}:
            batch[key] = torch.tensor(column)
            continue
        elif kinds == {torch.Tensor} and not are_lists and column[0].is_floating_point():
            if len({(value.shape, value.dtype) for value in column}) > 1 or not column[0].numel():
                return None  # After an empty first row, torch.tensor would drop the others.
            batch[key] = torch.tensor([value.tolist() for value in column])
            continue
        elif kinds != {int} and (kinds != {torch.Tensor} or are_lists):
            return None
        builder = Builder(pool, len(column), pads.get(key), False)
        builder.extend(column)
        values = builder.finish()
        if (
            builder.fallbacks
            or values.dtype not in (torch.int64, torch.int32, torch.int8)
            or not values.numel()
        ):
            return None
        if key in pads and values.ndim != 2:
            return None
        batch[key] = values.long()
    for key in _LABELS:
        if key in batch:
            batch["labels"] = batch.pop(key)
    return _tokenizers().BatchEncoding(batch)
