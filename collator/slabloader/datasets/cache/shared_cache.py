"""SharedCache: the face that users see. read_through.py and membership.py hold the policy."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from slabloader import messages
from slabloader.datasets.backend import ReadThrough, fill
from slabloader.datasets.cache.sizes import cache_size
from slabloader.datasets.indices import in_range, position_of


class SharedCache(Dataset[Any]):
    """Keeps `dataset[i]` in memory once for each machine, for all workers and ranks.

    Args:
        dataset: A map-style dataset with indices from 0, whose samples can be pickled. Its loads must draw
            no random numbers.
        key: Processes of one user that give the same text and equal datasets share one cache. They find it
            through `/proc`, so they must be in one PID namespace. With None, only this object, its copies
            and its workers do.
        max_bytes: The most that the samples may take. By default half of the available memory, or
            the limit of the process that made this key's cache.
        transform: Runs after the cache, on every read. Random augmentation belongs here.

    Each read gives a new, contiguous copy. A sample that raises, is None or does not pickle is not cached.
    Public attributes that the cache lacks, such as `classes`, are the dataset's. If two processes want the
    same missing sample, one waits for the other, for up to twice the slowest load and at most 30 s.

    Nothing is evicted. Past `max_bytes`, samples load uncached, with one warning. The cache also stops
    growing while available memory is below a quarter of what it was at the start, or a tenth if `max_bytes`
    was given. The kernel frees it with its last user, even after `kill -9`. It shows as `shared` in `free`.

    A dataset whose contents have changed gets a new cache at the next epoch. So a copy shares its original's
    cache while their datasets are equal. Outside Linux nothing is cached.
    """

    __module__ = "slabloader"

    def __init__(
        self,
        dataset: Any,
        *,
        key: str | None = None,
        max_bytes: int | str | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, m) for m in ("__len__", "__getitem__")
        ):
            raise TypeError(
                "SharedCache needs a map-style dataset with __len__ and __getitem__; "
                f"{type(dataset).__name__} is not one."
            )
        if key is not None and not isinstance(key, str):
            raise TypeError(f"SharedCache: key must be text, such as 'train-v1', not {key!r}.")
        if key == "":
            raise ValueError(
                "SharedCache: key is empty. Name the data, or use None to share with workers only."
            )
        if transform is not None and not callable(transform):
            raise TypeError(f"SharedCache: transform must be callable, not {transform!r}.")
        self.dataset, self.key, self.transform = dataset, key, transform
        size = None if max_bytes is None else cache_size(max_bytes, "SharedCache", "max_bytes")
        self._source = None if ReadThrough is None else ReadThrough(dataset, key, size)
        if self._source is None:
            messages.warn("SharedCache: shared memory needs Linux. Samples load uncached.")

    def __len__(self) -> int:
        if self._source:
            self._source.member.refresh_if_cheap()
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        source = self._source
        sample = source.read(index) if source and type(index) is int else self._read(index)
        # None marks a bad sample, and has to reach the loader as it is.
        return sample if self.transform is None or sample is None else self.transform(sample)

    def _read(self, index: Any) -> Any:
        source = self._source
        try:
            position = position_of(index)
        except TypeError:
            if source:
                source.report_odd_index(index)
            return self.dataset[index]
        if source:
            return source.read(position)
        return self.dataset[in_range(position, len(self.dataset))]

    def fill(self, num_workers: int | None = None, progress: bool = True) -> "SharedCache":
        """Loads every sample that is not cached yet, and returns this cache.

        Processes that fill one key at the same time share the work. `num_workers` defaults to this rank's
        share of the cores; 0 loads in this process. Bad samples are passed over, and named in one warning.

        A worker that dies is replaced, and a sample that kills two counts as bad. Starting the workers takes
        a fixed time, so 0 is faster for a few hundred quick samples.
        """
        if num_workers is not None and (not isinstance(num_workers, int) or num_workers < 0):
            raise ValueError(
                f"SharedCache.fill: num_workers must be None or a count from 0 up, not {num_workers!r}."
            )
        if self._source:
            fill(self._source, num_workers, progress)
        return self

    def stats(self) -> dict[str, int]:
        """`cached` samples of `samples`, and their `bytes` of `max_bytes`, over all the cache's users."""
        samples = len(self)
        store = self._source.member.store if self._source else None
        found = store.stats() if store else {}
        return {"samples": samples, "cached": 0, "bytes": 0, "max_bytes": 0} | found

    def close(self) -> None:
        """Lets go of the memory, as dropping the cache does. Later reads through this object are uncached."""
        self._source = None

    def __enter__(self) -> "SharedCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        source = vars(self).get("_source")
        if name == "dataset" and source and value is not source.member.dataset:
            self._source = source.from_state(source.__getstate__() | {"dataset": value})
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        # Special methods are held back: the dataset's __getitems__ would go around the cache.
        if name.startswith("_") or "dataset" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": self._source and self._source.__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _source=None)
        if state["_source"] and ReadThrough is not None:
            self._source = ReadThrough.from_state(state["_source"] | {"dataset": self.dataset})

    def __digested__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_source"}

    def __repr__(self) -> str:
        kind, cached = type(self.dataset).__name__, self.stats()["cached"]
        return f"<SharedCache of {kind}, key={self.key!r}, {cached}/{len(self)} cached>"
