from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabloader.slabs._field import Field
from slabloader.slabs._pool import Pool

_Ints = NDArray[np.int64]

def join_ints(rows: list[Any]) -> tuple[_Ints, _Ints] | None:
    """The values and the lengths. None unless the rows are lists of plain ints that fit int64."""

def join(
    pool: Pool | None, rows: list[Any], axis: int = 0, increments: _Ints | None = None
) -> tuple[Field, _Ints] | None:
    """Concatenates along the axis 0 or -1, adds each row's increment to it, and also gives the lengths.

    A row without axes has the length 1. None unless all are plain tensors, or arrays, of one dtype that fit
    together. None also where the result is empty, or where torch might give it other strides.
    """

def spread(pool: Pool | None, values: _Ints, lengths: _Ints, width: int, fill: int, left: bool) -> Field:
    """One row of `width` for each length. With `left`, the fill comes first."""
