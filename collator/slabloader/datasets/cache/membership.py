"""Which store a dataset belongs to, and when that is asked again.

A store's name follows from the key and the dataset's digest. So processes with equal datasets meet with no
other agreement, and one whose dataset has changed leaves the old store to those who still use it.
"""

import hashlib
import os
import threading
import time
import weakref
from typing import Any

from torch.utils.data import get_worker_info

from slabloader.datasets.cache import inputs, linux
from slabloader.datasets.cache.store import MISSING, NOTE, Store, name_of, warn
from slabloader.datasets.epochs import epochs_begun
from slabloader.errors import is_from_a_handler
from slabloader.introspect.digest import Survey, changed_places, survey

# Digests between epochs come out of a token bucket: a hundredth of the time, after a first 0.2 s. Half of
# that is kept for the moments at which a pass seems to begin.
_TIME_FACTOR, _BURST_S = 100, 20.0
_SLOW_S = 2.0
_WATCHED_LOADS = 3  # The first opens things, and two more show what every load sets.

_members: "weakref.WeakSet[Membership]" = weakref.WeakSet()
_is_watching_forks = False


class Membership:
    """One dataset's, in one process. `store` is None while there can be none.

    The store's note lists the files that the dataset had open: see inputs.py.
    """

    def __init__(self, dataset: Any, family: str, max_bytes: int | None) -> None:
        global _is_watching_forks
        self.dataset, self.family, self.max_bytes = dataset, family, max_bytes
        self.store: Store | None = None
        self.survey = Survey(b"", {}, [], [], set())
        self.ignored: set[str] = set()  # Every load changes these places.
        self._tables: set[str] | None = None  # These places held records before any load.
        self._moves = self._departures = 0
        self._was_current_at_fork = self._has_failed = False
        self._paid_until = 0.0
        self._pid = 0
        self.enter_process()
        _members.add(self)
        if not _is_watching_forks:
            _is_watching_forks = True
            os.register_at_fork(before=_before_fork)

    def enter_process(self) -> None:
        """A fork starts over: its dataset may open its files again, and a lock may have been held."""
        if self._pid == os.getpid():
            return
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._epoch: int | None = None
        self._read = bytearray()  # It marks each index that was read in this pass.
        self._reads = 0
        self.loads_to_watch = _WATCHED_LOADS
        self._set_by_loads: set[str] = set()

    def before_read(self, index: int) -> bool:
        """True if it has taken the digest."""
        self.enter_process()
        if (epoch := epochs_begun()) != self._epoch:
            with self._lock:  # Other threads must not read before the answer is there.
                if epoch != self._epoch:
                    self.refresh()
                    self._begin_pass(index)
                    self._epoch = epoch
            return True
        if get_worker_info() is not None:  # Only loads change a worker's dataset.
            return False
        read = self._read
        if 0 <= index < len(read) and read[index]:
            is_due = 2 * self._reads > len(read) or self._can_afford(_BURST_S)
            if is_due:
                self._begin_pass(index)
        else:
            is_due = self._can_afford(_BURST_S / 2)
            self._note_read(index)
        if is_due:
            self.refresh()
        return is_due

    def _begin_pass(self, index: int) -> None:
        self._read, self._reads = bytearray(self.length), 0
        self._note_read(index)

    def _note_read(self, index: int) -> None:
        if 0 <= index < len(self._read):
            self._read[index] = 1
            self._reads += 1

    @property
    def length(self) -> int:
        return self.store.length if self.store else 0

    def _can_afford(self, credit: float) -> bool:
        return self._paid_until < time.monotonic() + credit

    def refresh_if_cheap(self) -> None:
        """A sampler asks for the length as an epoch begins, but a training loop may do so at each step."""
        if get_worker_info() is None and (self._can_afford(_BURST_S) or self._has_a_worker_left()):
            self.refresh()

    def _has_a_worker_left(self) -> bool:
        return self.store is not None and self.store.departures != self._departures

    def before_fork(self) -> None:
        """A store that only workers hold ends with them, so their parent follows where they have gone."""
        if get_worker_info() is None:
            self._epoch, self._was_current_at_fork = None, self._has_a_worker_left()
            if self._was_current_at_fork:
                self.refresh()

    def refresh(self) -> None:
        self.enter_process()
        with self._lock:
            started = time.thread_time()
            before, store = self.survey, self.store
            if self.take_digest():
                self._join(before, store)
            spent = time.thread_time() - started
            self._paid_until = max(self._paid_until, time.monotonic()) + spent * _TIME_FACTOR
            self._departures = self.store.departures if self.store else 0
        if spent > _SLOW_S and self.store:
            self.store.warn_once(
                "slow",
                f"reading the dataset's contents takes {spent:.0f} s, in each worker and epoch. Keep long "
                "lists in a SharedList, and large arrays in read-only memmaps.",
            )

    def take_digest(self) -> bool:
        """Alone, this takes whatever has changed to have left the samples as they were."""
        try:
            self.survey = survey(self.dataset, "dataset", self.ignored)
        except Exception as error:
            self._do_without("the dataset's contents cannot be read", error)
            return False
        if self._tables is None:
            self._tables = self.survey.tables
        return True

    def _join(self, before: Survey, old: Store | None) -> None:
        length, changes = len(self.dataset), set[str]()
        try:
            if old is None or before.digest != self.survey.digest or old.length != length:
                changes = changed_places(before, self.survey) or {"the dataset"}
                self.store = self._open(f"{self.survey.digest.hex()} {length}", length)
            while self.store and (files := self._other_files(self.store)):
                changes |= {file.path for file in files}
                self.store = self._open(f"{self.store.identity} {files}", length)
        except (OSError, MemoryError) as error:
            self._do_without("no shared memory could be had", error)
        if self.store is not old:
            self.loads_to_watch = _WATCHED_LOADS
            if old is not None:
                self._report_move(old, ", ".join(sorted(changes)[:5]))

    def _open(self, contents: str, length: int) -> Store:
        return Store.join(f"{self.family}-{short_hash(contents)}", length, self.max_bytes)

    def _other_files(self, store: Store) -> list[inputs.HeldFile]:
        self._note_files(store)
        recorded = store.get(NOTE)
        return [] if recorded is MISSING else inputs.other_files(recorded, self.survey)

    def _note_files(self, store: Store) -> None:
        """The first process that has any open decides."""
        if not store.holds(NOTE) and (files := inputs.held_files(self.survey)):
            store.put(NOTE, files)

    def _do_without(self, reason: str, error: Exception) -> None:
        if is_from_a_handler(error):
            raise error
        if not self._has_failed:
            warn(f"{reason} ({error!r}). Samples load uncached.")
        self.store, self._has_failed = None, True

    def _report_move(self, old: Store, changes: str) -> None:
        if get_worker_info() is not None:
            old.note_departure()
            if self._was_current_at_fork:
                old.warn_once(
                    "differ",
                    f"in a worker the dataset differs from the trainer's, in {changes}. So the worker's "
                    "cache ends with it. Make that change before the workers start, or give "
                    "persistent_workers=True.",
                )
        elif old.count:
            self._moves += 1
            if self._moves == 2:  # One change is ordinary, as when labels are corrected.
                warn(
                    f"{changes} changed, so the cache starts afresh. What changes in every epoch belongs in "
                    "transform."
                )

    def after_watched_load(self, before: Survey) -> None:
        """What a load does to its dataset, such as to read an index or to count, is the dataset's affair.

        But records that the program gave it always count. Their labels lie beside what a load writes there.
        """
        with self._lock:
            if not self.take_digest():
                return
            changed = changed_places(before, self.survey)
            always = changed & self._set_by_loads
            if own := always.difference(self._tables or ()):
                self.ignored = self.ignored | own
                self.take_digest()
            self._set_by_loads |= changed
            self.loads_to_watch = self.loads_to_watch - 1 if changed - always else 0
            if self.store:
                self._note_files(self.store)

    def has_rivals(self) -> bool:
        """Whether the family has another store on this machine."""
        assert self.store is not None
        return bool(linux.memory_file_names(name_of(f"{self.family}-")) - {name_of(self.store.identity)})


def short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()


def _before_fork() -> None:
    for member in list(_members):
        member.before_fork()
