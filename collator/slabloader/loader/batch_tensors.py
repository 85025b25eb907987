"""Finds the tensors of a batch, in containers and objects of any type, and makes a copy with others there.

The garbage collector knows what each object holds, and pickle knows how to build one like it, so no type
of container is named here.
"""

import collections
import gc
import io
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
# These are no data, and through them the whole program could be reached.
_PROGRAM = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(types.FrameType, types.GeneratorType, torch.nn.Module),
)
_MAPPINGS = (dict, collections.UserDict)  # their own `to`, if any, is only a loop over their values


def _edges(root: Any, is_leaf: Callable[[Any], bool]) -> Iterator[tuple[Any, Any]]:
    """Each holder with each thing that it holds, from [root] down to the leaves."""
    pending, seen = [[root]], set()
    while pending:
        holder = pending.pop()
        is_array = isinstance(holder, np.ndarray) and holder.dtype.kind == "O"
        for child in holder.flat if is_array else gc.get_referents(holder):  # type: ignore[attr-defined]
            if type(child) not in _SCALARS:
                yield holder, child
                if id(child) not in seen:
                    seen.add(id(child))
                    if not (issubclass(type(child), _PROGRAM) or is_leaf(child)):
                        pending.append(child)


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)


def _is_leaf(value: Any) -> bool:
    """A tensor, or an object that knows how to move its own, such as a graph or a PackedSequence."""
    if (kind := type(value)) is types.MappingProxyType or _is_tensor(value):
        return True
    return (
        callable(getattr(kind, "to", None))
        and not issubclass(kind, _MAPPINGS + _PROGRAM)
        and any(_is_tensor(child) for _, child in _edges(value, _is_tensor))  # `to` may convert units
    )


def map_leaves(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Changes nothing in place. Whatever holds no leaf that `function` replaces is shared with `batch`."""
    replaced: dict[int, Any] = {}

    def visit(value: Any) -> bool:
        if not _is_leaf(value):
            return False
        if type(value) is types.MappingProxyType:  # which cannot be pickled
            replaced[id(value)] = types.MappingProxyType(map_leaves(dict(value), function))
        elif (new := function(value)) is not value:
            replaced[id(value)] = new
        return True

    edges, holders = list(_edges(batch, visit)), collections.defaultdict(list)
    for holder, child in edges:
        holders[id(child)].append(id(holder))
    shared, changed = {id(child): child for _, child in edges}, list(replaced)
    while changed:
        changed += [holder for holder in holders[changed.pop()] if shared.pop(holder, None) is not None]
    return _rebuilt(batch, shared | replaced)


def _rebuilt(batch: Any, known: dict[int, Any]) -> Any:
    """A copy of it, but that each object whose id is `known` gives way to what stands there."""
    if id(batch) in known:
        return known[id(batch)]
    file = io.BytesIO()
    _Pickler(file, known).dump(batch)
    file.seek(0)
    return _Unpickler(file, known).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, known: dict[int, Any]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_id(self, value: Any) -> int | None:
        return id(value) if id(value) in self._known else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, known: dict[int, Any]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_load(self, key: int) -> Any:
        return self._known[key]
