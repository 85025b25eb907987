from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

MOST_DEPTH: int

@final
class ColumnReader:
    def __init__(self, chunk_at: Callable[[int], Any], levels: Sequence[int], dtype: DTypeLike) -> None:
        """`levels` are those of `arrow_type`. Every chunk must be a pyarrow array of just that type."""

    def read(
        self, chunks: list[int], rows: list[int]
    ) -> tuple[NDArray[Any], NDArray[np.int64] | None] | None:
        """The values and the lengths of a Column. None where `arrow_find` refuses a row."""
