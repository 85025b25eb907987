"""A wrapper that hands on unknown attributes hands on __getitems__, and torch then skips its __getitem__."""

import dis
import itertools
import types
from typing import Any

from torch.utils.data import StackDataset, Subset

from slabloader.loader.checks.base import Beginning, Check
from slabloader.loader.checks.columns import parts_of
from slabloader.loader.config import Config

_DEEPEST, _MOST_PARTS = 8, 16
_ABSENT = object()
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


def _member(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _ABSENT)


def _attributes(dataset: Any) -> dict[str, Any]:
    return object.__getattribute__(dataset, "__dict__") if type(dataset).__dictoffset__ else {}


def _forwards_to(dataset: Any) -> Any:
    """The object that its __getattr__ hands any name on to, going by its code. To call it may open files."""
    function = _member(type(dataset), "__getattr__")
    if type(function) is not types.FunctionType or "__getitems__" in _attributes(dataset):
        return None
    names, texts = (
        function.__code__.co_names,
        [each for each in function.__code__.co_consts if type(each) is str],
    )
    if "getattr" not in names or {"startswith", "__getitems__"}.intersection([*names, *texts]):
        return None
    inner = [each for name, each in _attributes(dataset).items() if name in names or name in texts]
    return inner[0] if len(inner) == 1 else None


def _reader_of_batches(dataset: Any, depth: int) -> Any:
    """The object whose __getitems__ a loader finds on this one."""
    if (own := _member(type(dataset), "__getitems__")) is not _ABSENT:
        return dataset if type(own) is types.FunctionType else None
    inner = _forwards_to(dataset) if depth else None
    return None if inner is None else _reader_of_batches(inner, depth - 1)


def _bypassed(dataset: Any, path: str, depth: int = _DEEPEST) -> str | None:
    if not depth or (owner := _reader_of_batches(dataset, depth)) is None:
        return None
    if owner is not dataset:
        if type(single := _member(type(dataset), "__getitem__")) is not types.FunctionType:
            return None
        if _only_hands_on(single):
            return _bypassed(_forwards_to(dataset), f"the dataset inside {path}", depth - 1)
        code, name = single.__code__, type(dataset).__name__
        return (
            f"{name}.__getitem__ ({code.co_filename}:{code.co_firstlineno}) never runs: {path} forwards "
            f"__getitems__ to the {type(owner).__name__} that it wraps, and a loader prefers that method. So "
            f"the batches lack whatever {name} does to a sample. Add `__getitems__ = None` to the class "
            f"{name}, or give it a __getitems__ of its own."
        )
    method = _member(type(dataset), "__getitems__")
    if method is Subset.__getitems__:
        return _bypassed(_attributes(dataset).get("dataset"), f"{path}.dataset", depth - 1)
    if method is StackDataset.__getitems__:
        parts = itertools.islice(parts_of(_attributes(dataset).get("datasets")) or (), _MOST_PARTS)
        found = (_bypassed(part, f"{path}.datasets[{key!r}]", depth - 1) for key, part in parts)
        return next(filter(None, found), None)
    return None


class BypassedWrapper(Check):
    def begin(self, config: Config, beginning: Beginning) -> str | None:
        return _bypassed(config.dataset, "dataset") if config.batched and not config.is_stream else None
