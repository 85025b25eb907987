"""The messages between the trainer and a worker. Each is one pickle on the worker's own channel.

The trainer sends a BeginEpoch when an epoch begins and to every replacement, then tasks. A task is the
plain tuple (serial, number, indices, retry), since small batches make thousands a second. The worker
answers each task, in order, with exactly one reply:

    (outcome, payload, slabs, samples, nbytes, busy_s, fetch_s, random, cursor, news)

`slabs` lists the slabs that the payload refers to, so that a reply can be discarded unread. `random`
has the generators that changed. The trainer keeps each task until its reply has come whole, so a
worker that dies at any instant loses nothing.
"""

import pickle
from typing import Any, Final, NamedTuple

from slabloader.loader.fetch.fetcher import Diagnostics, EpochConfig
from slabloader.loader.fetch.stream_fetcher import WorkerState
from slabloader.loader.sampling.randomness import Snapshot
from slabloader.slabs.transport import pack

# A reply's outcome is one of these, or the reason for which a fetcher gave no batch.
BATCH: Final = "batch"
ERROR: Final = "error"
BAD_START: Final = "the worker failed while starting"


class BeginEpoch(NamedTuple):
    epoch_config: EpochConfig
    spares: list[Any]
    place: WorkerState | None  # None for a worker that simply carries on


# The findings, the slowest samples if they changed, why the worker ends after this reply if it does, and
# with a stream's first reply the generators that worker_init_fn changed.
News = tuple[Diagnostics | None, list[tuple[Any, float]], str | None, Snapshot]


def encode_indices(indices: Any, batched: bool) -> bytes | tuple[bytes]:
    """Raw int64s, or a pickle in a tuple."""
    if batched and type(indices) is memoryview and indices.format == "q":
        return indices.tobytes()
    first = indices[0] if type(indices) is list and indices else indices
    return (pickle.dumps(indices) if first is None or type(first) in (int, str) else pack(indices, None),)


def decode_indices(encoded: bytes | tuple[bytes]) -> Any:
    return memoryview(encoded).cast("q") if isinstance(encoded, bytes) else pickle.loads(encoded[0])
