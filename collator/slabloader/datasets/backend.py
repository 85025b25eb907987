"""Chooses between shared memory with compiled kernels, and what stands in for them outside Linux.

A name that is None on the portable path has no stand-in, and its user does without.
"""

from typing import TYPE_CHECKING

from slabloader.system.native import NATIVE
from slabloader.torch_internals import is_spawning

if TYPE_CHECKING or NATIVE:
    from slabloader.datasets.arrays import _rows as kernels
    from slabloader.datasets.cache.fill import fill
    from slabloader.datasets.cache.linux import MemoryFile, file_behind
    from slabloader.datasets.cache.read_through import ReadThrough
    from slabloader.datasets.cache.store import Store
else:
    from slabloader.datasets.cache.portable import MemoryFile

    ReadThrough = Store = file_behind = fill = kernels = None

__all__ = ["MemoryFile", "ReadThrough", "Store", "can_pass_descriptors", "file_behind", "fill", "kernels"]


def can_pass_descriptors() -> bool:
    """Whether the pickle in progress may hold a MemoryFile."""
    return NATIVE and is_spawning()
