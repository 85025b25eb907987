from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

MOST_DEPTH: int

@final
class Chunks:
    def __init__(self, batches: list[Any], columns: int) -> None: ...
    def exported(self, numbers: list[int]) -> list[Any]:
        """A capsule for each of these record batches, which keeps its buffers alive."""

@final
class ColumnReader:
    def __init__(self, position: int, levels: Sequence[int], dtype: DTypeLike) -> None:
        """`levels` are those of `arrow_type`. That column of every chunk must be of just that type."""

    def read(
        self, chunks: list[Any], rows: list[int]
    ) -> tuple[NDArray[Any], NDArray[np.int64] | None] | None:
        """The values and the lengths of a Column. None where `arrow_find` refuses a row."""

def read_text(chunks: list[Any], rows: list[int], position: int, offsets: int) -> list[str] | None: ...
