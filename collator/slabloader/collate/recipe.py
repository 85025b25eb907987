"""A Recipe says how samples become a batch. The Collator and the DataLoader both go through this."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from slabloader import messages
from slabloader.collate.backend import Builder, stack_natively
from slabloader.collate.fallback import Labels
from slabloader.collate.padding import pad_tree
from slabloader.collate.placement import begin_lending, call_collate, lend
from slabloader.errors import HAS_HISTORY
from slabloader.known.arrow import TableBatch
from slabloader.known.collation import KnownCollator
from slabloader.slabs.backend import Pool
from slabloader.torch_internals import (
    active_mode,
    replace_tensor_handler,
    stack_in_torch,
    warn_of_missing_names,
)

WHOLE_BATCH, OWN_FUNCTION = "batch", "collate_fn "  # A custom function's fallback has this field and prefix.


class Recipe:
    def __init__(self, fn: Callable[[Any], Any] | None = None, pad: Mapping[Any, Any] | None = None) -> None:
        if fn is not None and not callable(fn):
            raise TypeError(f"A collate function must be callable, but got {fn!r}. Padding goes in pad=.")
        if fn is not None and pad is not None:
            raise ValueError("Collator takes fn or pad, not both: fn runs instead of the collator that pads.")
        warn_of_missing_names()
        self.fn = None if fn is default_collate else fn
        self.pad = pad_tree(pad)
        self.known = KnownCollator(self.fn, True)

    def with_fast_samples(self, fast: bool | str) -> "Recipe":
        recipe = copy.copy(self)
        recipe.known = KnownCollator(self.fn, fast)
        return recipe

    @property
    def bypass(self) -> str | None:
        """This is the reason in `fallbacks`, if the user's function runs in the place of our collator."""
        if self.fn is None or self.fn is default_convert or self.known.collation():
            return None
        fn = self.fn.func if isinstance(self.fn, functools.partial) else self.fn
        return OWN_FUNCTION + (fn.__name__ if inspect.isroutine(fn) else type(fn).__name__)

    def collate(
        self, samples: Any, pool: "Pool | None", labels: Labels = None, bare: bool = False
    ) -> tuple[Any, Builder | None]:
        """Returns the batch, and the Builder that knows about it, unless another function made it."""
        is_table = type(samples) is TableBatch
        may_be_known = self.fn is not None or (is_table and self.pad is None)
        if may_be_known and (batch := self.known.collate(samples, pool)) is not None:
            return batch, None
        if is_table:
            samples = samples.samples()
        if self.fn is not None:
            return call_collate(self.fn, samples, pool), None
        if not isinstance(samples, list | tuple):  # What __getitems__ returns can be anything.
            if self.pad is None:
                return default_collate(samples), None
            samples = list(samples)
        elif type(samples) is list and samples and type(samples[0]) is str and self.pad is None:
            return default_collate(samples), None  # That is the list itself.
        builder = Builder(pool, len(samples), self.pad, False)
        builder.extend(samples)
        return builder.finish(labels, bare), builder


def _as_in_a_worker(stacked: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Torch's workers stack in C order and in the first row's dtype. A cast that ruins values is not made."""
    if stacked.dtype is not dtype and torch.can_cast(stacked.dtype, dtype):
        wide = torch.Tensor.as_subclass(stacked, torch.Tensor)
        back = wide.to(dtype).to(wide.dtype)
        rounds = dtype.is_floating_point or dtype.is_complex
        if wide.is_meta or (
            torch.equal(back.isfinite(), wide.isfinite()) if rounds else torch.equal(back, wide)
        ):
            stacked = stacked.to(dtype)
    if stacked.ndim < 5 or stacked.stride() == torch.empty(stacked.shape, device="meta").stride():
        return stacked
    return stacked.clone(memory_format=torch.contiguous_format)


def stack_into(pool: "Pool | None") -> None:
    """In a worker, makes default_collate stack into `pool`, where torch's handler would use /dev/shm."""

    def stack(batch: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
        stacked = None if active_mode() else stack_natively(pool, batch)
        if stacked is not None:
            return lend(stacked)
        stacked = stack_in_torch(batch)
        if stacked.requires_grad and type(stacked) is not torch.Tensor:  # The transport lets these pass.
            raise RuntimeError(HAS_HISTORY)
        return _as_in_a_worker(stacked, batch[0].dtype) if isinstance(stacked, torch.Tensor) else stacked

    replace_tensor_handler(stack)
    begin_lending()


def report_fallback(field: str, reason: str) -> None:
    messages.warn(f"{field} is collated by torch, which is slower. The reason: {reason}.")
