"""What stored pickles find in the place of the private classes that releases 1b84a9b and de8e0d9 wrote.

moved.py leads here. Each stand-in turns what was stored into the state that its public class pickles now.
"""

from typing import Any

from slabloader.datasets.arrays.pickling import Call, in_file
from slabloader.datasets.cache.shared_list import SharedList
from slabloader.datasets.images.geometry import Geometry


class Attributes(dict[str, Any]):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


class InFile(Call):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(in_file(**state)))


class Store:
    @staticmethod
    def open(identity: str, length: int, kind: int, max_bytes: int | None) -> dict[str, Any]:
        return {"family": identity, "max_bytes": max_bytes}


class ReadThrough(Attributes):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state["store"])


class Values(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "Values":
        return super().__new__(cls, fields)


def renderer(source: Attributes, geometry: Geometry, values: Values) -> dict[str, Any]:
    """The arguments of Images."""
    channels, dtype, mean, std = values
    cache = source.get("cache")
    return geometry._asdict() | {
        **({"source": source["array"]} if "array" in source else {"source": source["_items"], "exif": True}),
        "dtype": dtype,
        "mean": mean,
        "std": std,
        "fill": (0,) * channels,
        "cache": cache is not None and (cache["store"]["max_bytes"] or True),
        "follows": None,
    }


def shared_list(kind: type[SharedList[Any]], items: list[Any]) -> SharedList[Any]:
    SharedList.__init__(shared := kind.__new__(kind), items)
    return shared
