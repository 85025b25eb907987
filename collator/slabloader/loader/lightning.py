"""Lightning calls state_dict() by itself, knows more about the epoch, and saves rank 0's state alone."""

import datetime
import itertools
import pickle
import sys
from typing import Any, NamedTuple

from slabloader import messages
from slabloader.loader.state_format import seal
from slabloader.torch_internals import distributed_store

_FRAMES_SEARCHED = 6
_OTHER_RANKS_TIMEOUT = datetime.timedelta(seconds=60)
_checkpoints = itertools.count()


class Checkpoint(NamedTuple):
    epoch_is_over: bool  # Lightning counts batches, and does not ask for the one after the last
    holds_a_batch: bool  # it reads one batch ahead where there is no length


def checkpointing() -> Checkpoint | None:
    """What Lightning's fit loop knows, if it is the caller."""
    frame: Any = sys._getframe(1)
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        if frame.f_globals.get("__name__", "").endswith(
            (".pytorch.loops.fit_loop", "lightning.loops.fit_loop")
        ):
            loop = frame.f_locals["self"]
            progress = loop.epoch_loop.batch_progress
            is_over = progress.is_last_batch or progress.current.ready >= loop.max_batches
            return Checkpoint(bool(is_over), bool(getattr(loop._data_fetcher, "batches", None)))
        frame = frame.f_back
    return None


def with_other_ranks(state: dict[str, Any]) -> dict[str, Any]:
    """On rank 0, adds the states that the other ranks give for the same checkpoint.

    They come through the process group's store, where a rank that is missing costs a timeout. A
    collective would hang.
    """
    world_size, rank = messages.distributed()
    if world_size == 1:
        return state
    store, prefix = distributed_store(), f"slabloader/checkpoint/{next(_checkpoints)}"
    if rank:
        store.set(f"{prefix}/{rank}", pickle.dumps({**state, "other_ranks": []}))
        return state
    keys = [f"{prefix}/{other}" for other in range(1, world_size)]
    try:
        store.wait(keys, _OTHER_RANKS_TIMEOUT)
    except RuntimeError:
        messages.warn("Not every rank saved this checkpoint, so it holds rank 0's loader state alone.")
        return state
    others = [pickle.loads(store.get(key)) for key in keys]
    for key in keys:
        store.delete_key(key)
    return seal({**state, "other_ranks": others})
