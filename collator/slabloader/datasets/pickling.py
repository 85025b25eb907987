"""How a column reaches another process."""

from typing import Any


def pack_column(column: Any) -> Any:
    return column


def unpack_column(packed: Any) -> Any:
    return packed
