"""This package's Linux calls. Only the native path imports them.

A MemoryFile has no name in any file system. The kernel frees it with its last descriptor or mapping, however
their processes end. Data goes through read and write calls, or a brief `view`: a lack of memory is then
an OSError and never SIGBUS, and neither pages nor page tables pile up in a reader.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
from collections.abc import Iterator
from multiprocessing import context, reduction
from typing import Any, NamedTuple

from slabloader.datasets.cache._shared import Descriptor, View, sealable_memfd
from slabwatch import linux

_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2  # Conda's Pythons lack these names.
_PR_GET_DUMPABLE = 3


class MemoryFile:
    """Owns one descriptor of a memfd, until it is dropped. It pickles only while `is_spawning()`."""

    def __init__(self, fd: int) -> None:
        self._owner = Descriptor(fd)
        self._fd = fd

    @classmethod
    def create(cls, name: str) -> "MemoryFile":
        file = cls(sealable_memfd(name.encode()))
        os.fchmod(file._fd, 0o600)
        fcntl.fcntl(file._fd, _F_ADD_SEALS, _F_SEAL_SHRINK)  # No mapping can lose its pages.
        return file

    def stat(self) -> os.stat_result:
        return os.fstat(self._fd)

    def allocate(self, size: int) -> None:
        os.posix_fallocate(self._fd, 0, size)

    def map(self, size: int, *, private: bool = False) -> mmap.mmap:
        """The bytes must have been allocated or written, since to touch others could raise SIGBUS."""
        return mmap.mmap(self._fd, size, access=mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE)

    def view(self, offset: int, size: int) -> Any:
        """Returns a read-only buffer. The bytes must have been written."""
        return View(self._fd, offset, size)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._fd, size, offset)
        if 0 < len(data) < size:  # One call moves 2 GiB at most.
            data += self.read(offset + len(data), size - len(data))
        return data

    def read_into(self, offset: int, buffer: Any) -> None:
        rest = memoryview(buffer).cast("B")
        while rest:
            if not (done := os.preadv(self._fd, [rest], offset)):
                raise EOFError(f"shared memory ends at byte {offset}")
            offset, rest = offset + done, rest[done:]

    def write(self, offset: int, buffer: Any) -> int:
        """Returns the offset after the buffer."""
        rest = memoryview(buffer).cast("B")
        while rest:
            done = os.pwrite(self._fd, rest, offset)
            offset, rest = offset + done, rest[done:]
        return offset

    def try_lock(self, byte: int) -> bool:
        """A POSIX lock: it is the process's, is not inherited by a fork, and is dropped on death."""
        try:
            return linux.lock_byte(self._fd, byte)
        except OSError:
            return True  # A sandbox may have no locks, and they only save work.

    def unlock(self, byte: int) -> None:
        with contextlib.suppress(OSError):
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, byte)

    def __reduce__(self) -> tuple[Any, ...]:
        context.assert_spawning(self)
        return _inherit, (reduction.DupFd(self._fd),)


def _inherit(passed: Any) -> MemoryFile:
    fd = passed.detach()
    os.set_inheritable(fd, False)  # A program that the dataset starts must not keep the memory alive.
    return MemoryFile(fd)


def open_memory_files(name: str) -> Iterator[MemoryFile]:
    """Yields once each memfd of this name that this user owns and one of this user's processes holds.

    It goes through /proc, so the holder takes no part, and may be busy or stopped.
    """
    seen = set()
    for pid in _own_processes():
        for file in map(MemoryFile, linux.open_memfds_of(pid, name)):
            if (facts := file.stat()).st_uid == os.geteuid() and facts.st_ino not in seen:
                seen.add(facts.st_ino)
                yield file


def memory_file_names(prefix: str) -> set[str]:
    """Returns the names that begin so, among the memfds that this user's processes hold."""
    links = (link for pid in _own_processes() for link in linux.open_files(pid).values())
    names = (link.removeprefix("/memfd:").removesuffix(" (deleted)") for link in links)
    return {name for name in names if name.startswith(prefix)}


def _own_processes() -> Iterator[int]:
    yield os.getpid()  # Its folder belongs to root once it has changed its user.
    with contextlib.suppress(FileNotFoundError):  # /proc may not be mounted.
        for pid in linux.processes():
            with contextlib.suppress(OSError):
                if pid != os.getpid() and os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                    yield pid


def can_be_found() -> bool:
    """False where /proc hides this process's descriptors from its own user, as it does after setuid."""
    return os.path.isdir("/proc/self/fd") and ctypes.CDLL(None).prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1


class FileRange(NamedTuple):
    path: str
    offset: int
    mode: str  # It is np.memmap's.


def file_behind(address: int, size: int) -> FileRange | None:
    """The file that holds the same bytes as this memory, if it is still there to be opened."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                fields = os.fsdecode(line).rstrip("\n").split(maxsplit=5)
                start, end = (int(bound, 16) for bound in fields[0].split("-"))
                if start <= address and address + size <= end:
                    break
            else:
                return None
        if len(fields) < 6 or not os.path.isabs(fields[5]) or not os.path.isfile(fields[5]):
            return None  # The memory is anonymous, or the path ends in " (deleted)".
        writable, shared = "w" in fields[1], "s" in fields[1]
        if not shared and _has_changed_pages(fields[0]):
            return None
    except OSError:
        return None
    mode = "r" if not writable else "r+" if shared else "c"
    return FileRange(fields[5], int(fields[2], 16) + address - start, mode)


def _has_changed_pages(span: str) -> bool:
    """Pages of a copy-on-write mapping turn anonymous when they are written."""
    with open("/proc/self/smaps", "rb") as smaps:
        for line in smaps:
            if line.startswith(span.encode()):
                break
        for line in smaps:
            if line.startswith((b"Anonymous:", b"Swap:")) and int(line.split()[1]):
                return True
            if line.startswith(b"Swap:"):
                return False
    return True
