"""The random generators and the state_dict of the dataset in this process."""

import contextlib
import pickle
import time
from collections.abc import Callable
from typing import Any

from slabloader.errors import is_from_a_handler
from slabloader.introspect.walk import held_generators
from slabloader.loader.config import Config
from slabloader.loader.fetch.stream_support import BEFORE_LOAD, StreamSupport, support_for
from slabloader.loader.report import failures
from slabloader.loader.sampling.randomness import GLOBALS, Generators, Snapshot
from slabloader.loader.sampling.stateful import (
    Pacer,
    can_give_state,
    epoch_of,
    restore_between_epochs,
)

_CREDIT_S, _STEP_S = 0.01, 25e-6  # A state as quick as a position is then taken after every batch.
_SEARCH_PAUSE = 200  # After an epoch's first batch, a search waits this many times the last one's length.


def keeps_state(config: Config) -> bool:
    """Whether the loader takes the dataset's state. Under install() it never does, since torch does not."""
    return not config.is_installed and can_give_state(config.dataset)


class DatasetGenerators(Generators):
    """The global ones, and those that the dataset and the functions of a batch hold. Some are made late."""

    def __init__(self, roots: dict[str, object]) -> None:
        super().__init__()
        self.roots = roots
        self.search()

    def search(self) -> None:
        began = time.perf_counter()
        self.hold(held_generators(self.roots))
        self._next_search = began + _SEARCH_PAUSE * (time.perf_counter() - began)

    def begin_epoch(self) -> None:
        self._is_first_batch = True

    def note_batch(self) -> None:
        if self._is_first_batch or time.perf_counter() > self._next_search:
            self._is_first_batch = False
            self.search()

    def missing(self, snapshot: Snapshot) -> list[str]:
        if held := [name for name in snapshot if name not in GLOBALS]:
            self.search()
        return [name for name in held if name not in self.own]


class DatasetState:
    """A state is a pickle of two state_dicts: the dataset's and its iterator's, or None for each."""

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        self._config, self._dataset, self._warn = config, config.dataset, warn
        self.support = support_for(config.dataset) if config.is_stream else StreamSupport()
        self._pacer = Pacer(config.snapshot_every_n_steps, _CREDIT_S, _STEP_S, config.prefetch_factor)
        self.is_due = self._pacer.is_due
        self._works, self._is_stateful = not config.is_installed, keeps_state(config)
        self._iterator: Any = None
        self.failure: str | None = None

    def is_kept(self) -> bool:
        return self._works and (self._is_stateful or self._iterator is not None)

    def _read(self) -> tuple[Any, Any]:
        own = self._dataset.state_dict() if self._is_stateful else None
        return own, None if self._iterator is None else self._iterator.state_dict()

    def follow(self, iterator: Any) -> None:
        """From now on, states hold that of this iterator, if it has one of its own."""
        has_its_own = self._works and iterator is not self._dataset and can_give_state(iterator)
        self._iterator = iterator if has_its_own else None

    def take(self, at_any_cost: bool = False) -> bytes | None:
        try:
            return self._pacer.take(self._read, at_any_cost) if self._works else None
        except Exception as error:
            if is_from_a_handler(error):
                raise
            self._works, self.failure = False, failures.summary(error)
            if not isinstance(error, NotImplementedError):
                self._warn(
                    "The dataset's state_dict() failed, and is not used again. A resume or a new worker "
                    f"that needs that state will raise. Mend that method: {self.failure}"
                )
            return None

    def of_trainer(self) -> bytes | None:
        """Returns the dataset's own state, outside any iter()."""
        return self.take(at_any_cost=True) if self.is_kept() and not self.support.repeats else None

    def restore_trainers(self, own: Any) -> None:
        """Loads what of_trainer() gave."""
        if self._config.is_stream:
            with contextlib.suppress(Exception):  # A stream may run in workers alone, and allow no trial.
                return self.restore_between_epochs(own, True, DatasetGenerators(self._config.roots()))
        self._load(own)

    def load(self, state: bytes) -> Any:
        """Gives the dataset its part. Returns the iterator's."""
        own, of_iterator = pickle.loads(state)
        self._load(own)
        return of_iterator

    def _load(self, own: Any) -> None:
        for prepare in BEFORE_LOAD:
            prepare()
        if own is not None:
            self._dataset.load_state_dict(own)

    def iterate_from(self, state: bytes) -> Any:
        of_iterator, iterator = self.load(state), iter(self._dataset)
        if iterator is self._dataset:  # Its __iter__ may have set its position.
            self.load(state)
        elif of_iterator is not None:
            iterator.load_state_dict(of_iterator)
        return iterator

    def restore_between_epochs(self, own: Any, cut_short: bool, generators: Generators) -> None:
        """Makes the next iter() do what it would have done on the dataset whose own state this is."""
        dataset = self._dataset
        if own is not None and not self.support.repeats:
            restore_between_epochs(
                own, cut_short, self._load, dataset.state_dict, dataset.__iter__, generators
            )

    def keeping_a_later_epoch(self, restore: Callable[[], object]) -> None:
        """In the trainer, the program may have called set_epoch since the state was saved."""
        wanted = None if self._config.workers else epoch_of(self._dataset)
        restore()
        if wanted is not None and wanted > (epoch_of(self._dataset) or 0):
            self._dataset.set_epoch(wanted)
