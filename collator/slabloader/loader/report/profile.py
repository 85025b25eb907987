"""Finds where the time goes while batches load, by looking at the stack about 100 times a second.

Clocks say how long a thread has computed and waited, and each look gives the time since the last look of its
kind to the place that it finds. A thread of our own finds the waiting. It mostly gets a core when the loading
thread pauses, so it would miss short computing. The main thread is therefore asked by the signal of the CPU's
timer, which runs only while a batch loads. Neither needs ptrace.
"""

import collections
import contextlib
import functools
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, ClassVar, TypeVar

from slabloader.introspect.code import is_library_file
from slabloader.system.threads import with_signals_blocked

_Result = TypeVar("_Result")
_PERIOD_S = 0.01
_COMPUTING, _WAITING = 0, 1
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


def _read(native_id: int, name: str) -> bytes:
    try:
        with open(f"/proc/self/task/{native_id}/{name}", "rb", buffering=0) as file:
            return file.read(512)
    except OSError:
        return b""


class _Account:
    """One thread's seconds of computing and of waiting inside batches. Queueing for a core is neither."""

    def __init__(self) -> None:
        self._native_id, self._clock = (
            threading.get_native_id(),
            time.pthread_getcpuclockid(threading.get_ident()),
        )
        self.profile: Profile | None = None
        self.has_signal = False
        self._marks, self._owed = [0.0, 0.0], [0.0, 0.0]

    def _now(self, how: int) -> float:
        cpu_s = time.clock_gettime(self._clock)
        if how == _COMPUTING:
            return cpu_s
        return (
            time.perf_counter()
            - cpu_s
            - sum(map(int, _read(self._native_id, "schedstat").split()[1:2])) / 1e9
        )

    def open(self, profile: "Profile") -> None:
        self._marks, self.profile = [self._now(_COMPUTING), self._now(_WAITING)], profile

    def close(self) -> None:
        self.profile = None
        self._owed = [self._owed[how] + self._now(how) - self._marks[how] for how in (_COMPUTING, _WAITING)]

    def charge(self, how: int, label: str) -> None:
        if (profile := self.profile) is not None:
            now = self._now(how)
            seconds, self._marks[how], self._owed[how] = self._owed[how] + now - self._marks[how], now, 0.0
            if label != _NOT_COUNTED and seconds > 0:
                profile.seen.append(((("computing", "waiting")[how], label), seconds))

    def is_waiting(self) -> bool:
        """One that waits only for the GIL has been woken by now, since opening the file has released that."""
        return _read(self._native_id, "stat").rpartition(b")")[2][1:2] in (b"S", b"D")


class _Looker(threading.local):
    """Each thread sees its own `account`. All else belongs to the class, and so to the process."""

    pid, is_running, lock = 0, False, threading.RLock()
    watched: ClassVar[dict[int, _Account]] = {}
    account: _Account | None = None
    timer_s = _PERIOD_S  # So much was left of the timer when the last batch ended.

    @classmethod
    def look(cls) -> None:
        chance, idle = random.Random(), 0
        while True:
            time.sleep(_PERIOD_S * chance.uniform(0.2, 1.8))  # A steady beat could keep step with samples.
            frames, watched = sys._current_frames(), cls.watched.copy()
            seen = [(account, _where(frames.get(thread))) for thread, account in watched.items()]
            del frames
            for account, label in seen:
                with contextlib.suppress(OSError):  # The thread has ended.
                    if account.is_waiting():
                        account.charge(_WAITING, label)
                    elif not account.has_signal:
                        account.charge(_COMPUTING, label)
            idle = 0 if watched else idle + 1
            with cls.lock:
                if idle > _IDLE_LOOKS and not cls.watched:
                    cls.is_running = False
                    return


_looker = _Looker()


def _on_signal(_: int, frame: FrameType | None) -> None:
    if (account := _looker.account) is not None:
        account.charge(_COMPUTING, _where(frame))


def _takes_the_signal() -> bool:
    """A program that has its own use for the signal keeps it."""
    if threading.current_thread() is not threading.main_thread():
        return False
    if signal.getsignal(signal.SIGPROF) is signal.SIG_DFL:
        signal.signal(signal.SIGPROF, _on_signal)
        signal.siginterrupt(signal.SIGPROF, False)
    return signal.getsignal(signal.SIGPROF) is _on_signal


class Profile:
    """A fetcher's. Whoever reports the seconds in `seen` takes them out."""

    def __init__(self) -> None:
        self.seen = collections.deque[tuple[tuple[str, str], float]]()

    def run(self, load: Callable[..., _Result], *arguments: Any) -> _Result:
        if _Looker.pid != os.getpid():
            _Looker.pid, _Looker.is_running, _Looker.lock = os.getpid(), False, threading.RLock()
            _Looker.watched, _looker.account = {}, None
        account = _looker.account = _looker.account or _Account()
        if account.profile is not None:  # A loader inside a dataset counts for the outer one.
            return load(*arguments)
        thread, account.has_signal = threading.get_ident(), _takes_the_signal()
        try:
            account.open(self)
            with _Looker.lock:
                _Looker.watched[thread] = account
                if not _Looker.is_running:
                    with_signals_blocked(
                        threading.Thread(None, _Looker.look, "slabloader profile", daemon=True).start
                    )
                    _Looker.is_running = True
            if account.has_signal:
                signal.setitimer(signal.ITIMER_PROF, _looker.timer_s, _PERIOD_S)
            return load(*arguments)
        finally:
            if account.has_signal:
                _looker.timer_s = signal.setitimer(signal.ITIMER_PROF, 0)[0] or _PERIOD_S
            _Looker.watched.pop(thread, None)
            account.close()
