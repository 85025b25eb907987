"""The compiled parts. Without them nothing is planned, so the names that are None here are never used."""

from typing import TYPE_CHECKING

from slabloader.system.native import NATIVE

if TYPE_CHECKING or NATIVE:
    from slabloader.known._draws import Planner, Twister
    from slabloader.known._guard import ABSENT, all_hold, member
else:
    ABSENT = Planner = Twister = all_hold = member = None

__all__ = ["ABSENT", "Planner", "Twister", "all_hold", "member"]
