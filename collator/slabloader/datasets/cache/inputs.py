"""What samples depend on outside their dataset's digest: files, and values that processes share.

A path among the attributes says little. It may be a folder, a log, or one of a million. So a sample is tied
to the files that its load did open, and a store to those that its dataset holds open.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, NamedTuple

from slabloader.introspect.digest import Survey, file_stamp

Stamps = dict[str, Any]  # The key is the file's absolute path.

_NOT_DATA = ("/proc/", "/sys/")  # Their times change by themselves.
_opened: ContextVar["Stamps | None"] = ContextVar("opened", default=None)
_is_listening = False


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (opened := _opened.get()) is not None and type(arguments[0]) is not int:
        with contextlib.suppress(OSError, TypeError, ValueError):  # open() itself reports those.
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                opened[path] = None  # This is the load's own output.
            elif stat.S_ISREG(os.stat(path).st_mode) and not (path.startswith(_NOT_DATA) or _is_code(path)):
                opened.setdefault(path, file_stamp(path))


def _is_code(path: str) -> bool:
    return path.endswith((".py", ".pyc"))


@contextlib.contextmanager
def recording(survey: Survey) -> Iterator[dict[Any, Any]]:
    """Afterwards it holds the inputs of the load in the block: stamps by path, and values by number."""
    global _is_listening
    if not _is_listening:
        _is_listening = True
        sys.addaudithook(_on_event)
    inputs: dict[Any, Any] = {}
    opened: Stamps = {}
    before, outer = _shared_values(survey), _opened.set(opened)
    try:
        yield inputs
    finally:
        _opened.reset(outer)
    inputs |= {path: stamp for path, stamp in opened.items() if stamp is not None}
    # A value that the load itself changes is a counter.
    inputs |= {at: value for at, value in _shared_values(survey).items() if before[at] == value}


def changed_input(inputs: dict[Any, Any], survey: Survey) -> str | None:
    """A file that is gone has not changed: what was read from it is still good."""
    for name, recorded in inputs.items():
        if type(name) is int:
            if _shared_values(survey).get(name, recorded) != recorded:
                return "a value of multiprocessing"
        elif file_stamp(name) not in (recorded, None):
            return str(name)
    return None


def _shared_values(survey: Survey) -> dict[int, bytes]:
    shared = (handle for _, handle in survey.handles if isinstance(handle, SynchronizedBase))
    return {at: bytes(value.get_obj()) for at, value in enumerate(shared)}


class HeldFile(NamedTuple):
    place: str
    path: str
    stamp: Any


def held_files(survey: Survey) -> list[HeldFile]:
    """Those that are open for reading alone, and have a name, as Python's, h5py's and archives have."""
    found = []
    for place, handle in survey.handles:
        with contextlib.suppress(AttributeError, OSError, RuntimeError, TypeError, ValueError):
            path = os.path.abspath(os.fsdecode(getattr(handle, "filename", None) or handle.name))
            if handle.mode in ("r", "rb", "rt") and os.path.isfile(path):
                found.append(HeldFile(place, path, file_stamp(path)))
    return found


def other_files(recorded: list[HeldFile], survey: Survey) -> list[HeldFile]:
    """What stands now where the recorded files stood, if it differs. A file that is not open yet does not."""
    # The items of a container share a place, and each process may have opened other ones.
    own = {file.place: file.path for file in held_files(survey) if "[]" not in file.place}
    found = []
    for place, recorded_path, recorded_stamp in recorded:
        path = own.get(place, recorded_path)
        if (stamp := file_stamp(path)) not in (recorded_stamp, None):
            found.append(HeldFile(place, path, stamp))
    return found
