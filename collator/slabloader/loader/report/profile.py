"""Finds where the time goes while batches load, by looking at the loading threads about 100 times a second.

A thread of our own looks, so it needs no ptrace, and it takes no signal or timer from the program. It must
win the GIL for each look. While a batch loads, the interpreter therefore hands that over sooner than it
usually does. Otherwise the look would come at the next call that releases the GIL, and blame that one.
"""

import collections
import functools
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from slabloader.introspect.code import is_library_file
from slabloader.system.threads import with_signals_blocked

_Result = TypeVar("_Result")
_PERIOD_S, _SWITCH_S = 0.01, 0.0002
_IDLE_LOOKS = 100  # After so many with nothing to see, the thread ends.
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep

READING, DECODING, FUSED = "reading", "decoding", "decoding, crops and resizes in slabloader"
COLLATION, OTHER, PINNING = "collation", "the rest of the loader and the libraries", "pinning"
_NOT_COUNTED, _OWN_CODE = "", "?"
# Each has the end of a file's path, the names of its functions or None for all, and the label.
_PLACES: list[tuple[str, set[str] | None, str]] = [
    (
        "slabloader/loader/fetch/concurrent.py",
        {"__getitem__"},
        _NOT_COUNTED,
    ),  # It waits for the other threads.
    ("slabloader/known/sources.py", {"picture"}, READING),
    ("slabloader/known/sources.py", {"through_cache"}, DECODING),
    ("slabloader/known/pillow.py", {"_defer"}, READING),
    ("slabloader/known/arrow.py", None, READING),
    ("slabloader/known/chain.py", {"render"}, FUSED),
    ("slabloader/pixels/deferred.py", {"whole", "in_pillow"}, DECODING),
    ("slabloader/pixels/deferred.py", {"write"}, FUSED),
    ("slabloader/collate/recipe.py", None, COLLATION),
    ("slabloader/loader/fetch/map_fetcher.py", {"_load_rows"}, COLLATION),  # Each row is written as it comes.
    ("torch/utils/data/_utils/collate.py", None, COLLATION),
    ("PIL/Image.py", {"open"}, READING),
    ("PIL/JpegImagePlugin.py", {"load_read"}, READING),
    ("PIL/ImageFile.py", {"load"}, DECODING),
    ("torchvision/io/image.py", None, DECODING),
    ("soundfile.py", None, DECODING),
    ("datasets/formatting/formatting.py", {"query_table", "extract_batch"}, READING),
    ("torch/serialization.py", None, READING),
    ("h5py/_hl/dataset.py", None, READING),
    ("numpy/lib/_npyio_impl.py", None, READING),
    *((f"{name}.py", None, READING) for name in ("tarfile", "zipfile/__init__", "zipfile", "socket", "ssl")),
]
_TRANSFORMS = ("transforms", "augment", "image_processing")  # One of these is in the path of a library's.
_APPLYING = {"__call__", "forward", "transform", "apply", "make_params", "preprocess"}
_AROUND_TRANSFORMS = ("Compose", "Transform", "BasicTransform", "_RandomApplyTransform", "AugmentOp")


@functools.lru_cache(4096)
def _label_of(code: CodeType) -> str | None:
    path = code.co_filename
    for end, names, label in _PLACES:
        is_there = path.endswith(f"/{end}") and (is_library_file(path) or path.startswith(_OURS))
        if is_there and (names is None or code.co_name in names):
            return label
    if not is_library_file(path) and not path.startswith("<frozen"):
        return _OWN_CODE
    owner = getattr(code, "co_qualname", "").partition(".")[0]  # Python 3.10 knows only the method's name.
    if code.co_name in _APPLYING and any(word in path for word in _TRANSFORMS):
        return (
            None if owner in _AROUND_TRANSFORMS else owner or f"{code.co_name} ({path}:{code.co_firstlineno})"
        )
    return None


def _where(frame: FrameType | None) -> str:
    """The innermost frame that has a label decides. The frames outside Profile.run are the trainer's."""
    while frame is not None and frame.f_code is not Profile.run.__code__:
        if (label := _label_of(code := frame.f_code)) is _OWN_CODE:
            return f"{getattr(code, 'co_qualname', code.co_name)} ({code.co_filename}:{frame.f_lineno})"
        if label is not None:
            return label
        frame = frame.f_back
    return _NOT_COUNTED if frame is None else OTHER


def _is_computing(native_id: int) -> bool:
    """One that waits only for the GIL has been woken by now, since opening the file has released that."""
    try:
        with open(f"/proc/self/task/{native_id}/stat", "rb", buffering=0) as file:
            return file.read(512).rpartition(b")")[2][1:2] == b"R"
    except OSError:
        return True


class _Looker:
    def __init__(self) -> None:
        self.pid, self.lock, self.is_running = os.getpid(), threading.RLock(), False
        self.watched: dict[int, tuple[Profile, int]] = {}  # For each thread, this also has its native id.
        self.usual_switch_s = sys.getswitchinterval()

    def look(self) -> None:
        chance, idle, last = random.Random(), 0, time.perf_counter()
        while True:
            time.sleep(
                _PERIOD_S * chance.uniform(0.2, 1.8)
            )  # A steady beat could keep step with the samples.
            frames, watched, now = sys._current_frames(), self.watched.copy(), time.perf_counter()
            seen = [(*watched[thread], _where(frames.get(thread))) for thread in watched]
            del frames
            for profile, native_id, label in seen:
                if label != _NOT_COUNTED:
                    profile.seen.append(
                        (("computing" if _is_computing(native_id) else "waiting", label), now - last)
                    )
            idle, last = 0 if watched else idle + 1, now
            with self.lock:
                if idle > _IDLE_LOOKS and not self.watched:
                    self.is_running = False
                    return


_looker = _Looker()


class Profile:
    """A fetcher's. Whoever reports the seconds in `seen` takes them out."""

    def __init__(self) -> None:
        self.seen = collections.deque[tuple[tuple[str, str], float]]()

    def run(self, load: Callable[..., _Result], *arguments: Any) -> _Result:
        global _looker
        if _looker.pid != os.getpid():
            _looker = _Looker()
        looker, thread = _looker, threading.get_ident()
        try:
            with looker.lock:
                if not looker.watched:
                    looker.usual_switch_s = sys.getswitchinterval()
                    sys.setswitchinterval(_SWITCH_S)
                looker.watched[thread] = self, threading.get_native_id()
                if not looker.is_running:
                    with_signals_blocked(
                        threading.Thread(None, looker.look, "slabloader profile", daemon=True).start
                    )
                    looker.is_running = True
            return load(*arguments)
        finally:
            with looker.lock:
                if looker.watched.pop(thread, None) and not looker.watched:
                    sys.setswitchinterval(looker.usual_switch_s)
