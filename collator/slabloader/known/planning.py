"""Finds the plan for a dataset. To teach the loader a new kind of dataset, add its planner here."""

from collections.abc import Callable
from typing import Any

from slabloader.errors import is_from_a_handler
from slabloader.known.arrow import plan_table
from slabloader.known.gather import plan_gather
from slabloader.known.pictures import NOT_KNOWN, plan_pictures
from slabloader.known.plan import Declined, Needs, Plan
from slabloader.known.wrappers import innermost
from slabloader.system.native import NATIVE

# Each returns None for a dataset that is not of its kind.
_PLANNERS: list[Callable[[Any, Needs], Plan | None]] = [plan_gather, plan_pictures, plan_table]


def plan_for(dataset: Any, needs: Needs) -> Plan:
    """It runs none of the program's own code, and draws no random number."""
    try:
        if not NATIVE:
            raise Declined("the compiled kernels are for Linux")
        for planner in _PLANNERS:
            if (plan := planner(dataset, needs)) is not None:
                return plan
        raise Declined(NOT_KNOWN)
    except Declined as reason:
        return left_alone(dataset, str(reason))
    except Exception as error:  # A program can put anything anywhere, and its library may well accept that.
        if is_from_a_handler(error):
            raise
        return left_alone(dataset, f"it is not built as we expect ({error!r})")


def left_alone(dataset: Any, reason: str) -> Plan:
    return Plan([(type(innermost(dataset)).__name__, reason)])
