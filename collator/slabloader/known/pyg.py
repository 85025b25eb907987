"""What we know of PyTorch Geometric: how its Collater joins graphs of the class `Data`.

Plain tensors are joined in C. Every other attribute goes to the library's own function for one attribute,
and a batch with any subclass goes to the Collater, since that may count and join in its own way.
"""

import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from slabloader.known.backend import join
from slabloader.known.collation import Collation
from slabloader.known.guard import Guard, code_of
from slabloader.known.plan import Declined
from slabloader.known.registry import COLLATORS, Library
from slabloader.known.same import is_same
from slabloader.slabs.backend import Pool

PYG = Library("torch_geometric", (2, 5), (2, 8))


def _starts(sizes: Any) -> NDArray[np.int64]:
    """Where each begins, and then where the last one ends."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=starts[1:])
    return starts


@COLLATORS.add(PYG, "loader.dataloader", "Collater")
class _Graphs(Collation):
    def __init__(self, fn: Any, guard: Guard) -> None:
        super().__init__(fn, guard)
        data, self._library, storage = (
            sys.modules[f"torch_geometric.data.{name}"] for name in ("data", "collate", "storage")
        )
        self._batch = guard.name_in(sys.modules[type(fn).__module__], "Batch")
        self._data, self._storage = guard.name_in(data, "Data"), guard.name_in(storage, "GlobalStorage")
        guard.include(code_of(type(fn), "__call__"))
        guard.include(code_of(self._batch, "from_data_list"))
        guard.name_in(sys.modules[self._batch.__module__], "collate")
        for name in ("_collate", "get_incs", "repeat_interleave", "_batch_and_ptr"):
            guard.name_in(self._library, name)
        for name in ("__inc__", "__cat_dim__", "num_nodes", "stores"):
            guard.method(self._data, name)
        for name in ("__getitem__", "num_nodes", "can_infer_num_nodes"):
            guard.method(self._storage, name)
        self._batch_class = type(self._batch(_base_cls=self._data))  # Its metaclass is slow to find that.
        self._node_keys = guard.item(vars(storage), "N_KEYS")

    def from_samples(self, samples: list[Any], pool: "Pool | None") -> tuple[Any, Any]:
        if set(map(type, samples)) != {self._data}:
            raise Declined("its samples are not all of the class Data itself")
        stores = [graph._store for graph in samples]
        graphs = [store._mapping for store in stores]
        if set(map(type, stores)) != {self._storage} or len(set(map(tuple, graphs))) != 1:
            raise Declined("its graphs differ in their attributes")
        nodes = self._count_nodes(graphs)
        first_nodes, batch, slices, increments = _starts(nodes), type.__call__(self._batch_class), {}, {}
        store, left_out, followed = batch._store, self.fn.exclude_keys or (), self.fn.follow_batch or ()
        if type(left_out) is str or type(followed) is str:
            raise Declined("it has text in the place of a list of keys")
        for key in graphs[0]:
            if key in left_out or key == "ptr":
                continue
            values = [graph[key] for graph in graphs]
            if key == "num_nodes":
                store._num_nodes, store.num_nodes = values, sum(values)
                continue
            joined = _join(key, values, first_nodes[:-1], pool)
            store[key], slices[key], increments[key] = joined or self._library._collate(
                key, values, samples, stores, True
            )
            if key in followed:
                store[f"{key}_batch"], store[f"{key}_ptr"] = self._library._batch_and_ptr(slices[key])
        if any(getattr(value, "is_cuda", False) for value in store.values()):
            raise Declined("its graphs are on a GPU")
        store.batch = torch.tensor(np.repeat(np.arange(len(graphs)), nodes))
        store.ptr = torch.tensor(first_nodes)
        batch._num_graphs, batch._slice_dict, batch._inc_dict = len(graphs), slices, increments
        return batch, tuple([(key, type(value)) for key, value in graphs[0].items()])

    def _count_nodes(self, graphs: list[dict[str, Any]]) -> list[int]:
        if "num_nodes" in graphs[0]:
            counts = [graph["num_nodes"] for graph in graphs]
            if set(map(type, counts)) == {int}:
                return counts
        elif (key := next(filter(self._node_keys.__contains__, graphs[0]), None)) in ("x", "pos"):
            values = [graph[key] for graph in graphs]
            if set(map(type, values)) == {torch.Tensor}:
                return [value.shape[0] for value in values]
        raise Declined("its graphs have no `x`, `pos` or `num_nodes` to count their nodes by")

    def agrees(self, batch: Any, samples: list[Any]) -> bool:
        ours, theirs = (
            (type(each), vars(each._store) | {"_parent": None, "_cached_attr": None})
            for each in (batch, self.fn(samples))
        )
        return ours[0] is theirs[0] and is_same(*(dict(sorted(each[1].items())) for each in (ours, theirs)))


def _join(key: Any, values: list[Any], first_nodes: NDArray[np.int64], pool: "Pool | None") -> Any:
    """The value, its slices and its increments. None for what the library must join."""
    if type(key) is not str or "batch" in key or type(values[0]) is not torch.Tensor:
        return None
    names_nodes = "index" in key or key == "face"
    if (joined := join(pool, values, -names_nodes, first_nodes if names_nodes else None)) is None:
        return None
    field, sizes = joined
    increments = torch.tensor(first_nodes) if names_nodes else torch.zeros(len(values), dtype=torch.int64)
    return field.tensor(), torch.tensor(_starts(sizes)), increments
