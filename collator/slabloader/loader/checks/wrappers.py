"""A wrapper that hands on unknown attributes hands on __getitems__, and torch then skips its __getitem__."""

import dis
import types
from typing import Any

from torch.utils.data import StackDataset, Subset

from slabloader.loader.checks.base import Beginning, Check, Loaded, Probe
from slabloader.loader.config import Config

_NO_WORK = ("LOAD_", "STORE_FAST", "CALL", "PRECALL", "PUSH_NULL", "RESUME", "RETURN_VALUE", "BINARY_SUBSCR")


def _only_hands_on(function: Any) -> bool:
    """Whether it is `return self.inner[index]` or the like, so that nothing is lost when it is skipped."""
    lookups = calls = 0
    for step in dis.get_instructions(function):
        is_lookup = step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"
        if not (is_lookup or step.opname.startswith(_NO_WORK)):
            return False
        lookups += is_lookup
        calls += step.opname.startswith("CALL")
    names = function.__code__.co_names
    return lookups + calls - ("int" in names) == 1 and (lookups == 1 or "__getitem__" in names)


def _bypassed(dataset: Any, path: str) -> str | None:
    batched: Any = getattr(dataset, "__getitems__", None)
    if type(batched) is not types.MethodType:
        return None
    owner: Any = batched.__self__
    if owner is not dataset:
        single = getattr(type(dataset), "__getitem__", None)
        is_elsewhere = not hasattr(type(dataset), "__getitems__") and hasattr(type(owner), "__getitem__")
        if not is_elsewhere or type(single) is not types.FunctionType:
            return None
        if _only_hands_on(single):
            return _bypassed(owner, f"the dataset inside {path}")
        code, name = single.__code__, type(dataset).__name__
        return (
            f"{name}.__getitem__ ({code.co_filename}:{code.co_firstlineno}) never runs: {path} forwards "
            f"__getitems__ to the {type(owner).__name__} that it wraps, and a loader prefers that method. So "
            f"the batches lack whatever {name} does to a sample. Add `__getitems__ = None` to the class "
            f"{name}, or give it a __getitems__ of its own."
        )
    if batched.__func__ is Subset.__getitems__:
        return _bypassed(dataset.dataset, f"{path}.dataset")
    if batched.__func__ is StackDataset.__getitems__:
        parts = (
            dataset.datasets.items() if isinstance(dataset.datasets, dict) else enumerate(dataset.datasets)
        )
        return next(filter(None, (_bypassed(part, f"{path}.datasets[{key!r}]") for key, part in parts)), None)
    return None


def _warning(config: Config) -> str | None:
    return _bypassed(config.dataset, "dataset") if config.batched and not config.is_stream else None


class _Lookup(Probe):
    """A __getattr__ may open files, so it is run only in a process where the loader runs it anyway."""

    _has_looked = False

    def look(self, loaded: Loaded) -> str | None:
        has_looked, self._has_looked = self._has_looked, True
        return None if has_looked else _warning(self._config)


class BypassedWrapper(Check):
    probe = _Lookup

    def begin(self, config: Config, beginning: Beginning) -> str | None:
        return None if config.workers else _warning(config)

    def weigh(self, worker: int, evidence: str, batch: Any) -> str:
        return evidence
