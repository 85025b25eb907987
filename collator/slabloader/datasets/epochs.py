"""How a dataset learns that a loader has begun an epoch in this process.

Our loader says so. Torch's says nothing, but makes a new fetcher for each epoch, in persistent workers too,
and that fetcher is on the stack of every read.
"""

import sys
import weakref
from types import FrameType

_FETCHER_MODULE = "torch.utils.data._utils.fetch"
_DEEPEST = 24  # frames of wrappers between the fetcher and the read

_begun = 0
_fetchers: "weakref.WeakSet[object]" = weakref.WeakSet()


def note_epoch() -> None:
    global _begun
    _begun += 1


def epochs_begun() -> int:
    """By any loader. It is meant to be called from inside a read."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_DEEPEST):
        if frame is None:
            break
        if frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__") == _FETCHER_MODULE:
            if (fetcher := frame.f_locals["self"]) not in _fetchers:
                _fetchers.add(fetcher)
                note_epoch()
            break
        frame = frame.f_back
    return _begun
