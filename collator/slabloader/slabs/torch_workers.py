"""Sends batches by slab out of torch's own workers, which offer no channel but their result queue.

After a `break`, torch ends its workers and drops their messages. The next worker that finds no free slab
takes back those of the processes that have ended.
"""

import os
from typing import Any

import torch
from torch.utils.data import get_worker_info

from slabloader.slabs._pool import Pool
from slabloader.slabs.pinning import pin_received
from slabloader.slabs.transport import Reducer
from slabloader.torch_internals import ForkingPickler, is_feeding, result_queue

_connected_pid = 0


def connect_worker(pool: Pool, pin: bool) -> None:
    """From now on, what this worker puts on the result queue travels through `pool`.

    Any other queue keeps torch's reducers, which copy a tensor out of its slab: its reader may not
    have the pool.
    """
    global _connected_pid
    if _connected_pid == os.getpid():
        return
    _connected_pid = os.getpid()
    if (queue := result_queue()) is None:
        return
    may_warn = iter([getattr(get_worker_info(), "id", 0) == 0])  # The first worker speaks for all.

    def reducer_override(pickler: Any, value: Any) -> Any:
        if not is_feeding(queue):
            return NotImplemented
        reducer = vars(pickler).get("reducer") or vars(pickler).setdefault("reducer", Reducer(pool))
        try:
            reduction = reducer.reduce(value)
        except (MemoryError, RuntimeError) as error:
            # The queue's thread would print it, and the trainer wait for ever.
            return _raise, (error,)
        if pin and isinstance(value, torch.Tensor) and reduction is not NotImplemented:
            return pin_received, (*reduction, next(may_warn, False))
        return reduction

    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]


def _raise(error: BaseException) -> None:
    raise error
