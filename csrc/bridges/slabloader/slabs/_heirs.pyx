"""Gives each process that forks a pool of its own for its children, just before it does.

The hook is C, because Python swallows a Ctrl-C that lands in an at-fork hook written in Python.
"""

import os
from weakref import ref

from slabloader.slabs._pool import Pool

from posix.unistd cimport getpid

cdef dict families = {}


cdef class PoolFamily:
    """One shared pool for each process that consumes a Collator's batches, by that process's pid."""

    cdef readonly dict pools
    cdef object pinner, __weakref__

    def __init__(self, pinner):
        self.pools, self.pinner = {}, pinner
        families[id(self)] = ref(self)

    def __dealloc__(self):
        families.pop(<size_t><void *>self, None)

    cpdef own(self):
        pool = self.pools.get(getpid())
        if pool is None:
            pool = self.pools[getpid()] = Pool(True)
            pool.pinner = self.pinner
        return pool


def before_fork():
    cdef PoolFamily family
    for found in list(families.values()):
        if (family := found()) is not None:
            try:
                family.own()
            except OSError:
                pass  # out of descriptors: the children's batches travel in torch's way


os.register_at_fork(before=before_fork)
