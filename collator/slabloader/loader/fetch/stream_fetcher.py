"""Batches of an IterableDataset, and the state from which another process can go on with it."""

import collections
import copy
import inspect
import pickle
from collections.abc import Callable
from typing import Any

from slabloader.loader.fetch.fetcher import Fetcher, RetryPlan
from slabloader.loader.progress import START, Cursor, EpochConfig, Outcome, WorkerState
from slabloader.loader.report import failures
from slabloader.loader.sampling.order import epoch_of, is_stateful
from slabloader.loader.sampling.randomness import Generators
from slabloader.torch_internals import seed_datapipe


def _forget_loaded_state(dataset: Any) -> None:
    """A Hugging Face stream would otherwise begin each later epoch from the state that was loaded."""
    for each in (dataset, *getattr(dataset, "__dict__", {}).values()):
        if "_starting_state_dict" in getattr(each, "__dict__", ()):
            each._starting_state_dict = None


class StreamFetcher(Fetcher):
    cursor: Cursor
    _owed = Cursor()  # a state that this process's dataset was not given, since the epoch had no use for it

    def begin(self, epoch_config: EpochConfig, spares: Callable[[], list[Any]]) -> None:
        super().begin(epoch_config, spares)
        self._iterator: Any = None
        self._loaded_state = self._may_be_spent = False
        self.go_to(START._replace(cursor=self._owed))

    def go_to(self, state: WorkerState) -> None:
        self._start: WorkerState | None = state
        self.cursor, self._owed = state.cursor, state.for_next_epoch().cursor

    def open(self) -> None:
        """Calls iter() on the dataset, and brings it to its state."""
        state, self._start = self._start, None
        if state is None or state.cursor.ended:
            return
        dataset, cursor, generators = self._config.dataset, state.cursor, Generators()
        self._doing, self.cursor = "starting its stream", cursor._replace(ended=True)
        self._owed = Cursor()
        seed_datapipe(dataset, self._epoch.datapipe_seed)
        if cursor.consumed:
            generators.restore(state.opening_random)
        of_dataset, of_iterator = pickle.loads(cursor.state) if cursor.state else (None, None)
        if of_dataset is not None and cursor.consumed:
            self._load(of_dataset)
        elif of_dataset is not None:
            self._follow_last_epoch(of_dataset, cursor.cut_short)
        self._iterator = iter(dataset)
        if of_iterator is not None and cursor.consumed:
            self._iterator.load_state_dict(of_iterator)
        self._keeps_state = is_stateful(dataset) or is_stateful(self._iterator)
        if cursor.consumed:
            if cursor.state is None:
                self._pass_over(cursor.consumed)
            generators.restore(state.random)
        self._doing, self.cursor = None, cursor

    def _load(self, state: Any) -> None:
        self._config.dataset.load_state_dict(copy.deepcopy(state))
        self._loaded_state = True

    def _follow_last_epoch(self, state: Any, cut_short: bool) -> None:
        """Leaves the dataset as the last epoch left the one that `state` is from."""
        dataset = self._config.dataset
        self._before_iter, wanted = Generators().snapshot(), epoch_of(dataset)
        # A new iter() goes on in some streams, and starts over in others. Those must use up the state first.
        if not cut_short or self._state_after(state, [1, 1]) == self._state_after(state, [2]):
            self._load(state)
            self._may_be_spent = True
        if not self._config.workers and wanted is not None and wanted > (epoch_of(dataset) or 0):
            dataset.set_epoch(wanted)  # the program has called it since

    def _state_after(self, state: Any, samples_of_each_iter: list[int]) -> str:
        dataset = self._config.dataset
        self._load(state)
        for count in samples_of_each_iter:
            self._iterator = iter(dataset)
            self._pass_over(count)
            _forget_loaded_state(dataset)
        reached, self._iterator = repr(dataset.state_dict()), None
        Generators().restore(self._before_iter)
        return reached

    def _pass_over(self, count: int) -> None:
        at, nowhere = 0, collections.deque[Any](maxlen=0)
        while (at := self.reader.read(self._iterator, None, at, count, nowhere) + 1) <= count:
            if isinstance(self.reader.take_error(), StopIteration):
                break

    def fetch(self, number: int, indices: Any, retry: RetryPlan | None = None) -> Any:
        if self._start is not None:
            self.open()
        if self.cursor.ended:
            return self._nothing(Outcome.ENDED)
        size = self._config.batch_size or 1
        sink, labels = self._new_sink(size), list[int]()
        at = first = self.cursor.consumed
        stop, ended, bad = at + size, False, 0
        try:
            while at < stop:
                start, at = at, self.reader.read(self._iterator, None, at, stop, sink)
                labels += range(start, at)
                if self._loaded_state:
                    _forget_loaded_state(self._config.dataset)
                    self._loaded_state = False
                if at == stop:
                    break
                if isinstance(error := self.reader.take_error(), StopIteration):
                    if ended := not (self._may_be_spent and at == 0):
                        break
                    # Given the state of an epoch's end, some streams begin the next, and others end again.
                    Generators().restore(self._before_iter)
                    self._iterator, self._may_be_spent = iter(self._config.dataset), False
                    continue
                at, bad = at + 1, bad + 1
                self._note_stream_error(at - 1, error)
                if self._config.on_error == "replace":
                    if bad > self._epoch.limit.allowed(first * max(self._config.workers, 1)):
                        return self._nothing(Outcome.GAVE_UP)
                    stop += 1
        finally:
            error = None  # see _note_bad
            self.cursor = Cursor(at, ended, self._state())
        self.reader.work_on_batch(size)
        if ended and (not labels or self._config.drop_last):
            return self._nothing(Outcome.ENDED)
        return self._finish(sink, labels) if labels else self._nothing(Outcome.DROPPED)

    def _note_stream_error(self, position: int, error: Exception | None) -> None:
        try:
            if self._tolerant and error is not None and inspect.isgenerator(self._iterator):
                self.found().warnings.append(
                    f"The stream's generator raised {failures.summary(error)} at its sample {position}. A "
                    "generator cannot go on after that, so the rest of this stream is missing from the "
                    "epoch. Catch the error inside it, and yield None."
                )
            self._note_bad(position, error)
        finally:
            del error

    def _state(self) -> bytes | None:
        if not self._keeps_state:
            return None
        dataset, iterator = self._config.dataset, self._iterator
        try:
            of_dataset = dataset.state_dict() if is_stateful(dataset) else None
            of_iterator = iterator.state_dict() if iterator is not dataset and is_stateful(iterator) else None
            return pickle.dumps((of_dataset, of_iterator))
        except Exception as error:
            self._keeps_state = False
            self.found().warnings.append(
                f"The stream's state_dict() failed, and is not used again. {failures.summary(error)}"
            )
            return None
