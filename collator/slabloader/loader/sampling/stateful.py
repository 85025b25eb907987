"""What samplers and datasets that have a state_dict share: when it is taken, and how it is put back."""

import contextlib
import inspect
import io
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch

from slabloader.datasets.protocols import is_plain_data
from slabloader.errors import is_from_a_handler
from slabloader.introspect.checksum import checksum
from slabloader.loader.sampling.randomness import Generators

_SMALL_STATE_BYTES = 1 << 14
_SHARE_OF_TIME = 0.02
_BYTES_PER_S = 200e6  # This is a low guess at pickling a state and sending it to the trainer.


def attribute(thing: object, name: str) -> Any:
    """Returns None also where a __getattr__ raises something odd, since torch would never have asked."""
    try:
        return getattr(thing, name, None)
    except Exception:
        return None


def is_stateful(thing: object) -> bool:
    has_methods = callable(attribute(thing, "state_dict")) and callable(attribute(thing, "load_state_dict"))
    return has_methods and not is_plain_data(thing)


def can_give_state(thing: object) -> bool:
    """A state_dict() that needs arguments is meant for its library's own loader."""
    if not is_stateful(thing):
        return False
    try:
        inspect.signature(attribute(thing, "state_dict")).bind()
    except TypeError:
        return False
    except ValueError:  # A compiled method may have no signature.
        pass
    return True


def epoch_of(thing: object) -> int | None:
    """Returns what its set_epoch was last given, as far as that can be seen."""
    for name in ("epoch", "_epoch", "current_epoch"):
        if attribute(thing, "set_epoch") and isinstance(epoch := attribute(thing, name), Integral):
            return int(epoch)
    return None


def copy_of(state: Any) -> Any:
    return pickle.loads(pickle.dumps(state, pickle.HIGHEST_PROTOCOL))  # deepcopy is far slower.


def is_same(one: Any, other: Any) -> bool:
    """Whether two states are equal, though one may have been through JSON."""
    if isinstance(one, torch.Tensor | np.ndarray) and isinstance(other, torch.Tensor | np.ndarray):
        return one.shape == other.shape and one.tolist() == other.tolist()
    if type(one) is type(other) is list and one and type(one[0]) is type(one[-1]) is int:  # It is an order.
        return one == other
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return is_same(*([(str(key), each[key]) for key in sorted(each, key=str)] for each in (one, other)))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return bool(one == other if type(one) in (int, float, str) else pickle.dumps(one) == pickle.dumps(other))


class _TooCostly(BaseException):
    pass


class _CappedFile(io.BytesIO):
    room = 0.0

    def write(self, data: Any) -> int:
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise _TooCostly
        return super().write(data)


def _pickle_within(state: Any, size: float) -> bytes | None:
    """Gives up as soon as it is larger, which costs next to nothing."""
    file = _CappedFile()
    file.room = size
    with contextlib.suppress(_TooCostly):
        pickle.dump(state, file, pickle.HIGHEST_PROTOCOL)
        return file.getvalue()
    return None


class Pacer:
    """Takes a state every so many steps, or with None as often as a small share of the time pays for.

    With 0, none is ever due. Beyond that share, it may spend `credit_s` once and `step_s` at each step.
    Large states are at least `spacing` steps apart.
    """

    def __init__(self, every: int | None, credit_s: float = 0, step_s: float = 0, spacing: int = 1) -> None:
        self._every, self._step_s, self._spacing = every, step_s, spacing
        self._credit_s, self._began = credit_s, time.perf_counter()
        self._cost_s = self._last_s = 0.0
        self._steps_left, self._small_in_a_row = every or 1, 0

    def _credit(self) -> float:
        return self._credit_s + _SHARE_OF_TIME * (time.perf_counter() - self._began)

    def is_due(self) -> bool:
        """Counts a step."""
        if self._every == 0:
            return False
        self._steps_left -= 1
        self._credit_s += self._step_s
        return self._steps_left <= 0 and (self._every is not None or self._credit() >= self._cost_s)

    def take(self, read: Callable[[], Any], at_any_cost: bool = False) -> bytes | None:
        """Returns a pickle of the state, or None if that turns out too large for now."""
        began = time.perf_counter()
        if at_any_cost or self._every or self._small_in_a_row > 2:
            pickled: bytes | None = pickle.dumps(read(), pickle.HIGHEST_PROTOCOL)
        else:
            pickled = _pickle_within(read(), max(self._credit() * _BYTES_PER_S, _SMALL_STATE_BYTES))
        seconds, last_s = time.perf_counter() - began, self._last_s
        self._last_s = seconds
        if pickled is None:
            self._credit_s, self._cost_s = self._credit_s - seconds, 2 * max(self._credit(), self._cost_s)
            return None
        is_small = len(pickled) <= _SMALL_STATE_BYTES
        # One slow take of a small state is more likely a pause of the machine.
        self._cost_s = min(seconds, last_s) if is_small else max(seconds, len(pickled) / _BYTES_PER_S)
        self._credit_s -= self._cost_s
        self._small_in_a_row = self._small_in_a_row + 1 if is_small else 0
        self._steps_left = self._every or (1 if is_small else self._spacing)
        return pickled


def restore_between_epochs(
    state: Any,
    cut_short: bool,
    load: Callable[[Any], object],
    read: Callable[[], Any],
    iterate: Callable[[], Iterator[Any]],
    generators: Generators,
) -> bool:
    """Makes the next iter() do what it would have done on the object that `state` is from.

    To load is not enough. Most objects go on from a loaded state, although they would have started over
    after the epoch that left it. Such a state has to be used up first. Only a trial tells the kinds apart,
    so this reads and drops a few items. Returns `cut_short` for the state that the object now shows.
    """
    if is_same(read(), state):
        return cut_short
    random = generators.snapshot()

    def trial(*items_of_each_iter: int) -> tuple[list[int], Any]:
        load(copy_of(state))
        items: list[int] = []
        for count in items_of_each_iter:
            iterator = iterate()
            for _ in range(count):
                generators.restore(random)
                try:
                    items.append(checksum(next(iterator)))
                except Exception as error:  # A bad sample is for the epoch itself to deal with.
                    if is_from_a_handler(error):
                        raise
                    items += [] if isinstance(error, StopIteration) else [-1]
        return items, copy_of(read())

    try:
        first, after_one = trial(1)
        must_be_used_up = not first  # Given an epoch's end, some begin the next one, and others end again.
        if cut_short:
            (apart, after_apart), (together, after_together) = trial(1, 1), trial(2)
            starts_at_the_start = apart == 2 * first and is_same(after_apart, after_one)
            goes_on = is_same(after_apart, after_together) or (apart == together and len({*apart}) > 1)
            must_be_used_up = not (starts_at_the_start or goes_on)
        if not must_be_used_up:
            load(copy_of(state))
        elif cut_short:
            trial(1)  # One item is enough to use it up.
        return cut_short or not is_same(read(), state)
    finally:
        generators.restore(random)
