"""What a cache takes for the position of a sample."""

import operator
from typing import Any


def position_of(index: Any) -> int:
    if getattr(index, "ndim", 0):  # Torch would take tensor([3]) for 3, but it asks for a batch of one.
        raise TypeError
    return operator.index(index)


def in_range(position: int, length: int) -> int:
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of range for a dataset of length {length}")
    return position % length
