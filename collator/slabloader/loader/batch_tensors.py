"""Finds the tensors of a batch, in containers and objects of any type, and makes a copy with others there.

The garbage collector knows what each object holds. A copy is built from the object's own storage, and never
by its class's code, since a constructor or a __getstate__ may drop or convert what it is given.
"""

import collections
import copy
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
# These are no data, and through them the whole program could be reached.
_PROGRAM = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(types.FrameType, types.GeneratorType, torch.nn.Module, torch.utils.data.Dataset),
)
_MAPPINGS = (dict, collections.UserDict)  # Their own `to`, if any, is only a loop over their values.
_BUILT_IN = frozenset({
    *(dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque),
    *(tuple, frozenset, types.MappingProxyType, types.SimpleNamespace, np.ndarray, object),
})  # fmt: skip


def _edges(root: Any, is_leaf: Callable[[Any], bool]) -> Iterator[tuple[Any, Any]]:
    """Yields each holder with each thing that it holds, from [root] down to the leaves."""
    pending, seen = [[root]], set()
    while pending:
        holder: Any = pending.pop()
        is_array = issubclass(type(holder), np.ndarray) and holder.dtype.kind == "O"
        children = list(holder.flat) if is_array else gc.get_referents(holder)
        if _SCALARS.issuperset(map(type, children)):
            continue
        for child in children:
            if type(child) not in _SCALARS:
                yield holder, child
                if id(child) not in seen:
                    seen.add(id(child))
                    if not (issubclass(type(child), _PROGRAM) or is_leaf(child)):
                        pending.append(child)


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)


def _is_leaf(value: Any) -> bool:
    """A leaf is a tensor, or an object that moves its own, such as a graph or a PackedSequence."""
    if (kind := type(value)) in _BUILT_IN:
        return False
    return _is_tensor(value) or (
        callable(getattr(kind, "to", None))
        and not issubclass(kind, _MAPPINGS)
        # Another `to` may convert units.
        and any(_is_tensor(child) for _, child in _edges(value, _is_tensor))
    )


class Tree:
    """Takes a batch apart into its leaves and the objects that lead to them. It never changes the batch."""

    def __init__(self, batch: Any, is_leaf: Callable[[Any], bool] = _is_leaf) -> None:
        self.batch, self.leaves = batch, list[Any]()

        def visit(value: Any) -> bool:
            if found := is_leaf(value):
                self.leaves.append(value)
            return found

        self._edges, holders = list(_edges(batch, visit)), collections.defaultdict(list)
        for holder, child in self._edges:
            holders[id(child)].append(id(holder))
        self._branches: set[int] = set()
        pending = [id(leaf) for leaf in self.leaves]
        while pending:
            pending += (new := set(holders[pending.pop()]) - self._branches)
            self._branches |= new

    def repeated(self, matters: Callable[[Any], bool]) -> bool:
        """Tells whether two paths lead to one holder of leaves, or to one leaf that matters."""
        wanted = self._branches.union(map(id, filter(matters, self.leaves)))
        reached = [id(child) for _, child in self._edges if id(child) in wanted]
        return len(reached) > len(set(reached))

    def holder_types(self) -> set[type]:
        """Returns the types of the objects that lead to a leaf."""
        return {type(holder) for holder, _ in self._edges if id(holder) in self._branches}

    def with_leaves(self, leaves: list[Any]) -> Any:
        """Returns a copy with these leaves. Whatever holds no leaf is shared with the batch."""
        return self._copy(self.batch, dict(zip(map(id, self.leaves), leaves, strict=True)))

    def _copy(self, value: Any, copies: dict[int, Any]) -> Any:
        if id(value) in copies or id(value) not in self._branches:
            return copies.get(id(value), value)
        kind: Any = type(value)
        base: Any = next(each for each in kind.__mro__ if each in _BUILT_IN)
        if base is types.MappingProxyType:
            return base(self._copy(gc.get_referents(value)[0], copies))
        if base in (tuple, frozenset):
            items = [self._copy(item, copies) for item in base.__iter__(value)]
            if hasattr(kind, "n_sequence_fields"):  # It is a named tuple of C's, as from torch.max.
                return kind(items)
            new = copies.setdefault(id(value), _new(base, kind, items))  # A cycle may have made it by now.
        else:
            new = copies[id(value)] = value.copy() if base is np.ndarray else _new(base, kind)
            self._copy_items(base, value, new, copies)
        if kind not in (dict, list, tuple):
            self._copy_attributes(value, new, copies)
        return new

    def _copy_items(self, base: Any, value: Any, new: Any, copies: dict[int, Any]) -> None:
        if issubclass(base, dict):
            for key, item in base.items(value):
                base.__setitem__(new, self._copy(key, copies), self._copy(item, copies))
        elif base is np.ndarray:
            for at, item in np.ndenumerate(value):
                new[at] = self._copy(item, copies)
        elif base in (list, set, collections.deque):
            limit = [value.maxlen] if base is collections.deque else []
            base.__init__(new, [self._copy(item, copies) for item in base.__iter__(value)], *limit)

    def _copy_attributes(self, value: Any, new: Any, copies: dict[int, Any]) -> None:
        if type(value).__dictoffset__:
            if (attributes := object.__getattribute__(value, "__dict__")) is value:
                object.__setattr__(new, "__dict__", new)
            else:
                own = object.__getattribute__(new, "__dict__")
                own.update((name, self._copy(item, copies)) for name, item in attributes.items())
        for name, slot in (each for kind in type(value).__mro__ for each in vars(kind).items()):
            if type(slot) is types.MemberDescriptorType and name != "__dict__":
                try:
                    item = slot.__get__(value)
                except AttributeError:  # It was never set.
                    continue
                slot.__set__(new, self._copy(item, copies))


def _new(base: Any, kind: Any, *arguments: Any) -> Any:
    try:
        return base.__new__(kind, *arguments)
    except TypeError:
        raise TypeError(
            f"device= cannot move the tensors inside a {kind.__name__}, of which no copy can be made. Have "
            "the dataset or collate_fn return them in a list, a dict, or an object with a `to` method."
        ) from None


def tensors_of(value: Any) -> Tree:
    """Takes every tensor for a leaf, also those in an object that has its own `to`."""
    return Tree(value, _is_tensor)


def copy_around_tensors(value: Any) -> Any:
    """Makes a deep copy of just those parts that lead to a tensor."""
    tree = tensors_of(value)
    return copy.deepcopy(value, {id(each): each for _, each in tree._edges if id(each) not in tree._branches})
