"""Compares our batches with default_collate's, down to container types, strides and bits."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.utils.data import default_collate

from slabloader import Collator
from slabloader.collate._builder import Builder
from slabloader.slabs._pool import Pool


def as_list(samples, pad=None):
    return Collator(pad=pad)(samples)


def as_stream(samples, pad=None, spare_rows=2):
    """As the drop-in collates. A batch that skipped bad samples ends short of its capacity."""
    builder = Builder(Pool(False), len(samples) + spare_rows, Collator(pad=pad).recipe.pad, True)
    builder.extend(samples)
    return builder.finish()


def _bits(tensor):
    plain = tensor.as_subclass(torch.Tensor).detach().resolve_conj().resolve_neg()
    return plain.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        for name in ("dtype", "shape", "device", "layout", "requires_grad"):
            assert getattr(ours, name) == getattr(theirs, name), name
        if theirs.is_quantized or theirs.layout is not torch.strided:
            assert torch.equal(ours.to_dense().dequantize(), theirs.to_dense().dequantize())
        elif theirs.numel() and not theirs.is_meta:
            assert ours.stride() == theirs.stride()
            assert torch.equal(_bits(ours), _bits(theirs))
    elif isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape, ours.tolist()) == (theirs.dtype, theirs.shape, theirs.tolist())
    elif isinstance(theirs, Mapping):
        assert list(ours) == list(theirs)
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, Sequence) and not isinstance(theirs, str | bytes):
        for our_item, their_item in zip(ours, theirs, strict=True):
            assert_same(our_item, their_item)
    elif dataclasses.is_dataclass(theirs):
        assert_same(vars(ours), vars(theirs))
    else:
        assert ours is theirs or ours == theirs


def outcome(collate, samples):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of read-only arrays and of slow lists
        try:
            return collate(samples)
        except Exception as error:
            return error


def assert_like_torch(collate, samples):
    """The same batch, or an error that the same `except` clause catches. Returns torch's outcome."""
    theirs, ours = outcome(default_collate, samples), outcome(collate, samples)
    if isinstance(theirs, Exception):
        assert isinstance(ours, type(theirs)), f"{ours!r}, but torch raised {theirs!r}"
    elif isinstance(ours, Exception):
        raise ours
    else:
        assert_same(ours, theirs)
    return theirs
