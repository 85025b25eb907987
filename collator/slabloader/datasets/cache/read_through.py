"""What a SharedCache loads, keeps and says. docs/datasets.md has its two rules as users see them.

A load that drew random numbers is repeated once, so a draw on first use or for a retry does no harm. If it
draws again, it is refused. membership.py keeps the other rule: a cache belongs to its dataset's contents.
"""

import contextlib
import os
import time
from typing import Any

from slabloader.datasets.cache import chance, inputs, linux
from slabloader.datasets.cache.membership import Membership, short_hash
from slabloader.datasets.cache.store import MISSING, Store, warn
from slabloader.datasets.indices import in_range
from slabloader.errors import Refusal, is_from_a_handler
from slabloader.introspect.digest import digest
from slabloader.system.memory import available_memory
from slabloader.torch_internals import is_spawning
from slabwatch.units import format_size

_MOST_DOUBTS = 8  # After so many doubts in a row, loading each sample twice has proved to be in vain.


def refusal(index: int) -> Refusal:
    return Refusal(
        f"SharedCache: loading sample {index} draws random numbers, and the cache would give that one "
        "outcome in every epoch. Leave only the repeatable work in the dataset, and move the random part "
        "to SharedCache(dataset, transform=...), which runs on every read."
    )


class ReadThrough:
    """One SharedCache's source of samples, in one process."""

    def __init__(self, dataset: Any, key: str | None, max_bytes: int | None) -> None:
        family = os.urandom(16).hex() if key is None else short_hash(key)
        self.__setstate__({"dataset": dataset, "family": family, "max_bytes": max_bytes})
        if key is None or (store := self.member.store) is None:
            return
        if not linux.can_be_found():
            warn(f"/proc hides this process (did it change its user?), so others cannot join key {key!r}.")
        elif self.member.has_rivals():
            store.warn_once(
                "rivals",
                f"the key {key!r} is in use for a dataset with other contents, so this one has a cache of "
                "its own. For ranks to share one, keep what differs, such as the rank, out of the dataset.",
            )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "ReadThrough":
        (source := cls.__new__(cls)).__setstate__(state)
        return source

    def __getstate__(self) -> dict[str, Any]:
        """Plain data and the dataset. Only a process that is being started gets the store itself."""
        member = self.member
        state = {"dataset": member.dataset, "family": member.family, "max_bytes": member.max_bytes}
        if is_spawning():
            member.refresh()
            state |= {"joined": member.store, "ignored": member.ignored}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.member, self._doubts = Membership(state["dataset"], state["family"], state["max_bytes"]), 0
        if "joined" in state:
            # Its digest may differ, since pickling can drop something, such as a table read on first use.
            self.member.store, self.member.ignored = state["joined"], state["ignored"]
            self.member.take_digest()
        else:
            self.member.refresh()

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
        # Without a new digest, a change by the program would pass for one by the load.
        if member.loads_to_watch > 0 and not is_current:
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
            text = f"sample {index} cannot be unpickled ({error!r}). Such samples load uncached."
            store.warn_once("unreadable", text)
            return MISSING
        sample, its_inputs = entry
        if its_inputs and (changed := inputs.changed_input(its_inputs, self.member.survey)):
            store.warn_once(
                "stale",
                f"{changed} has changed since sample {index} was cached. Such samples load uncached, until "
                "all that use this cache have ended.",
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
            store.put(index, (sample, its_inputs))
        except Exception as error:
            if is_from_a_handler(error):
                raise
            text = f"sample {index} cannot be pickled ({error!r}). Such samples load uncached."
            store.warn_once("unstorable", text)
        return sample

    def _load_without_chance(self, store: Store, index: int) -> tuple[Any, Any, bool]:
        """The sample, its inputs, and whether it is known to have come about without a draw."""
        member = self.member
        draws = chance.Draws(member.survey.generators)
        sample, its_inputs = self._load_once(index, draws if member.loads_to_watch > 0 else None)
        draws.held = member.survey.generators  # One that the load has made counts as moved.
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
            store.warn_once(
                "crowded",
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
            store.warn_once("odd index", f"indices that are not integers, like {index!r}, load uncached.")


def report_full(store: Store) -> None:
    if store.has_refused and store.is_first_to_notice("full"):
        used, limit, available = map(format_size, (store.used, store.limit, available_memory()))
        warn(
            f"full at {store.count} of {store.length} samples ({used} used, max_bytes is {limit}, "
            f"{available} of memory is available). The rest load uncached. To fit more, raise max_bytes, or "
            "cache compact samples and expand them in transform."
        )
