"""How a dataset learns that a loader has begun an epoch in this process.

Our loader says so. Torch's says nothing, but makes a new fetcher for each epoch.
"""

import weakref

from slabloader.torch_internals import running_fetcher

_begun = 0
_fetchers: "weakref.WeakSet[object]" = weakref.WeakSet()


def note_epoch() -> None:
    global _begun
    _begun += 1


def epochs_begun() -> int:
    """Those of all loaders count. It is meant to be called from inside a read."""
    if (fetcher := running_fetcher()) is not None and fetcher not in _fetchers:
        _fetchers.add(fetcher)
        note_epoch()
    return _begun
