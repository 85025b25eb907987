from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

def check_indices(indices: NDArray[np.int64], length: int) -> None:
    """Raises IndexError unless every index is in [-length, length)."""

def look_up(sequence: Sequence[Any], indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """[sequence[i] for i in indices], for a sequence of integers."""

def has_arithmetic(source_type: str, target_type: str) -> bool:
    """Types are NumPy's kind and size, such as "u1"."""

class Rows:
    """The rows of strided memory that `owner` keeps alive. Strides are in bytes."""

    def __init__(
        self,
        owner: object,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int],
        item_bytes: int,
        per_channel: bool = False,
    ) -> None: ...
    def use_arithmetic(
        self,
        source_type: str,
        target_type: str,
        divide: NDArray[Any] | None,
        mean: NDArray[Any] | None,
        std: NDArray[Any] | None,
    ) -> None:
        """Operands are contiguous, of the target type; mean and std hold one value per channel."""

    def use_table(self, table: NDArray[Any]) -> None:
        """`table` is contiguous: for each channel, the results for the 256 bytes."""

    def write(self, indices: NDArray[np.int64], address: int, threads: int) -> None: ...
