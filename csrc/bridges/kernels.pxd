# The C headers that the pool and the collator use, as Cython sees them.
from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef extern from "copy.h" nogil:
    enum: COPY_MAX_DIMS
    const char *copy_kernel_name()
    bint copy_should_stream(size_t row_bytes, size_t total_bytes)
    void copy_streaming(void *dst, const void *src, size_t size, const void *next)
    void copy_prefetch(const void *next, size_t size)
    void copy_fence()
    void copy_strided(char *dst, const char *src, int ndim, const int64_t *shape, const int64_t *strides,
                      size_t item_bytes)
    void copy_rows(char *dst, const char **rows, size_t count, size_t row_bytes, int max_threads)
    void copy_fill(char *dst, size_t count, const char *item, size_t item_bytes)


cdef extern from "slab_counters.h" nogil:
    enum: COUNTER_SLOTS
    ctypedef struct counter_slot:
        uint64_t named, count
        char *name
    ctypedef struct counter_table:
        counter_slot *slots
    int64_t counter_add(counter_table *counts, const char *name, uint64_t amount)


cdef extern from "slab_table.h" nogil:
    enum: SLAB_COUNT, SLAB_BACKED, SLAB_WRITER, SLAB_SENT, SLAB_READER
    ctypedef struct slab_entry:
        uint64_t generation, capacity
    ctypedef struct slab_table:
        uint64_t used, clock, has_no_holes, is_pinned
        counter_table counts
        slab_entry *slabs
    ctypedef struct slab_usage:
        uint64_t total, spare, in_flight, growing
    ctypedef struct slab_range:
        uint64_t offset, size
    uint64_t slab_table_bytes()
    slab_usage slab_table_usage(slab_table *table)
    slab_usage slab_note_usage(slab_table *table)
    void slab_note_batch(slab_table *table, uint64_t size)
    int slab_take_free(slab_table *table, uint64_t size, unsigned hold, int pid, const uint64_t *mapped)
    int slab_take_empty(slab_table *table, uint64_t size, unsigned hold, int pid)
    int slab_take_spare(slab_table *table, uint64_t keep, int pid)
    uint64_t slab_useful_spare(slab_table *table)
    bint slab_place(slab_table *table, int index)
    slab_range slab_range_of(slab_table *table, int index)
    uint64_t slab_claim_tail(slab_table *table, int index)
    unsigned slab_flags(slab_table *table, int index)
    int slab_holder(slab_table *table, int index)
    void slab_mark_backed(slab_table *table, int index)
    void slab_mark_empty(slab_table *table, int index)
    void slab_drop(slab_table *table, int index, unsigned holds)
    uint32_t slab_send(slab_table *table, int index)
    bint slab_receive(slab_table *table, int index, uint32_t ticket, unsigned hold)
    void slab_note_in_flight(slab_table *table, uint64_t size)
    uint32_t slab_lend(slab_table *table, int index, int pid)
    bint slab_is_lent(slab_table *table, int index, uint32_t ticket)
    bint slab_reclaim(slab_table *table, int index, int dead, int pid)


cdef extern from "slab_memory.h" nogil:
    int memory_create()
    bint memory_reserve(int fd, uint64_t offset, uint64_t size)
    bint memory_punch(int fd, uint64_t offset, uint64_t size)
    bint memory_cut_off(int fd, uint64_t offset)
    uint64_t memory_in_file(int fd)
    void memory_punch_mapped(void *address, uint64_t size)
    void *memory_map(int fd, uint64_t offset, uint64_t size, bint populate)
    void memory_unmap(void *address, uint64_t size)
    bint process_is_gone(int pid)
    int guard_open(int fd)
    bint guard_lock(int guard, int index)
    void *guard_map(int guard)
    void guard_unmap(void *mapping)
    bint guard_is_locked(int fd, int index)
    void *witness_map(int *witness)
    bint witness_is_mapped(int witness)
