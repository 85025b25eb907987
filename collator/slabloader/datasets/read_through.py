"""One dataset object joined to the machine's store: what to load, what to keep, and what to say.

Each entry bears the tag of the object that wrote it. Workers inherit their object's tag; a copy, and a
dataset whose attributes are set, take a new one. An entry with another tag is foreign: it is compared with
the object's own sample, as far as audit.py allows. Where they differ,

- an object that shares its key with another dataset is refused;
- a copy that is only borrowing its original's samples moves to a store of its own;
- any other is detached: it has changed since it wrote the cache, and loads uncached.
"""

import contextlib
import hashlib
import logging
import os
import threading
import time
from typing import Any

from slabloader import messages
from slabloader.datasets import attributes, codec, linux
from slabloader.datasets.audit import Audit
from slabloader.datasets.comparison import Match, compare
from slabloader.datasets.store import MISSING, Notice, Store
from slabloader.system.memory import available_memory
from slabloader.torch_internals import is_spawning
from slabwatch.units import format_size

_log = logging.getLogger("slabloader.cache")

# After so many changes that left the samples alone, one more is compared only if the audit can afford it.
_HARMLESS_CHANGES = 8


def warn(message: str, *arguments: object) -> None:
    rank = os.environ.get("RANK", "")
    # A handler may keep the record, and an exception's traceback would keep the cache alive with it.
    arguments = tuple(repr(given) if isinstance(given, Exception) else given for given in arguments)
    _log.warning(f"%sSharedCache: {message}", f"[rank {rank}] " if rank.isdecimal() else "", *arguments)


class DifferentDataset(ValueError):
    """It takes its message alone, from which torch rebuilds the errors of its workers."""


class ReadThrough(attributes.Opaque):
    def __init__(self, dataset: Any, key: str | None, max_bytes: int | None) -> None:
        name = (os.urandom(16) if key is None else _digest(key, 16)).hex()
        self._start(dataset, key, Store.open(name, len(dataset), _kind_of(dataset), max_bytes, key is None))
        self.verify()
        if key is not None and not linux.can_be_found():
            warn("/proc hides this process (did it change its user?), so others cannot join key %r.", key)

    def _start(self, dataset: Any, key: str | None, store: Store) -> None:
        self.dataset, self._key, self._pid = dataset, key, os.getpid()
        self._watch = attributes.watch(dataset)
        self._own: tuple[Store, Audit] | None = None  # where a copy would move to
        self._has_changed, self._harmless_changes = False, 0
        self._length = store.length
        self._comparing: set[int] = set()  # threads: a dataset that mixes samples reads the cache as it loads
        self.store, self._audit = store, Audit(store)
        self._take_new_tag()

    def _take_new_tag(self) -> None:
        self._tag = int.from_bytes(os.urandom(8), "little") | 1
        self._forget_checks()

    def _forget_checks(self) -> None:
        self._is_measured = self._is_verified = self._is_detached = self._is_random = False
        self._refusal: str | None = None
        self._compared: set[int] = set()
        self._mismatch = -1

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        if not is_spawning():
            return {"dataset": self.dataset, "_key": self._key, "store": self.store}
        self._look_for_change()
        return {name: value for name, value in vars(self).items() if name != "_watch"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_tag" in state:
            vars(self).update(state, _watch=attributes.watch(state["dataset"]))
            return
        self._start(state["dataset"], state["_key"], state["store"])
        self._make_own_store()  # now, so that all its workers move to the same one

    def for_dataset(self, dataset: Any) -> "ReadThrough":
        """A copy that reads another dataset. Shallow copies of the cache may still be using this one."""
        other = ReadThrough.__new__(ReadThrough)
        other.__setstate__({"dataset": dataset, "_key": self._key, "store": self.store})
        other._has_changed = True
        other.length()
        return other

    def _make_own_store(self) -> None:
        with contextlib.suppress(OSError, MemoryError):  # the copy is then detached where it would move
            store = self.store.new_like(self._length, _kind_of(self.dataset))
            self._own = store, Audit(store)

    @property
    def _is_borrowing(self) -> bool:
        """Such a copy never writes to the store, so its original has nothing to check."""
        return self._own is not None and (self._key is None or self._has_changed)

    def _move_to_own_store(self) -> None:
        assert self._own is not None
        (self.store, self._audit), self._own, self._key = self._own, None, None
        self._forget_checks()

    # Checks

    def length(self) -> int:
        self._look_for_change()
        if not self._is_measured:
            self._measure()
        return self._length

    def current_store(self) -> Store:
        """Loads nothing."""
        if self._own is not None and self._own[0].count:  # a worker has moved
            self._move_to_own_store()
        return self.store

    def _look_for_change(self) -> None:
        if self._watch.has_changed():
            self._watch, self._has_changed = attributes.watch(self.dataset), True
            self._harmless_changes += 1
            self._take_new_tag()

    def _measure(self) -> None:
        self._length, store = len(self.dataset), self.store
        if self._length != store.length:
            difference = f"that one has {store.length} samples, and this one {self._length}"
            # A worker's new store would be its alone, and would end with it.
            if self._pid == os.getpid() and (self._key is None or self._is_borrowing):
                self._make_own_store()
            self._differs(difference, is_foreign=True)
        elif _kind_of(self.dataset) != store.kind:
            self._differs(f"that one is not a {type(self.dataset).__qualname__}", is_foreign=True)
        self._is_measured = True

    def verify(self) -> None:
        """Comes before every read and write. It loads a sample only if something is new since the last."""
        self.length()
        self._verify_samples()

    def _verify_samples(self) -> None:
        self.current_store()
        if not self._is_verified or self._audit.mismatch() != self._mismatch:
            self._compare_first_samples()
        if self._refusal is not None:
            raise DifferentDataset(
                f"SharedCache: the key {self._key!r} is in use for a different dataset: {self._refusal}. "
                "Give each dataset a key of its own, or end the processes that hold the old cache."
            )

    def _compare_first_samples(self) -> None:
        audit = self._audit
        self._mismatch = audit.mismatch()
        if self._mismatch >= 0 and self._is_attached:
            self._check(self._mismatch, *self._get(self._mismatch))
        if self._is_attached and not audit.is_verified(self._tag):
            if (index := self.store.first_index()) is None:
                return  # ranks that start together find the cache empty, and ask again
            tag, cached = self._get(index)
            if tag != self._tag and index not in self._compared:
                if self._harmless_changes > _HARMLESS_CHANGES and not audit.can_afford():
                    self._report_trust()
                elif not self._check(index, tag, cached):
                    return
            audit.note_verified(self._tag)
        self._is_verified = True

    @property
    def _is_attached(self) -> bool:
        return not self._is_detached and self._refusal is None

    def _check(self, index: int, tag: int, cached: Any) -> bool:
        """Compares one sample. False if the store's samples are no longer for this object to use."""
        if cached is MISSING or (thread := threading.get_ident()) in self._comparing:
            return True
        started = time.monotonic()
        unknown = not self._is_borrowing and index != self._audit.mismatch()
        try:
            self._comparing.add(thread)
            match = compare(self.dataset, index, cached, rule_out_chance=unknown)
        finally:
            self._comparing.discard(thread)
        self._watch.accept()
        self._audit.charge(time.monotonic() - started)
        self._compared.add(index)
        if match is Match.DIFFERENT or (self._is_borrowing and match is not Match.EQUAL):
            self._audit.note_mismatch(index)
            self._mismatch = index
            self._differs(f"sample {index} is not the same in both", tag != self._tag)
            return False
        self._is_random |= match is Match.RANDOM
        if match is Match.RANDOM or (match is not Match.EQUAL and tag != self._tag):
            self._report_doubt(index, match)
        return True

    def _differs(self, difference: str, is_foreign: bool) -> None:
        self._harmless_changes = 0
        if self._own is not None and self._is_borrowing and self._own[0].length == self._length:
            self._move_to_own_store()
        elif self._key is not None and is_foreign and not self._has_changed:
            self._refusal = difference
        else:
            self._is_detached = True
            if self._audit.is_first_to_notice(Notice.DETACHED):
                warn(
                    "the dataset is no longer the one that was cached (%s), so it loads uncached from now "
                    "on.%s Make a new SharedCache after changing a dataset, or make the change in transform.",
                    difference,
                    "" if is_foreign else " Recent reads may have given its old samples.",
                )

    def _get_checked(self, index: int) -> Any:
        if self._is_detached:
            return MISSING
        tag, cached = self._get(index)
        if cached is MISSING or self._is_random:
            return cached
        if tag == self._tag or index in self._compared:
            if not self._audit.is_routine_check_due():
                return cached
        elif not self._audit.can_afford():
            if self._has_changed and self._is_borrowing:  # it need take nothing on trust
                self._move_to_own_store()
                return self._get_checked(index)
            self._report_trust()
            return cached
        if self._check(index, tag, cached):
            return cached
        self.verify()
        return MISSING

    # Reading and writing

    def read(self, index: int) -> Any:
        """The caller has just checked the index against length(), which also looks for changes."""
        self._verify_samples()
        if (sample := self._get_checked(index)) is not MISSING:
            return sample
        if self._is_borrowing and not (self._is_detached or self.store.is_full):
            self._move_to_own_store()
            return self.read(index)
        if self._is_detached or self.store.is_full:
            self.report_full()
            return self.load_uncached(index)
        store = self.store
        if store.claim(index, wait=True):
            try:
                if not store.holds(index):
                    sample = self.load(index)
            finally:
                store.release(index)
        self.verify()
        # Even a sample just loaded is read back: every epoch then sees the same thing, and a reader that
        # writes into it cannot reach the dataset's own memory.
        if (cached := self._get_checked(index)) is not MISSING:
            return cached
        self.report_full()
        return self.load_uncached(index) if sample is MISSING else sample

    def can_fill(self) -> bool:
        self.verify()
        if self._is_borrowing and not (self._is_detached or self.store.is_full):
            if self.store.count == self.store.length:
                return False
            self._move_to_own_store()
        return not (self._is_detached or self._is_borrowing)

    def load_uncached(self, index: Any) -> Any:
        try:
            return self.dataset[index]
        finally:
            self._watch.accept()  # what a dataset sets while it loads, such as a handle, is its own affair

    def load(self, index: int) -> Any:
        """Loads a claimed sample, and stores it if it can."""
        started = time.monotonic()
        sample = self.load_uncached(index)
        self.store.note_load_time(time.monotonic() - started)
        if sample is None:
            return None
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
        if not self._is_verified:  # verifying may load another sample into the same buffers
            large = [part.copy() for part in large]
        self.verify()
        if not self._is_detached and not self._is_borrowing:
            self.store.put(index, self._tag, head, large)
        return sample

    def _get(self, index: int) -> tuple[int, Any]:
        try:
            return self.store.get(index)
        except Exception as error:
            self.notice(
                Notice.UNREADABLE,
                "sample %d cannot be unpickled (%s). Such samples load uncached.",
                index,
                error,
            )
            return 0, MISSING

    # Warnings

    def _report_doubt(self, index: int, match: Match) -> None:
        if self._is_first_to_say(Notice.DOUBT_AFTER_CHANGE if self._has_changed else Notice.DOUBT):
            warn("cannot tell %s: sample %d %s. %s", self._question(), index, match.value, self._advice())

    def _report_trust(self) -> None:
        if (
            messages.rank() is not None and not self._has_changed
        ):  # ranks run one program, which is the evidence
            return
        if self._is_first_to_say(Notice.TRUST_AFTER_CHANGE if self._has_changed else Notice.TRUST):
            warn(
                "cannot tell for certain %s: the samples compared so far match, and from now on only a few "
                "more are. %s",
                self._question(),
                self._advice(),
            )

    def _question(self) -> str:
        if self._has_changed:
            return "whether setting the dataset's attributes has changed its samples"
        if self._key is None:
            return "whether the cached samples are still this dataset's"
        return f"whether all users of the key {self._key!r} have the same dataset"

    def _advice(self) -> str:
        fix = "a SharedCache" if self._key is None else "a key"
        return f"The cached samples are used. A dataset that differs needs {fix} of its own."

    def _is_first_to_say(self, notice: Notice) -> bool:
        """Once for each object, as they may belong to separate jobs, but not again by a job's other ranks."""
        if not self._audit.is_first_to_notice(notice):
            return False
        return self.store.is_first_to_notice(notice) or os.environ.get("LOCAL_RANK", "0") == "0"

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


def _digest(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=size).digest()


def _kind_of(dataset: object) -> int:
    """Without the module, which is `__main__` in one process and has a name in the next."""
    return int.from_bytes(_digest(type(dataset).__qualname__, 8), "little")
