"""What the loader asks of a plan, and what it tells a planner."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Allocate = Callable[[tuple[int, ...], torch.dtype], Any]  # gives a Field
SeedOf = Callable[[int], int] | None  # under sample seeding, the seed of torch's generator for each row
Step = tuple[str, str | None]  # its name, and why it is not fast


class Declined(Exception):
    """Its text finishes the sentence "This is not fast, because"."""


def _read_each(source: Any, rows: list[int]) -> list[Any]:
    return [source[row] for row in rows]


class Needs(NamedTuple):
    why_no_batches: str | None = None  # why the loader wants single samples
    shows_samples: bool = False  # The program sees them, so even their strides must be the library's.
    is_concurrent: bool = False
    cache: Any = None  # a PixelCache
    read: Callable[[Any, list[int]], list[Any]] = _read_each  # the loader's own shows each row's progress
    is_batched: bool = True
    verifies: bool = False
    takes_columns: bool = False  # The collator may take a table's columns in the place of its rows.


class Plan:
    """This base leaves everything to the dataset."""

    has_batches = False  # It may be called for a whole batch.
    has_samples = False  # It may be indexed in the dataset's place.
    has_items = False  # It may stand in for the dataset's __getitems__.
    is_known = False  # None of the program's own code runs for a sample.
    is_quick = False  # Several workers would gain nothing by sharing a batch.
    uses_cache = False  # of pixels, if there is one
    keeps_strides = False  # Its samples have even the strides of the dataset's own.

    def __init__(self, steps: Sequence[Step] = ()) -> None:
        self.steps = list(steps)

    def holds(self) -> bool:
        """Whether all is as it was when this was planned."""
        return True

    def __call__(self, indices: Indices, allocate: Allocate, threads: int, seed_of: SeedOf = None) -> Any:
        """What `default_collate` would make of the samples, as a list or a dict of Fields.

        Where single samples must decide, it returns None or raises. It has then drawn nothing.
        """
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    def items(self, indices: Indices) -> Any:
        """Where the dataset must decide, it raises."""
        raise NotImplementedError

    def without_the_programs_code(self, index: Any) -> tuple[tuple[Any, ...], bool]:
        """The first fields of a sample, as far as they need none of it, and whether those are all."""
        raise NotImplementedError
