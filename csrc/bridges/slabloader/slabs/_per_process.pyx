"""Gives each process that forks a pool of its own for its children, just before it does.

The hook is C, because Python swallows a Ctrl-C that lands in an at-fork hook written in Python.
"""

import os
from weakref import ref

from slabloader.slabs._pool import Pool

from posix.unistd cimport getpid

cdef dict instances = {}


cdef class PerProcessPool:
    """One shared pool for each process that consumes a Collator's batches, by that process's pid."""

    cdef readonly dict by_pid
    cdef object pinner, __weakref__

    def __init__(self, pinner):
        self.by_pid, self.pinner = {}, pinner
        instances[id(self)] = ref(self)

    def __dealloc__(self):
        instances.pop(<size_t><void *>self, None)

    cpdef current(self):
        pool = self.by_pid.get(getpid())
        if pool is None:
            pool = self.by_pid[getpid()] = Pool(True)
            pool.pinner = self.pinner
        return pool


def before_fork():
    cdef PerProcessPool instance
    for found in list(instances.values()):
        if (instance := found()) is not None:
            try:
                instance.current()
            except OSError:
                pass  # out of descriptors: the children's batches travel in torch's way


os.register_at_fork(before=before_fork)
