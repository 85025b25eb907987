"""What is known about the streams of a library. `integrations/` registers it, through `hooks`."""

from collections.abc import Callable
from typing import Any


class StreamSupport:
    """The base class describes a stream about which nothing is known."""

    state_is_exact = False  # Then the state needs no check, and means nothing in a later epoch.
    state_loses_samples = False  # Then the stream is replayed from the start of its epoch.
    repeats = False  # It gives the same samples when it is read again.
    own_loader: str | None = None  # It counts its epochs, and only this loader of its library can save that.
    workers_meet = False  # Its workers wait for each other in iter(), and share their count of epochs.

    def pin_order(self, pinned: Any, is_next_epoch: bool) -> Any:
        """Is called before iter(). It applies `pinned`, and returns plain values that fix the order."""


RECOGNISERS: list[Callable[[Any], StreamSupport | None]] = []
BEFORE_LOAD: list[Callable[[], None]] = []  # These serve streams that lie where no recogniser finds them.


def support_for(dataset: Any) -> StreamSupport:
    return next(filter(None, (recognise(dataset) for recognise in RECOGNISERS)), StreamSupport())
