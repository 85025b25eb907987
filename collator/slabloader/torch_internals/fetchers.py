"""Torch's fetchers, which also load for the loaders that keep their own iterator."""

import sys
from types import FrameType

from slabloader.torch_internals.lookup import UTILS, private

_DEEPEST = 24  # So many frames of wrappers may lie between the fetcher and the read.
_module = private(f"{UTILS}.fetch", "a SharedCache may notice a changed dataset late under torch's loader")

FETCHERS = [
    kind
    for name in ("_MapDatasetFetcher", "_IterableDatasetFetcher")
    if (kind := private(f"{UTILS}.fetch.{name}", "a loader that keeps its own iterator gains nothing"))
]


def running_fetcher() -> object | None:
    """Returns torch's fetcher, if one is calling. Each epoch has a new one, in persistent workers too."""
    names = vars(_module) if _module else None
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_DEEPEST):
        if frame is None:
            break
        if frame.f_globals is names and frame.f_code.co_name == "fetch":
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
