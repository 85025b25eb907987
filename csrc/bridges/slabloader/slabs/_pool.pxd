cimport cython
from libc.stdint cimport uint32_t, uint64_t

from kernels cimport slab_table


@cython.final
@cython.no_gc
cdef class Mapping:
    cdef char *start
    cdef readonly uint64_t size
    cdef readonly bint held, retired
    cdef public list release_into
    cdef int pid, index
    cdef bint forked, locked, unguarded
    cdef list witnesses
    cdef object __weakref__


@cython.final
@cython.no_gc
cdef class Slabs:
    cdef slab_table *table
    cdef Mapping table_mapping
    cdef int fd, owner, pid
    cdef bint shared, closed
    cdef dict mappings
    cdef uint64_t *mapped_generations
    cdef list quarantined
    cdef void *guard
    cdef uint64_t forks_at_close
    cdef int enter(self) except -1
    cdef Mapping mapping(self, int index)
    cdef void retire(self, int index) noexcept
    cdef int back(self, int index) noexcept nogil
    cdef void punch(self, int index) noexcept
    cdef void deallocate(self, int index) noexcept
    cdef void trim(self, uint64_t keep) noexcept
    cdef void release(self, Mapping mapping, unsigned hold) noexcept
    cdef void free_quarantined(self) noexcept
    cdef void reclaim(self, int dead) noexcept
    cdef void reclaim_from_dead(self, keep) noexcept
    cdef void close(self) noexcept


@cython.final
@cython.no_gc
cdef class Lease:
    cdef Slabs slabs
    cdef readonly Mapping mapping
    cdef unsigned hold
    cdef bint sent, deferred


@cython.final
cdef class Pool:
    cdef Slabs slabs
    cdef readonly uint64_t token
    cdef public object pinner, wait_for_room
    cdef public list sent
    cdef dict claimed
    cdef object __weakref__
    cdef Lease lease(self, int index, unsigned hold)
    cdef int grow(self, uint64_t size, unsigned hold) except -2
    cdef Lease take(self, uint64_t size)
    cdef tuple send(self, Lease lease)
    cdef Lease receive(self, int index, uint32_t ticket)
    cpdef note_batch(self, uint64_t size)


cdef Pool find_pool(uint64_t token)
cdef bint too_many_leases() noexcept
