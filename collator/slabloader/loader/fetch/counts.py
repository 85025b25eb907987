"""The whole numbers that a sampler or stream with no state_dict carries from one epoch into the next.

Between epochs no batch has been delivered that a replay could be compared with. So a state holds these
numbers, and a resume that finds others is refused.
"""

import functools

from slabloader.introspect.code import codes_of, mentioned_from, uses_in
from slabloader.introspect.stored import member


def counts_of(thing: object, only_increments: bool = False) -> dict[str, int]:
    """Returns the whole numbers that its code for iterating assigns. It runs none of that code."""
    stores = _stores(type(thing))  # type: ignore[arg-type]
    names = (name for name, is_increment in stores.items() if is_increment or not only_increments)
    return {name: value for name in names if type(value := _read(thing, name)) is int}


def lost_count(what: str, name: str, saved: int) -> str:
    return (
        f"The {what} carries `{name}` from one epoch into the next, and has no state_dict() to restore it "
        "from, so to go on could lose or repeat samples. Give it a state_dict() and a load_state_dict() that "
        f"hold it, or set it to {saved} before iter(). To start afresh, call load_state_dict({{}})."
    )


def _read(thing: object, name: str) -> object:
    if hasattr(type(member(type(thing), name)), "__get__"):
        return None
    try:
        return object.__getattribute__(thing, name)
    except AttributeError:
        return None


@functools.lru_cache(256)
def _stores(kind: type) -> dict[str, bool]:
    """Tells for each assigned attribute whether it is read before every assignment, as by `+=`."""
    stores: dict[str, bool] = {}
    for method in sorted(mentioned_from(kind, ["__iter__", "__next__"]) - {"__init__"}):
        for code in codes_of(kind, method):
            read = set[str]()
            for use in uses_in(code):
                if use.kind == "load":
                    read.add(use.name)
                elif use.kind == "store":
                    stores[use.name] = stores.get(use.name, True) and use.name in read
                    read.discard(use.name)
    return stores
