"""Lightning and accelerate take a batch before it is needed. A checkpoint must not count that batch.

Workers keep their generators with each batch, so there it is enough to save the progress before it.
Without workers the batch has drawn from the trainer's generators, and a training step has drawn since.
So the state holds them twice: as that batch found them, and as they are to be once it is made again.
"""

from typing import Any, NamedTuple

from slabloader.loader.sampling.randomness import Generators, Snapshot
from slabloader.loader.state.format import decode_random, encode_random, seal
from slabloader.torch_internals import BaseIterator

MOST_HELD = 2  # One is in a training step that failed, and one was read ahead.


class Checkpoint(NamedTuple):
    """What a framework knows about the epoch, and the loader does not."""

    epoch_is_over: bool  # It may be, though nobody has asked for the batch after the last.
    batches_held: int  # This many of the latest were delivered but not trained on.


class ReadAhead:
    def __init__(self) -> None:
        self.before_latest: Snapshot = {}
        self.before_previous: Snapshot = {}

    def watch(self, iterator: BaseIterator, resumed: dict[str, Any] | None) -> BaseIterator:
        """Wraps an iterator without workers, which will go on from the state `resumed`."""
        resumed = resumed or {"random": {}}
        after = decode_random(resumed.get("random_after_held_batch", {}))
        self.before_latest = decode_random({name: resumed["random"][name] for name in after})
        return _NotingIterator(iterator, self, after)

    def amend(self, state: dict[str, Any], caller: Checkpoint) -> dict[str, Any]:
        if caller.epoch_is_over or not caller.batches_held or not self.before_latest:
            return state
        before = encode_random(self.before_latest)
        after = {name: state["random"][name] for name in before}
        if caller.batches_held > 1:
            before, after = encode_random(self.before_previous), before
        return seal({**state, "random": {**state["random"], **before}, "random_after_held_batch": after})


class _NotingIterator(BaseIterator):
    def __init__(self, iterator: BaseIterator, notes: ReadAhead, after_first: Snapshot) -> None:
        self._iterator, self._notes, self._after_first = iterator, notes, after_first
        self._generators = Generators()

    def __next__(self) -> Any:
        before = self._generators.snapshot()
        batch = next(self._iterator)
        if self._after_first:  # Then `before` is from before the resume.
            self._generators.restore(self._after_first)
            self._after_first = {}
        else:
            self._notes.before_previous, self._notes.before_latest = self._notes.before_latest, before
        return batch

    def __len__(self) -> int:
        return len(self._iterator)
