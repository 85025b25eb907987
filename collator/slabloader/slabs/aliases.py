"""Finds the tensors of a batch that overlap, so that a write to one still shows in the others."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import torch

_ALIGNMENT = 16  # This is the size of the widest dtype.
# The bytes between a view's elements travel with it. Beyond this, views of a dataset's one huge tensor
# would carry all of it in every batch.
_MOST_GROWTH, _ALWAYS_AFFORDABLE = 4, 1 << 20


class Span(NamedTuple):
    """A span is a range of one storage's bytes, with the tensors that lie in it."""

    start: int
    stop: int
    tensors: list[torch.Tensor]


def span_of(tensor: torch.Tensor) -> Span:
    last = sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    first, size = int(tensor.storage_offset()), tensor.element_size()
    return Span(first * size, (first + last + 1) * size, [tensor])


def is_affordable(span: Span) -> bool:
    needed = sum([each.nbytes for each in span.tensors])
    return span.stop - span.start <= max(_MOST_GROWTH * needed, _ALWAYS_AFFORDABLE * (len(span.tensors) > 1))


def _merged(tensors: list[torch.Tensor]) -> Iterator[Span]:
    span, *others = sorted(map(span_of, tensors), key=lambda each: each.start)
    for other in others:
        if other.start < span.stop:
            span.tensors.extend(other.tensors)
            span = Span(span.start, max(span.stop, other.stop), span.tensors)
        else:
            yield span
            span = other
    yield span


def overlaps(tensors: list[torch.Tensor]) -> Iterator[Span]:
    """As in torch, only tensors of one storage count."""
    by_storage = collections.defaultdict(list)
    for tensor in tensors:
        by_storage[tensor.untyped_storage()].append(tensor)
    for views in by_storage.values():
        if len(views) > 1:
            views = [each for each in views if each.numel() and not each.is_conj() and not each.is_neg()]
        for span in _merged(views) if len(views) > 1 else ():
            if len(span.tensors) > 1 and is_affordable(span):
                yield span._replace(start=span.start - span.start % _ALIGNMENT)
