"""A sampler that has a state_dict, on itself, on a sampler that it wraps, or on its iterator."""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from slabloader.errors import is_from_a_handler
from slabloader.loader.sampling.randomness import Generators, Snapshot
from slabloader.loader.sampling.stateful import Pacer, can_give_state, copy_of, restore_between_epochs

SamplerDict = dict[str, Any]  # "samplers": the state of each stateful layer. "iterator": its own, or None.

START_AFRESH = "load {} to start afresh"
STATELESS_NOW = (
    "This loader state was saved with a sampler that has a state_dict, and this loader's sampler is another "
    "kind, so samples would be lost or repeated. Build the loader as it was, or {}."
)
_NOTHING = pickle.dumps(None)  # It stands for the start of a sampler whose iterator alone has a state.


class SamplerSnapshot(NamedTuple):
    drawn: int  # With 0, the state is from before iter().
    pickled: bytes
    random: Snapshot


class SamplerState:
    """Reads and loads the state around one iter() of the sampler."""

    def __init__(self, layers: list[Any], generators: Generators, every: int | None, is_wanted: bool) -> None:
        self._layers = [layer for layer in layers if is_wanted and can_give_state(layer)]
        self._generators, self._is_wanted = generators, is_wanted
        self._pacer = Pacer(every)
        self._iterator: Any = None
        self._loaded: SamplerDict | None = None
        self.is_kept = bool(self._layers)  # open() also sets it for an iterator that has a state.
        self.snapshots: list[SamplerSnapshot] = []

    def fits(self, state: SamplerDict) -> bool:
        return len(state["samplers"]) == len(self._layers)

    def iterate(self, sampler: Any, state: SamplerDict | None = None) -> Iterator[Any]:
        """Calls iter() on the sampler, which goes on from `state` if there is one."""
        self._loaded = state
        if state is not None:
            self._load(state)
        if type(sampler) is not BatchSampler:
            return self.open(sampler)
        return BatchSampler.__iter__(_Batches(self, sampler))  # type: ignore[arg-type]

    def open(self, sampler: Any) -> Iterator[Any]:
        iterator, state = self._generators.isolated(iter)(sampler), self._loaded
        is_a_layer = any(iterator is layer for layer in self._layers)
        if self._is_wanted and not is_a_layer and can_give_state(iterator):
            self._iterator, self.is_kept = iterator, True
        if state is not None and is_a_layer:  # Its __iter__ may have set its position.
            self._load(state)
        elif state is not None and state["iterator"] is not None:
            if self._iterator is None:
                raise ValueError(STATELESS_NOW.format(START_AFRESH))
            self._iterator.load_state_dict(copy_of(state["iterator"]))
        return iterator  # type: ignore[no-any-return]

    def _load(self, state: SamplerDict) -> None:
        for layer, saved in zip(self._layers, state["samplers"], strict=True):
            layer.load_state_dict(copy_of(saved))

    def restore_between_epochs(self, sampler: Any, state: SamplerDict, cut_short: bool) -> bool:
        def read() -> SamplerDict:
            return {"samplers": [layer.state_dict() for layer in self._layers]}

        if type(sampler) is BatchSampler:  # A trial then draws single indices.
            sampler = sampler.sampler
        wanted = {"samplers": state["samplers"]}
        return restore_between_epochs(
            wanted, cut_short, self._load, read, lambda: iter(sampler), self._generators
        )

    def _read(self) -> SamplerDict:
        own = None if self._iterator is None else self._iterator.state_dict()
        return {"samplers": [layer.state_dict() for layer in self._layers], "iterator": own}

    def _pickled(self, at_any_cost: bool, is_for_a_save: bool = False) -> bytes | None:
        try:
            return self._pacer.take(self._read, at_any_cost) if self.is_kept else None
        except NotImplementedError:  # The method is a base class's, so there is no state.
            self.is_kept = False
            return None
        except Exception as error:  # It matters only if somebody saves.
            if is_for_a_save or is_from_a_handler(error):
                raise
            return None

    def now(self) -> SamplerDict | None:
        if self._loaded is not None:  # Most show a loaded state only once they have gone on from it.
            return copy_of(self._loaded)  # type: ignore[no-any-return]
        pickled = self._pickled(at_any_cost=True, is_for_a_save=True)
        return None if pickled is None else pickle.loads(pickled)

    def note_step(self, drawn: int | None) -> None:
        """Takes a snapshot if one is due, as it always is at an epoch's start. None means the epoch's end."""
        self._loaded = None
        if drawn is not None and (not drawn or self._pacer.is_due()):
            pickled = self._pickled(at_any_cost=not drawn)
            if pickled is not None or not (drawn or self._layers):
                self.snapshots.append(
                    SamplerSnapshot(drawn, pickled or _NOTHING, self._generators.snapshot())
                )

    def snapshot_before(self, number: int) -> SamplerSnapshot | None:
        """Returns the latest from which that batch can be drawn again."""
        return next((each for each in reversed(self.snapshots) if each.drawn <= max(number, 0)), None)

    def forget(self, below: int) -> None:
        while len(self.snapshots) > 1 and self.snapshots[1].drawn <= below:
            del self.snapshots[0]


class _Batches:
    """Stands in for a BatchSampler and its sampler: torch calls iter() when it would, and we see that."""

    def __init__(self, state: SamplerState, batches: BatchSampler) -> None:
        self._state, self._batches, self.drop_last = state, batches, batches.drop_last

    @property
    def sampler(self) -> "_Batches":
        return self

    @property
    def batch_size(self) -> int:
        return self._batches.batch_size  # A program may change it in mid-epoch.

    def __iter__(self) -> Iterator[Any]:
        return self._state.open(self._batches.sampler)
