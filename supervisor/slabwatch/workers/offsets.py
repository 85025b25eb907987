"""Gives each worker its own offset in the read-only files that it inherits.

A fork shares the offset of every open file, so one worker's seek moves the others' reads. A worker therefore
opens each such file again, under the same descriptor. That also reaches the files that a C library holds.

The offset is the one from when the group began, which is what the copies of the readers' buffers expect,
in a replacement too. A file that is open for writing stays shared, or writers would overwrite each other.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterable

from slabwatch import linux

OpenFile = tuple[int, int, int]  # These are its descriptor, inode and offset.


def read_only_files() -> list[OpenFile]:
    files = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            if fd > 2 and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                found = os.fstat(fd)
                if stat.S_ISREG(found.st_mode) or stat.S_ISBLK(found.st_mode):
                    files.append((fd, found.st_ino, os.lseek(fd, 0, os.SEEK_CUR)))
        except OSError:  # It is the listing's own, or a file that has no offset.
            continue
    return files


def take_own(files: Iterable[OpenFile]) -> None:
    """One that cannot be opened again, as after a change of user, stays shared."""
    for fd, inode, offset in files:
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            # Another thread of the trainer may have reused the number before the fork.
            if flags & os.O_ACCMODE == os.O_RDONLY and os.fstat(fd).st_ino == inode and not _is_locked(fd):
                own = os.open(f"/proc/self/fd/{fd}", flags & ~os.O_NOFOLLOW)
                try:
                    os.lseek(own, offset, os.SEEK_SET)
                    os.dup2(own, fd, os.get_inheritable(fd))
                finally:
                    os.close(own)


def keep(files: Iterable[OpenFile]) -> dict[int, int]:
    """Makes a duplicate of each descriptor, which goes on sharing the trainer's offset."""
    kept = {}
    for fd, _, _ in files:
        with contextlib.suppress(OSError):
            kept[fd] = os.dup(fd)
    return kept


def hand_back(kept: dict[int, int]) -> None:
    """Lets the trainer, or the next epoch's worker, read on from where this one stopped."""
    for fd, trainers in kept.items():
        with contextlib.suppress(OSError):  # The dataset may have closed it.
            if os.path.sameopenfile(fd, trainers):
                os.lseek(trainers, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)


def _is_locked(fd: int) -> bool:
    """An exclusive flock belongs to the open file. Through another, a worker would wait for it for ever."""
    return " WRITE " in linux.read(f"/proc/self/fdinfo/{fd}")
