"""Chooses the start method for workers whose owner names none.

That is fork, unless the program has set another. From Python 3.14 on, Python's own default is forkserver,
and whatever makes a lock, such as a progress bar, sets it as if the program had. So once we have gone by an
open default, its being set to Python's own changes nothing.
"""

from __future__ import annotations

import multiprocessing

from slabwatch.workers import mp_private

_was_open = False


def default_start_method() -> str:
    global _was_open
    method = multiprocessing.get_start_method(allow_none=True)
    _was_open |= method is None
    is_chosen = not (_was_open and method == mp_private.platform_default())
    return method if method in ("spawn", "forkserver") and is_chosen else "fork"
