"""One process's dataset joined to the machine's store: what to load, what to keep, and what to say."""

import logging
import os
import time
from typing import Any

from slabloader.datasets import codec, identity, linux
from slabloader.datasets.store import MISSING, Notice, Store
from slabloader.system.memory import available_memory
from slabwatch.units import format_size

_log = logging.getLogger("slabloader.cache")


def warn(message: str, *arguments: object) -> None:
    rank = os.environ.get("RANK", "")
    # A handler may keep the record, and an exception's traceback would keep the cache alive with it.
    arguments = tuple(repr(given) if isinstance(given, Exception) else given for given in arguments)
    _log.warning(f"%sSharedCache: {message}", f"[rank {rank}] " if rank.isdecimal() else "", *arguments)


class DifferentDataset(ValueError):
    def __init__(self, key: str | None, difference: str) -> None:
        super().__init__(key, difference)

    def __str__(self) -> str:
        return (
            f"SharedCache: the key {self.args[0]!r} is in use for a different dataset: {self.args[1]}. "
            "Give each dataset a key of its own, or end the processes that hold the old cache."
        )


class ReadThrough:
    def __init__(self, dataset: Any, key: str | None, max_bytes: int | None) -> None:
        self.dataset, self._key = dataset, key
        name = (os.urandom(16) if key is None else identity.digest(key, 16)).hex()
        length, kind = len(dataset), identity.kind_of(dataset)
        self.store = Store.open(name, length, kind, max_bytes, is_new=key is None)
        if self.store.length != length:
            raise DifferentDataset(key, f"that one has {self.store.length} samples, and this one {length}")
        if self.store.kind != kind:
            raise DifferentDataset(key, f"that one is not a {type(dataset).__qualname__}")
        self._settings = 0 if key is None else identity.settings_of(dataset)
        self._is_verified = key is None
        self.verify()
        if key is not None and not linux.can_be_found():
            warn("/proc hides this process (did it change its user?), so others cannot join key %r.", key)

    def verify(self) -> None:
        """Ranks that start together find the cache empty, so this is repeated until there is a witness."""
        if self._is_verified or (index := self.store.witness()) is None:
            return
        if not self.store.is_vouched_for(self._settings):
            cached = self._get(index)
            if cached is not MISSING and identity.contradicts(self.dataset, index, cached):
                raise DifferentDataset(self._key, f"sample {index} is not the same in both")
            self.store.vouch_for(self._settings)
        self._is_verified = True

    def read(self, index: int) -> Any:
        if not self._is_verified:
            self.verify()
        if (sample := self._get(index)) is not MISSING:
            return sample
        if self.store.is_full:
            self.report_full()
            return self.dataset[index]
        if self.store.claim(index, wait=True):
            try:
                if not self.store.holds(index):
                    sample = self.load(index)
            finally:
                self.store.release(index)
        self.verify()
        # Even a sample just loaded is read back: every epoch then sees the same thing, and a reader that
        # writes into it cannot reach the dataset's own memory.
        if (cached := self._get(index)) is not MISSING:
            return cached
        self.report_full()
        return self.dataset[index] if sample is MISSING else sample

    def load(self, index: int) -> Any:
        """Loads a claimed sample, and stores it if it can."""
        started = time.monotonic()
        sample = self.dataset[index]
        self.store.note_load_time(time.monotonic() - started)
        if sample is None:
            return None
        self.verify()
        try:
            head, large = codec.encode(sample)
        except Exception as error:
            self.notice(
                Notice.UNSTORABLE,
                "sample %d cannot be pickled (%s). Such samples load uncached.",
                index,
                error,
            )
            return sample
        if self.store.put(index, head, large) and not self._is_verified:
            self.store.offer_witness(index, self._settings)
        return sample

    def _get(self, index: int) -> Any:
        try:
            return self.store.get(index)
        except Exception as error:
            self.notice(
                Notice.UNREADABLE,
                "sample %d cannot be unpickled (%s). Such samples load uncached.",
                index,
                error,
            )
            return MISSING

    def report_full(self) -> None:
        store = self.store
        if store.has_refused and store.is_first_to_notice(Notice.FULL):
            warn(
                "full at %d of %d samples (%s used, max_bytes is %s, %s of memory is available). The rest "
                "load uncached. To fit more, raise max_bytes, or cache compact samples and expand them in "
                "transform.",
                store.count,
                store.length,
                *map(format_size, (store.used, store.limit, available_memory())),
            )

    def report_odd_index(self, index: object) -> None:
        self.notice(Notice.NOT_A_POSITION, "indices that are not integers, like %r, load uncached.", index)

    def notice(self, notice: Notice, message: str, *arguments: object) -> None:
        if self.store.is_first_to_notice(notice):
            warn(message, *arguments)
