"""This is the one switch between the native path (Linux) and the portable one (everywhere else).

No compiled module is imported while NATIVE is false, because none is built outside Linux.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
from typing import TYPE_CHECKING

from slabloader import messages

NATIVE = sys.platform == "linux" and os.environ.get("SLABLOADER_PORTABLE") != "1"

if TYPE_CHECKING or NATIVE:
    from slabwatch._gate import gate
else:
    gate = contextlib.nullcontext()  # No portable executor takes a step that needs it.


@functools.cache
def warn_portable() -> None:
    if multiprocessing.current_process().name == "MainProcess":  # Workers do not repeat it.
        messages.warn(
            "slabloader's slabs and supervisor need Linux. Batches are the same, but they come from "
            "torch's own workers, with no gain in speed and no recovery."
        )
