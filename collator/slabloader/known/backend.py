"""The compiled parts. Without them nothing is planned, so the names that are None here are never used."""

from typing import TYPE_CHECKING

from slabloader.system.native import NATIVE

if TYPE_CHECKING or NATIVE:
    from slabloader.known._arrow import MOST_DEPTH, Chunks, ColumnReader, read_text
    from slabloader.known._draws import Planner, Twister
    from slabloader.known._guard import ABSENT, all_hold, member
    from slabloader.known._ragged import join, join_ints, spread
else:
    ABSENT = MOST_DEPTH = Chunks = ColumnReader = Planner = Twister = None
    all_hold = join = join_ints = member = read_text = spread = None

__all__ = ["ABSENT", "MOST_DEPTH", "Chunks", "ColumnReader", "Planner", "Twister"]
__all__ += ["all_hold", "join", "join_ints", "member", "read_text", "spread"]
