"""A SharedCache keeps two rules.

**A load that draws random numbers is refused,** with a `ValueError` that no `on_error` hides. That covers the
global generators of Python, NumPy and torch, `slabloader.rng()`, those that the dataset holds, and one that
the first load in a process seeds from the system. A load that drew is repeated once, so a draw on first use
or for a retry does no harm. Other libraries' generators, such as OpenCV's, the time and the worker's seed are
not seen, and the cache would freeze them.

**A cache belongs to a digest of its dataset's contents.** A dataset that has changed starts a new cache, and
datasets that differ never share one, whatever their key.

- The digest covers all the attributes at any depth, so labels that are edited in place count. It also covers
  your own classes' code and the globals that it names. It leaves out generators, open handles, attributes
  that are None, and what the loads themselves set. A dict, or a list of records, that was filled beforehand
  counts even if loads write into it, and the cache then starts afresh. So have a load copy its record.
- Each process takes it on joining, and at its first read in each epoch of slabloader's or torch's loader. So
  change a dataset between epochs. Outside a loader it is taken before each full pass, and within 1% of the
  time at other reads.
- It costs about a second for each GiB of arrays, for a million tuples or dicts, or for 100,000 other objects.
  A `SharedList` and a read-only memmap cost nothing. To look for draws adds up to half a millisecond to a
  sample's first load.
- A sample is loaded again, and from then on uncached, once a file that it was read from or a
  `multiprocessing.Value` has changed. If a file that the dataset keeps open changes, a new cache starts.
  Servers are not seen, nor files that compiled code opens, such as `cv2.imread`. For those, keep a version
  among the dataset's attributes.
"""

import contextlib
import os
import time
from typing import Any

from slabloader.datasets.cache import chance, codec, inputs, linux
from slabloader.datasets.cache.membership import Membership, short_hash, warn
from slabloader.datasets.cache.store import MISSING, Notice, Store
from slabloader.datasets.indices import in_range
from slabloader.errors import Refusal, is_from_a_handler
from slabloader.introspect.digest import digest
from slabloader.system.memory import available_memory
from slabloader.torch_internals import is_spawning
from slabwatch.units import format_size

_MOST_DOUBTS = 8  # then loading each sample twice has proved to be in vain


def refusal(index: int) -> Refusal:
    return Refusal(
        f"SharedCache: loading sample {index} draws random numbers, and the cache would give that one "
        "outcome in every epoch. Leave only the repeatable work in the dataset, and move the random part "
        "to SharedCache(dataset, transform=...), which runs on every read."
    )


class ReadThrough:
    """What to load, what to keep, and what to say."""

    def __init__(self, dataset: Any, key: str | None, max_bytes: int | None) -> None:
        self._start(dataset, os.urandom(16).hex() if key is None else short_hash(key), max_bytes)
        self.member.refresh()
        if key is None or self.member.store is None:
            return
        if not linux.can_be_found():
            warn("/proc hides this process (did it change its user?), so others cannot join key %r.", key)
        elif self.member.has_rivals() and self.member.store.is_first_to_notice(Notice.RIVALS):
            warn(
                "the key %r is in use for a dataset with other contents, so this one has a cache of its own. "
                "For ranks to share one, keep what differs, such as the rank, out of the dataset.",
                key,
            )

    def _start(self, dataset: Any, family: str, max_bytes: int | None) -> None:
        self.member, self._doubts = Membership(dataset, family, max_bytes), 0

    def __getstate__(self) -> dict[str, Any]:
        member = self.member
        state = {"dataset": member.dataset, "family": member.family, "max_bytes": member.max_bytes}
        if is_spawning():
            member.refresh()
            state |= {"joined": member.store, "ignored": member.ignored}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (stored := state.get("store")) is not None:  # as the first releases pickled it
            state = state | {"family": stored.identity, "max_bytes": stored.max_bytes}
        self._start(state["dataset"], state["family"], state["max_bytes"])
        if (
            "joined" in state
        ):  # pickling may have dropped something, such as a table that is read on first use
            self.member.store, self.member.ignored = state["joined"], state["ignored"]
            self.member.take_digest()
        else:
            self.member.refresh()

    def for_dataset(self, dataset: Any) -> "ReadThrough":
        """A copy that reads another dataset. Shallow copies of the cache may still be using this one."""
        other, member = ReadThrough.__new__(ReadThrough), self.member
        other.__setstate__({"dataset": dataset, "family": member.family, "max_bytes": member.max_bytes})
        return other

    def read(self, index: int) -> Any:
        member = self.member
        is_current = member.before_read(index)
        store = member.store
        if store is None or not 0 <= index < store.length:
            index = in_range(index, length := len(member.dataset))
            if store is not None and length != store.length:
                member.refresh()
            if (store := member.store) is None:
                return member.dataset[index]
        if (sample := self._get(store, index)) is not MISSING:
            return sample
        if member.loads_to_watch > 0 and not is_current:  # or the program's change would pass for the load's
            member.refresh()
            if member.store is not store:
                return self.read(index)
        return self._read_missing(store, index)

    def _read_missing(self, store: Store, index: int) -> Any:
        sample = MISSING
        if not (store.is_full or store.holds(index)):
            if store.claim(index, wait=True):
                try:
                    if not store.holds(index):
                        sample = self.load(store, index)
                finally:
                    store.release(index)
            # Even a sample just loaded is read back: every epoch then sees the same thing, and a reader that
            # writes into it cannot reach the dataset's own memory.
            if (cached := self._get(store, index)) is not MISSING:
                return cached
        report_full(store)
        return self._load_once(index)[0] if sample is MISSING else sample

    def _get(self, store: Store, index: int) -> Any:
        try:
            if (entry := store.get(index)) is MISSING:
                return MISSING
        except Exception as error:
            if is_from_a_handler(error):
                raise
            notice(
                store,
                Notice.UNREADABLE,
                "sample %d cannot be unpickled (%s). Such samples load uncached.",
                index,
                error,
            )
            return MISSING
        sample, its_inputs = entry
        if its_inputs and (changed := inputs.changed_input(its_inputs, self.member.survey)):
            notice(
                store,
                Notice.STALE,
                "%s has changed since sample %d was cached. Such samples load uncached, until all that use "
                "this cache have ended.",
                changed,
                index,
            )
            return MISSING
        return sample

    def load(self, store: Store, index: int) -> Any:
        """Loads a claimed sample, and stores it if it can."""
        started = time.monotonic()
        sample, its_inputs, is_repeatable = self._load_without_chance(store, index)
        store.note_load_time(time.monotonic() - started)
        if sample is None or not is_repeatable:
            return sample
        try:
            head, large = codec.encode((sample, its_inputs))
        except Exception as error:
            if is_from_a_handler(error):
                raise
            notice(
                store,
                Notice.UNSTORABLE,
                "sample %d cannot be pickled (%s). Such samples load uncached.",
                index,
                error,
            )
        else:
            store.put(index, 0, head, large)
        return sample

    def _load_without_chance(self, store: Store, index: int) -> tuple[Any, Any, bool]:
        """The sample, its inputs, and whether it is known to have come about without a draw."""
        member = self.member
        draws = chance.Draws(member.survey.generators)
        sample, its_inputs = self._load_once(index, draws if member.loads_to_watch > 0 else None)
        draws.held = member.survey.generators  # one that the load has made counts as moved
        if not (moved := draws.moved()) and not draws.took_entropy:
            return sample, its_inputs, True
        if self._doubts >= _MOST_DOUBTS:
            return sample, its_inputs, False
        first = digest(sample)
        chance.advance(moved)
        others, draws = chance.time_of_other_threads(), chance.Draws(member.survey.generators)
        sample, later_inputs = self._load_once(index, draws)
        moved, is_alone = draws.moved(), chance.time_of_other_threads() == others
        if draws.took_entropy or (moved and is_alone) or digest(sample) != first:
            store.note_random(index)
            raise refusal(index)
        self._doubts = self._doubts + 1 if moved else 0
        if self._doubts == _MOST_DOUBTS:
            notice(
                store,
                Notice.CROWDED,
                "other threads draw random numbers while samples load, so it cannot tell whether the loads "
                "do, and does not keep them. Call fill() first, or have those threads use slabloader.rng().",
            )
        return sample, later_inputs | its_inputs, not moved

    def _load_once(self, index: int, draws: chance.Draws | None = None) -> tuple[Any, Any]:
        member = self.member
        before, is_watched = member.survey, member.loads_to_watch > 0
        watching = contextlib.nullcontext() if draws is None else draws.watching_for_entropy()
        try:
            with inputs.recording(before) as its_inputs, watching:
                return member.dataset[index], its_inputs
        finally:
            if is_watched:
                member.after_watched_load(before)

    def report_odd_index(self, index: object) -> None:
        if (store := self.member.store) is not None:
            notice(
                store, Notice.NOT_A_POSITION, "indices that are not integers, like %r, load uncached.", index
            )


def report_full(store: Store) -> None:
    if store.has_refused and store.is_first_to_notice(Notice.FULL):
        warn(
            "full at %d of %d samples (%s used, max_bytes is %s, %s of memory is available). The rest "
            "load uncached. To fit more, raise max_bytes, or cache compact samples and expand them in "
            "transform.",
            store.count,
            store.length,
            *map(format_size, (store.used, store.limit, available_memory())),
        )


def notice(store: Store, which: Notice, message: str, *arguments: object) -> None:
    if store.is_first_to_notice(which):
        warn(message, *arguments)
