# distutils: sources = csrc/slab_table.c csrc/slab_memory.c csrc/slab_counters.c
"""The slab pool.

Ownership: a Pool belongs to the process that made it, which alone reads batches. Workers inherit it
or attach to it, and write. Any of them may give back a slab that nobody holds.

Dropping the Pool closes it; the Slabs under it last until the last Lease has gone. Every finalizer here
is C, because a Ctrl-C that lands in a Python one is swallowed, and each checks its pid, because a forked
child owns none of this.
"""

import os
import resource
from weakref import ref

from slabloader.system.memory import available_memory
from slabwatch.units import format_size

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EAGAIN, EFBIG, ENOMEM, errno
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.unistd cimport close, getpid

from kernels cimport *


cdef extern from "pthread.h":
    int pthread_atfork(void (*prepare)() noexcept, void (*parent)() noexcept, void (*child)() noexcept)

cdef extern from "Python.h":
    int PyGILState_Check()
    int Py_IsInitialized()

cdef enum:
    MAX_LEASES = 1024  # each is a mapping, and a process may have 65,530; further batches are copied out
    CHECKED_SIZE = 1 << 20  # reading the memory limits costs more than allocating less than this
    HEADROOM = 32 << 20  # what a new slab must leave for the interpreter

cdef dict open_pools = {}  # token -> weak reference
cdef int live_leases = 0
cdef uint64_t forks = 0  # a closed pool has no descriptor to guard with, and goes by this count


cdef bint too_many_leases() noexcept:
    return live_leases >= MAX_LEASES


cdef Pool find_pool(uint64_t token):
    found = open_pools.get(token)
    return None if found is None else found()


@cython.final
@cython.no_gc
cdef class Mapping:
    """One slab as this process sees it. `retired` means that the pool will not use it again.

    While `release_into` is a list, each hold on it moves there instead of ending, whatever its pool does.
    """

    @property
    def address(self):
        return <size_t>self.start

    def __dealloc__(self):
        if self.start and self.pid == getpid():
            memory_unmap(self.start, self.size)


class FileIsFull(Exception):
    """`ulimit -f` counts the whole pool as one file. What does not fit goes by the heap and by pickle."""


cdef list living_witnesses(Mapping mapping):
    return [witness for witness in mapping.witnesses or () if witness_is_mapped(witness)]


cdef Mapping map_range(int fd, uint64_t offset, uint64_t size, bint populate):
    cdef Mapping mapping = Mapping.__new__(Mapping)
    with nogil:
        mapping.start = <char *>memory_map(fd, offset, size, populate)
    if not mapping.start:
        raise MemoryError(f"Cannot map {format_size(size)} for a batch: {os.strerror(errno)}. "
                          "Use a smaller batch_size, or raise the address-space limit (ulimit -v).")
    mapping.size, mapping.pid = size, getpid()
    return mapping


@cython.final
@cython.no_gc
cdef class Slabs:
    """The table, the file and this process's mappings of it."""

    def __cinit__(self):
        self.fd = -1
        self.mappings = {}
        self.quarantined = []
        self.mapped_generations = <uint64_t *>calloc(SLAB_COUNT, sizeof(uint64_t))
        if not self.mapped_generations:
            raise MemoryError()

    cdef int enter(self) except -1:
        """A forked worker maps slabs anew: it inherits no page tables, and perhaps no pinned range."""
        cdef int pid = getpid()
        if pid != self.pid:
            self.pid = pid
            self.mappings = {}
            self.quarantined = []
            memset(self.mapped_generations, 0, self.table.used * sizeof(uint64_t))
        return pid

    cdef Mapping mapping(self, int index):
        cdef slab_entry *slab = &self.table.slabs[index]
        cdef Mapping mapping
        if self.mapped_generations[index] != slab.generation:
            self.retire(index)
            mapping = map_range(self.fd, slab_range_of(self.table, index).offset, slab.capacity, True)
            mapping.index = index
            self.mappings[index] = mapping
            self.mapped_generations[index] = slab.generation
        return self.mappings[index]

    cdef void retire(self, int index) noexcept:
        cdef Mapping mapping = self.mappings.pop(index, None)
        self.mapped_generations[index] = 0
        if mapping is not None:
            mapping.retired = True

    cdef int back(self, int index) noexcept nogil:
        """Gives a new slab its range of the file, and its pages. Returns 0 or an errno."""
        if not self.shared:
            return 0
        if not slab_place(self.table, index):
            return EAGAIN  # the file is being cut off, perhaps by a process that is stopped
        if memory_reserve(self.fd, slab_range_of(self.table, index).offset, self.table.slabs[index].capacity):
            return 0
        return errno

    cdef void punch(self, int index) noexcept:
        cdef slab_range place = slab_range_of(self.table, index)
        self.retire(index)
        if not memory_punch(self.fd, place.offset, place.size):
            self.table.has_no_holes = True

    cdef void deallocate(self, int index) noexcept:
        self.punch(index)  # while the range is still claimed: after that it may be another slab's
        if self.table.has_no_holes and (end := slab_claim_tail(self.table, index)):
            memory_cut_off(self.fd, end)  # if that fails too, total_bytes shows it
        slab_mark_empty(self.table, index)

    cdef void trim(self, uint64_t keep) noexcept:
        cdef int index
        while (index := slab_take_spare(self.table, keep, self.pid)) >= 0:
            self.deallocate(index)

    cdef void release(self, Mapping mapping, unsigned hold) noexcept:
        mapping.held = False
        if hold == SLAB_WRITER:
            slab_drop(self.table, mapping.index, hold)
        elif self.closed:
            if self.shared and not mapping.forked and self.forks_at_close == forks:
                memory_punch_mapped(mapping.start, mapping.size)
            self.retire(mapping.index)
        else:
            self.quarantined.append(mapping)
            self.free_quarantined()
            self.trim(slab_useful_spare(self.table))

    cdef void free_quarantined(self) noexcept:
        """Frees the released slabs that no forked child can still read."""
        cdef Mapping mapping
        cdef Py_ssize_t at
        for at in range(len(self.quarantined) - 1, -1, -1):
            mapping = self.quarantined[at]
            if mapping.unguarded or mapping.witnesses and living_witnesses(mapping):
                continue
            if not (mapping.locked and guard_is_locked(self.fd, mapping.index)):
                mapping.forked, mapping.locked, mapping.witnesses = False, False, None
                slab_drop(self.table, mapping.index, SLAB_READER)
                del self.quarantined[at]

    cdef void reclaim(self, int dead) noexcept:
        cdef int index
        for index in range(<int>self.table.used):
            if slab_reclaim(self.table, index, dead, self.pid):
                self.deallocate(index)

    cdef void reclaim_from_dead(self, keep) noexcept:
        cdef int index, holder
        for index in range(<int>self.table.used):
            if slab_flags(self.table, index) & (SLAB_WRITER | SLAB_SENT):
                holder = slab_holder(self.table, index)
                if holder not in keep and process_is_gone(holder):
                    self.reclaim(holder)

    cdef void close(self) noexcept:
        cdef int index
        cdef Mapping mapping
        if self.closed:
            return
        if self.table and self.owner == getpid():
            # Forked children keep the file open, so closing it would free nothing.
            self.free_quarantined()
            for mapping in self.quarantined:
                self.retire(mapping.index)
            self.quarantined.clear()
            self.reclaim_from_dead(())
            self.trim(0)  # which also works without holes
            for index in range(<int>self.table.used):
                if not slab_flags(self.table, index) & SLAB_READER:
                    self.punch(index)
                    slab_drop(self.table, index, SLAB_BACKED)  # a live worker keeps its entry and range
        self.closed, self.forks_at_close = True, forks
        # A child may have closed its descriptors and opened others under the same numbers.
        if self.fd >= 0 and self.pid == getpid():
            close(self.fd)
        self.fd = -1

    def __dealloc__(self):
        free(self.mapped_generations)


@cython.final
@cython.no_gc
cdef class Lease:
    """One hold on one slab."""

    def __dealloc__(self):
        global live_leases
        cdef Lease deferred
        if self.mapping is None or self.mapping.pid != getpid():
            return
        if self.mapping.release_into is not None and not self.deferred:
            deferred = Lease.__new__(Lease)
            deferred.slabs, deferred.mapping, deferred.hold = self.slabs, self.mapping, self.hold
            deferred.deferred = True
            self.mapping.release_into.append(deferred)
        else:
            live_leases -= 1
            self.slabs.release(self.mapping, self.hold)


@cython.final
@cython.no_gc_clear  # __dealloc__ needs `slabs` and `pinner`
cdef class Pool:
    """Slabs in an anonymous file if `shared`, else in private memory.

    `attach` is the `handle` of another process's pool. A worker that sets `sent` to a list finds there
    what it has sent, and leaves dead workers' slabs to the owner, who may still have their messages.
    `wait_for_room(size, refused)` is called before the pool grows, and after it could not. It returns
    true if it has waited, so that the pool should look again.
    """

    def __cinit__(self, bint shared, attach=None):
        cdef Slabs slabs = Slabs()
        self.slabs = slabs
        slabs.shared, slabs.pid = shared, getpid()
        if attach is not None:
            slabs.fd, slabs.owner, self.token = attach
            os.set_inheritable(slabs.fd, False)
        else:
            slabs.owner, self.token = slabs.pid, int.from_bytes(os.urandom(7), "little")
            if shared:
                slabs.fd = memory_create()
                if slabs.fd < 0 or not memory_reserve(slabs.fd, slab_table_bytes() - 1, 1):
                    if errno == EFBIG:
                        limit = format_size(resource.getrlimit(resource.RLIMIT_FSIZE)[0])
                        raise OSError(EFBIG, f"A pool of batches does not fit the file size limit of {limit}, "
                                      "which counts shared memory as a file. Raise it with ulimit -f.")
                    PyErr_SetFromErrno(OSError)
        slabs.table_mapping = map_range(slabs.fd, 0, slab_table_bytes(), False)
        slabs.table = <slab_table *>slabs.table_mapping.start
        open_pools[self.token] = ref(self)

    def __dealloc__(self):
        open_pools.pop(self.token, None)
        if self.slabs is not None:
            self.slabs.close()
        if self.pinner is not None and Py_IsInitialized():  # which is false while Python exits
            self.pinner.after_close()

    def close(self):
        """Gives back all memory but the batches still held, which stay valid."""
        self.slabs.close()

    def trim(self, uint64_t keep=0):
        """Gives back the slabs that nobody holds, but for `keep` bytes at most. Returns the bytes left.

        Any thread may call it, since it keeps the GIL.
        """
        if not self.usable_here:
            return 0
        self.slabs.free_quarantined()
        self.slabs.trim(keep)
        return slab_table_usage(self.slabs.table).spare

    @property
    def uses(self):
        """Rises whenever any process takes a slab."""
        return self.slabs.table.clock

    @property
    def handle(self):
        return self.slabs.fd, self.slabs.owner, self.token

    @property
    def shared(self):
        return self.slabs.shared

    @property
    def usable_here(self):
        """Whether this process can read batches from it."""
        return self.slabs.owner == getpid() and not self.slabs.closed

    @property
    def total_bytes(self):
        if self.slabs.table.has_no_holes and not self.slabs.closed:
            return max(memory_in_file(self.slabs.fd), slab_table_bytes()) - slab_table_bytes()
        return slab_table_usage(self.slabs.table).total

    @property
    def bytes_in_flight(self):
        """What workers are writing, or have sent and nobody has received."""
        return slab_table_usage(self.slabs.table).in_flight

    cpdef note_batch(self, uint64_t size):
        """The largest batch is the measure of how much a program may hold before its slabs go back."""
        slab_note_batch(self.slabs.table, size)

    def note_in_flight(self, uint64_t size):
        """Says how much is loaded ahead, which the pool cannot tell from what the program holds."""
        slab_note_in_flight(self.slabs.table, size)

    cdef Lease lease(self, int index, unsigned hold):
        global live_leases
        cdef Lease lease = Lease.__new__(Lease)
        slab_note_usage(self.slabs.table)  # Mapping is slow, and the peak may be over after it.
        try:
            lease.mapping = self.slabs.mapping(index)
        except BaseException:
            slab_drop(self.slabs.table, index, hold)
            raise
        lease.slabs, lease.hold = self.slabs, hold
        lease.mapping.held = hold == SLAB_READER
        live_leases += 1
        if self.pinner is not None and hold == SLAB_READER:
            self.slabs.table.is_pinned = True
            if lease.mapping.release_into is None:
                self.pinner.note_arrival(lease.mapping)
        return lease

    cdef Lease take(self, uint64_t size):
        """A slab to write into, or None when the caller should use the heap."""
        cdef Slabs slabs = self.slabs
        cdef int index, pid = slabs.enter()
        cdef unsigned hold = SLAB_READER if pid == slabs.owner else SLAB_WRITER
        if slabs.closed or too_many_leases():
            return None
        while True:
            index = slab_take_free(slabs.table, size, hold, pid, slabs.mapped_generations)
            if index < 0 and slabs.shared:
                slabs.free_quarantined()
                if self.sent is None:
                    slabs.reclaim_from_dead(())
                index = slab_take_free(slabs.table, size, hold, pid, slabs.mapped_generations)
            if index < 0 and self.wait_for_room is not None and self.wait_for_room(size, False):
                continue
            try:
                if index < 0:
                    index = self.grow(size, hold)
                return None if index < 0 else self.lease(index, hold)
            except FileIsFull:
                if not slab_table_usage(slabs.table).spare:
                    return None
                slabs.trim(0)
            except MemoryError:
                if slab_table_usage(slabs.table).spare:
                    slabs.trim(0)
                elif self.wait_for_room is None or not self.wait_for_room(size, True):
                    raise

    cdef int grow(self, uint64_t size, unsigned hold) except -2:
        cdef Slabs slabs = self.slabs
        cdef int index = slab_take_empty(slabs.table, size, hold, slabs.pid)
        cdef slab_usage usage = slab_note_usage(slabs.table)
        cdef int error = ENOMEM
        if index < 0:
            return -1
        if not slabs.table.is_pinned:  # Spare slabs of other sizes make room for this one.
            slabs.trim(slab_useful_spare(slabs.table))
        try:
            if size < CHECKED_SIZE or usage.growing + HEADROOM <= available_memory():
                with nogil:
                    error = slabs.back(index)
        finally:
            if error:
                slabs.deallocate(index)
        if error == EAGAIN:
            return -1
        if error == EFBIG:
            raise FileIsFull
        if error:
            raise MemoryError(
                f"One field of this batch needs {format_size(size)} ({size} bytes), but only "
                f"{format_size(available_memory())} of memory is available, and the pool already holds "
                f"{format_size(usage.total)}. Use a smaller batch_size, or hold fewer batches.")
        slab_mark_backed(slabs.table, index)
        return index

    cdef tuple send(self, Lease lease):
        """The reference that lets the owner receive this slab, once. None if it must be copied instead."""
        if lease.slabs is not self.slabs or lease.sent or lease.hold != SLAB_WRITER:
            return None
        lease.sent = True
        reference = lease.mapping.index, slab_send(self.slabs.table, lease.mapping.index)
        if self.sent is not None:
            self.sent.append((*reference, lease.mapping.size))
        return reference

    cdef Lease receive(self, int index, uint32_t ticket):
        if self.claimed is not None and (lease := self.claimed.get((index, ticket))) is not None:
            return lease
        if not (self.usable_here and slab_receive(self.slabs.table, index, ticket, SLAB_READER)):
            raise RuntimeError("The memory of this batch was taken back, because its worker has ended.")
        return self.lease(index, SLAB_READER)

    def claim(self, references):
        """Takes hold of slabs that were sent, so that their worker's death cannot free them."""
        return {(index, ticket): self.receive(index, ticket) for index, ticket, _ in references}

    def read_claimed(self, dict claimed, read, payload):
        """`read(payload)`, which receives the slabs that claim() gave. After an interrupt it can be repeated."""
        outer, self.claimed = self.claimed, claimed
        try:
            return read(payload)
        finally:
            self.claimed = outer

    def discard(self, references):
        """Frees slabs that were sent and will not be received."""
        for index, ticket, _ in references:
            slab_receive(self.slabs.table, index, ticket, 0)

    def reclaim(self, int dead):
        """Frees the slabs of a process that is known to have ended."""
        self.slabs.reclaim(dead)

    def reclaim_from_dead(self, keep):
        """Frees the slabs of every process that has ended, but for the pids in `keep`."""
        self.slabs.reclaim_from_dead(keep)

    def count(self, str name, uint64_t amount=1):
        """Adds to a counter that all processes share. True the first time that it is used."""
        return counter_add(&self.slabs.table.counts, name.encode("utf-8", "replace"), amount) == 0

    def counts(self):
        cdef counter_slot *slots = self.slabs.table.counts.slots
        return {
            slots[at].name.decode("utf-8", "replace"): slots[at].count
            for at in range(COUNTER_SLOTS) if slots[at].named
        }


cdef list owned_shared_slabs():
    cdef Pool pool
    return [
        pool.slabs for pool in [found() for found in list(open_pools.values())]
        if pool is not None and pool.slabs.shared and pool.usable_here
    ]


cdef list guarded = []  # the Slabs whose guard the fork in progress hands to its child


cdef void guard_held_slabs(Slabs slabs) noexcept:
    cdef Mapping mapping
    cdef list held = [mapping for mapping in slabs.mappings.values() if mapping.held]
    if not held:
        return
    cdef int guard = guard_open(slabs.fd), witness = -1
    cdef bint locked = all([guard_lock(guard, mapping.index) for mapping in held])
    slabs.guard = guard_map(guard)
    if not (locked and slabs.guard):
        if slabs.guard:
            guard_unmap(slabs.guard)
        locked, slabs.guard = False, witness_map(&witness)
    guarded.append(slabs)
    for mapping in held:
        mapping.forked = True
        mapping.locked |= locked
        mapping.unguarded |= not slabs.guard  # then the slab is never reused
        if slabs.guard and not locked:
            mapping.witnesses = [*living_witnesses(mapping), witness]


cdef void before_fork() noexcept:
    if PyGILState_Check():  # a child forked without the GIL can run no Python, and so reads no batch
        start_guards()


cdef void after_fork_in_parent() noexcept:
    if PyGILState_Check():
        unmap_guards()


cdef void start_guards() noexcept:
    global forks
    forks += 1
    guarded.clear()
    for slabs in owned_shared_slabs():
        guard_held_slabs(slabs)


cdef void unmap_guards() noexcept:
    cdef Slabs slabs
    for slabs in guarded:
        if slabs.guard:
            guard_unmap(slabs.guard)
    guarded.clear()


cdef void after_fork_in_child() noexcept nogil:
    global live_leases
    live_leases = 0  # the inherited ones are the parent's, and never end here


pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child)
