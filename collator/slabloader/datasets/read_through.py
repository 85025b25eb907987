"""One dataset object joined to the machine's store: what to load, what to keep, and what to say.

Each entry bears the tag of the object that wrote it. Workers inherit their object's tag; a copy, and a
dataset whose attributes are set, take a new one. An entry with another tag is foreign. A survey compares
foreign entries from all over the store with the object's own samples, before its first use and again as the
store grows. Only a worker loads samples for that: any other process has it done aside. Where they differ,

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

from slabloader.datasets import aside, attributes, codec, linux
from slabloader.datasets.audit import Audit
from slabloader.datasets.comparison import DOUBTS, Match, compare, compare_aside
from slabloader.datasets.indices import in_range
from slabloader.datasets.store import MISSING, Notice, Store
from slabloader.system.memory import available_memory
from slabloader.torch_internals import is_spawning
from slabwatch.units import format_size

_log = logging.getLogger("slabloader.cache")

_FIRST_SURVEY, _LATER_SURVEY, _HASTY_SURVEY = 64, 16, 3  # samples
# After so many changes that left the samples alone, a survey is hasty, and waits until it can be afforded.
_HARMLESS_CHANGES = 8
# Far into a run of hits, all checks but the one of the nearest attributes hold for a moment.
_RUN_OF_HITS, _MOMENT_S = 100, 200e-6


def warn(message: str, *arguments: object, level: int = logging.WARNING) -> None:
    rank = os.environ.get("RANK", "")
    # A handler may keep the record, and an exception's traceback would keep the cache alive with it.
    arguments = tuple(repr(given) if isinstance(given, Exception) else given for given in arguments)
    _log.log(level, f"%sSharedCache: {message}", f"[rank {rank}] " if rank.isdecimal() else "", *arguments)


class DifferentDataset(ValueError):
    """It takes its message alone, from which torch rebuilds the errors of its workers."""


class ReadThrough(attributes.Opaque):
    def __init__(self, dataset: Any, key: str | None, max_bytes: int | None) -> None:
        name = (os.urandom(16) if key is None else _digest(key, 16)).hex()
        self._start(dataset, key, Store.open(name, len(dataset), _kind_of(dataset), max_bytes, key is None))
        self.verify_aside()
        if key is not None and not linux.can_be_found():
            warn("/proc hides this process (did it change its user?), so others cannot join key %r.", key)

    def _start(self, dataset: Any, key: str | None, store: Store) -> None:
        self.dataset, self._key, self._pid = dataset, key, os.getpid()
        self._near, self._watch = attributes.watch(dataset)
        self._stuck_pid = 0  # a process whose forks give no answer
        self._loading_pid = 0  # one that has loaded samples for their own sake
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
        self._is_measured = self._is_surveyed = self._is_detached = self._is_random = False
        self._refusal: str | None = None
        self._mismatch = -1
        self._hits, self._checked_until, self._checked_count = 0, 0.0, 0

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        if not is_spawning():
            return {"dataset": self.dataset, "_key": self._key, "store": self.store}
        self._look_for_change()
        return {name: value for name, value in vars(self).items() if name not in ("_near", "_watch")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_tag" in state:
            for name, value in state.items():
                setattr(self, name, value)
            self._near, self._watch = attributes.watch(self.dataset)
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
        self._hits, self._checked_until = 0, 0.0  # it is asked between passes, when datasets are changed
        self._refresh()
        return self._length

    def _refresh(self) -> None:
        self._look_for_change()
        if not self._is_measured:
            self._measure()

    def current_store(self) -> Store:
        """Loads nothing."""
        if self._own is not None and self._own[0].count:  # a worker has moved
            self._move_to_own_store()
        return self.store

    def _look_for_change(self) -> None:
        if self._watch.has_changed():
            self._near, self._watch = attributes.watch(self.dataset)
            self._has_changed = True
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
        elif self._has_changed and self._is_borrowing:  # it need take nothing on trust
            self._differs("it is a copy that was changed", is_foreign=True)
        self._is_measured = True

    def verify_aside(self) -> None:
        """For a caller that wants no sample. What cannot be compared aside is left to the first read."""
        self.length()
        if self._audit.is_outgrown() and self._audit.is_surveyed(self._tag):
            self._survey([], _LATER_SURVEY, is_reading=False)
        self._verify(is_reading=False)

    def _verify(self, is_reading: bool = True) -> None:
        """Comes before every read and write. It loads samples only if something is new since the last."""
        store, audit = self.current_store(), self._audit
        # A mismatch may be another process's news, or be from before the dataset was changed back.
        if (mismatch := audit.mismatch()) not in (-1, self._mismatch) and self._check([mismatch], is_reading):
            self._mismatch = mismatch if audit is self._audit else -1
        # Ranks that start together find the cache empty, and ask again.
        if not self._is_surveyed and store.count and audit is self._audit:
            if audit.is_surveyed(self._tag):
                self._is_surveyed = True
            elif self._harmless_changes <= _HARMLESS_CHANGES:
                self._survey([], _FIRST_SURVEY, is_reading)
            elif audit.can_afford():
                self._survey([], _HASTY_SURVEY, is_reading)
        if self._refusal is not None:
            raise DifferentDataset(
                f"SharedCache: the key {self._key!r} is in use for a different dataset: {self._refusal}. "
                "Give each dataset a key of its own, or end the processes that hold the old cache."
            )

    @property
    def _is_attached(self) -> bool:
        return not self._is_detached and self._refusal is None

    def _survey(self, first: list[int], most: int, is_reading: bool = True) -> None:
        if not self._is_attached:
            return
        store, count = self.store, self.store.count
        foreign = [at for at in store.spread(most) if at not in first and store.tag(at) != self._tag]
        if (indices := first + foreign) and not self._check(indices, is_reading):
            return
        if store is self.store and self._is_attached:
            self._audit.note_survey(self._tag, count)
            if indices and count > most and self._audit.is_first_to_notice(Notice.TRUST):
                warn("takes the rest on trust, as it found no sample that differs.", level=logging.INFO)

    def _check(self, indices: list[int], is_reading: bool = True) -> bool:
        """Compares samples, and acts on the result. False if that had to be put off."""
        if not self._is_attached or (thread := threading.get_ident()) in self._comparing:
            return False
        started = time.monotonic()
        try:
            self._comparing.add(thread)
            if (result := self._compare(indices, is_reading)) is None:
                return False
        finally:
            self._comparing.discard(thread)
        # Larger surveys are too few to need a budget, and must not use up that of the others.
        self._audit.charge(time.monotonic() - started if len(indices) <= _HASTY_SURVEY else 0)
        match, index = result
        is_foreign = self.store.tag(index) != self._tag
        if match is Match.DIFFERENT or (self._is_borrowing and match is not Match.EQUAL):
            self._audit.note_mismatch(index)
            self._mismatch = index
            self._differs(f"sample {index} is not the same in both", is_foreign)
        elif match is Match.RANDOM or (match is not Match.EQUAL and is_foreign):
            self._is_random |= match is Match.RANDOM
            self._report_doubt(index, match)
        return True

    def _compare(self, indices: list[int], is_reading: bool) -> tuple[Match, int] | None:
        task = self.dataset, self.store, indices, indices if self._is_borrowing else [self._audit.mismatch()]
        pid = os.getpid()
        if not aside.is_worker() and not (is_reading and len(indices) == 1 and self._loading_pid == pid):
            result = None if self._stuck_pid == pid else compare_aside(*task)
            if result is None:
                self._stuck_pid = pid
            elif result[0] is not Match.FAILED:  # which may be the fork's fault, as with CUDA
                return result
            if not is_reading:
                return None
        try:
            return compare(*task)
        finally:
            self._accept_attributes()

    def _accept_attributes(self) -> None:
        """What a dataset sets while it loads, such as a handle, is its own affair."""
        self._near.accept()
        self._watch.accept()

    def _differs(self, difference: str, is_foreign: bool) -> None:
        self._harmless_changes, self._checked_until = 0, 0.0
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
        self._verify()
        if self._is_detached:
            return MISSING
        store, audit = self.store, self._audit
        tag, cached = self._get(index)
        if cached is MISSING or self._is_random:
            return cached
        is_foreign = tag != self._tag
        if is_foreign and audit.is_outgrown() and audit.is_surveyed(self._tag):
            self._survey([index], _LATER_SURVEY)
        elif audit.is_check_due(is_urgent=is_foreign and aside.is_worker()):
            self._check([index])
        else:
            return cached
        return cached if store is self.store and self._is_attached else self._get_checked(index)

    # Reading and writing

    def read(self, index: int) -> Any:
        if (
            time.monotonic() < self._checked_until
            and 0 <= index < self._length
            and not self._near.has_changed()
        ):
            try:
                tag, sample = self.store.get(index)
            except Exception:  # it is reported below
                sample = MISSING
            if sample is not MISSING and (tag == self._tag or self.store.count == self._checked_count):
                return sample
        self._refresh()
        if not 0 <= index < self._length:
            index = in_range(index, self.length())
        count = self.store.count
        if (sample := self._get_checked(index)) is MISSING:
            return self._read_missing(index)
        self._hits += 1
        if self._hits > _RUN_OF_HITS:
            self._checked_until, self._checked_count = time.monotonic() + _MOMENT_S, count
        return sample

    def _read_missing(self, index: int) -> Any:
        sample = MISSING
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
        # Even a sample just loaded is read back: every epoch then sees the same thing, and a reader that
        # writes into it cannot reach the dataset's own memory.
        if (cached := self._get_checked(index)) is not MISSING:
            return cached
        self.report_full()
        return self.load_uncached(index) if sample is MISSING else sample

    def can_fill(self) -> bool:
        self.verify_aside()
        if self._is_borrowing and not (self._is_detached or self.store.is_full):
            if self.store.count == self.store.length:
                return False
            self._move_to_own_store()
        return not (self._is_detached or self._is_borrowing)

    def load_uncached(self, index: Any) -> Any:
        self._loading_pid = os.getpid()
        try:
            return self.dataset[index]
        finally:
            self._accept_attributes()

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
        if not self._is_surveyed:  # verifying may load another sample into the same buffers
            large = [part.copy() for part in large]
        self._refresh()
        self._verify()
        if not (self._is_detached or self._is_borrowing or threading.get_ident() in self._comparing):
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
        """Once for each object, as they may belong to separate jobs, but not again by a job's other ranks."""
        notice = Notice.DOUBT_AFTER_CHANGE if self._has_changed else Notice.DOUBT
        if not self._audit.is_first_to_notice(notice):
            return
        if not self.store.is_first_to_notice(notice) and os.environ.get("LOCAL_RANK", "0") != "0":
            return
        if self._has_changed:
            question = "setting the dataset's attributes has changed its samples"
        elif self._key is None:
            question = "the cached samples are still this dataset's"
        else:
            question = f"all users of the key {self._key!r} have the same dataset"
        warn(
            "cannot tell whether %s: sample %d %s. The cached samples are used. A dataset that differs needs "
            "%s of its own.",
            question,
            index,
            DOUBTS[match],
            "a SharedCache" if self._key is None else "a key",
        )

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
