# distutils: sources = csrc/work_table.c csrc/slab_memory.c
"""The table of csrc/work_table.h, in an anonymous file that also holds each job's description.

Ownership: the process that made it posts, withdraws and frees. Workers inherit it or attach, and claim.
"""

import os

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport int64_t
from posix.unistd cimport close, getpid

from kernels cimport memory_create, memory_map, memory_reserve, memory_unmap


cdef extern from "work_table.h" nogil:
    ctypedef struct work_slot:
        int64_t state, priority, offset, size
    ctypedef struct work_table:
        int64_t used, awaited
        work_slot *slots
    void work_post(work_table *table, int slot, int64_t serial, int64_t priority, int64_t offset, int64_t size)
    bint work_withdraw(work_table *table, int slot)
    void work_free(work_table *table, int slot)
    int work_holder(work_table *table, int slot)
    int work_first(work_table *table)
    int work_claim(work_table *table, int worker)
    bint work_rest(work_table *table, int worker)
    int work_resting(work_table *table, int start, int workers, bint wakes)

cdef enum:
    SLOTS_PER_WORKER = 32
    SPARE_SLOTS = 256


@cython.final
@cython.no_gc
cdef class WorkTable:
    cdef work_table *table
    cdef readonly int fd, workers, room
    cdef int pid, capacity
    cdef int64_t size, end
    cdef list places  # for each slot that was used, the (offset, size) of its part of the file

    def __cinit__(self, int workers, int attach=-1):
        self.workers, self.pid, self.places = workers, getpid(), []
        self.room = self.capacity = SPARE_SLOTS + SLOTS_PER_WORKER * workers
        self.end = self.size = sizeof(work_table) + self.capacity * sizeof(work_slot)
        self.fd = memory_create() if attach < 0 else attach
        if self.fd < 0 or not memory_reserve(self.fd, 0, self.size):
            PyErr_SetFromErrno(OSError)
        os.set_inheritable(self.fd, False)
        self.table = <work_table *>memory_map(self.fd, 0, self.size, False)
        if not self.table:
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        if self.pid == getpid():  # a child may have reused the number and the address
            if self.table:
                memory_unmap(self.table, self.size)
            if self.fd >= 0:
                close(self.fd)

    def post(self, int64_t serial, int64_t priority, bytes description):
        """Returns its slot. There must be `room`."""
        cdef int slot = 0
        if not self.room:
            raise IndexError("the work table is full")
        while self.table.slots[slot].state:
            slot += 1
        if slot == len(self.places):
            self.places.append((0, 0))
        offset, size = self.places[slot]
        if size < len(description):
            offset, size = self.end, 2 * len(description)
            if not memory_reserve(self.fd, offset, size):
                PyErr_SetFromErrno(OSError)
            self.places[slot], self.end = (offset, size), offset + size
        os.pwrite(self.fd, description, offset)
        work_post(self.table, slot, serial, priority, offset, len(description))
        self.room -= 1
        return slot

    def withdraw(self, int slot):
        """False if it has been claimed."""
        cdef bint is_free = work_withdraw(self.table, slot)
        self.room += is_free
        return is_free

    def free(self, int slot):
        """For a job whose worker has answered or died."""
        work_free(self.table, slot)
        self.room += 1

    def holder(self, int slot):
        return work_holder(self.table, slot)

    def wait_for(self, int64_t priority):
        self.table.awaited = priority

    def is_needed(self, int64_t priority):
        """Whether the trainer waits for this job, or for one that waits for a worker."""
        cdef int first = work_first(self.table)
        return priority <= self.table.awaited or (first >= 0 and self.table.slots[first].priority <= self.table.awaited)

    def has_backlog(self):
        return work_first(self.table) >= 0

    def claim(self, int worker):
        """The priority and the description of the most urgent job, or None."""
        cdef int slot = work_claim(self.table, worker)
        if slot < 0:
            return None
        cdef work_slot *entry = &self.table.slots[slot]
        return entry.priority, os.pread(self.fd, entry.size, entry.offset)

    def rest(self, int worker):
        """True if the worker may sleep: it will be sent a word when there is work."""
        return work_rest(self.table, worker)

    def resting(self, int start, bint wakes):
        return work_resting(self.table, start, self.workers, wakes)
