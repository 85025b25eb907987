"""A wrapper that hands on unknown attributes hands on __getitems__, and torch then skips its __getitem__.

The rule: the fetcher has found a __getitems__ that neither the dataset nor its class stores, and the class
has a __getitem__ of the program's own.
"""

import types

from slabloader.introspect.code import is_library_code
from slabloader.introspect.stored import attributes_of, member
from slabloader.loader.checks.base import Check, with_place

_MOST_ATTRIBUTES = 256


def is_bypassed(dataset: object) -> bool:
    kind = type(dataset)
    single = member(kind, "__getitem__")
    return (
        member(kind, "__getitems__") is None
        and type(single) is types.FunctionType
        and not is_library_code(single.__code__)
        and "__getitems__" not in attributes_of(dataset, _MOST_ATTRIBUTES)
    )


class BypassedWrapper(Check):
    def weigh(self, worker: int, evidence: None, batch: object) -> str:
        kind = type(self._config.dataset)
        name = kind.__name__
        return (
            f"{with_place(f'{name}.__getitem__', kind.__getitem__)} never runs: {name} forwards __getitems__ "
            "to the dataset that it wraps, and a loader prefers that method. So the batches lack whatever "
            f"{name} does to a sample. Add `__getitems__ = None` to the class {name}, or give it a "
            "__getitems__ of its own."
        )
