/* The table of a pool's slabs, shared by every process that uses the pool.
 *
 * There is no lock: each change of ownership is one compare-and-swap on the slab's state, so a
 * process that is killed or stopped at any instant blocks nobody. A slab is free once it has no holds:
 *
 *     free -> WRITER -> WRITER|SENT -> WRITER|READER -> READER -> free
 *     free -> READER -> WRITER|READER, while it is lent to several workers -> READER -> free
 *
 * The state also has the pid of its holder, so that a dead worker's slabs can be found, and a ticket
 * that changes with each use, so that a late message cannot claim a slab that has been reused.
 *
 * The file's free space is whatever no entry claims. A free list would lose a range, or hand it out
 * twice, when a process dies between changing the list and changing its entry.
 *
 * Every access is sequentially consistent, also from Cython, which reads the same _Atomic fields. A slab's
 * bytes are plain memory: the swap that ends one hold publishes them to whoever takes the next. Placing needs
 * more than release and acquire, since each of two claims must be visible before its maker looks for the other. */
#ifndef SLAB_TABLE_H
#define SLAB_TABLE_H

#include <stdbool.h>
#include <stdint.h>

#include "slab_counters.h"

#define SLAB_COUNT 8192

enum { SLAB_BACKED = 1, SLAB_WRITER = 2, SLAB_SENT = 4, SLAB_READER = 8 };

typedef struct {
    _Atomic uint64_t state;
    _Atomic uint64_t generation; /* names the memory: indices and offsets come back, this never does */
    _Atomic uint64_t extent;     /* its range of the file, in one word so that it is read whole */
    _Atomic uint64_t capacity;
    _Atomic uint64_t last_used;
} slab_entry;

typedef struct {
    _Atomic uint64_t used, clock, peak_in_flight, peak_taken, largest_batch;
    _Atomic uint64_t has_no_holes; /* the kernel has refused to punch one, so free ranges keep their pages */
    _Atomic uint64_t is_pinned;    /* the owner pins its slabs, and must be the one to give them back */
    counter_table counts;
    slab_entry slabs[SLAB_COUNT];
} slab_table;

typedef struct {
    uint64_t total, spare, in_flight, growing;
} slab_usage;

typedef struct {
    uint64_t offset, size;
} slab_range;

uint64_t slab_table_bytes(void);
slab_usage slab_table_usage(slab_table *table);
void slab_note_batch(slab_table *table, uint64_t bytes);
void slab_note_in_flight(slab_table *table, uint64_t bytes);
/* Whoever takes a slab calls this, in any process, so that no peak is missed. */
slab_usage slab_note_usage(slab_table *table);

/* Each returns the index of a slab that the caller now holds, or -1.
 * free:  the best fit. `mapped` has the generations that the caller has mapped, which win a tie.
 * empty: a new slab, which the caller must place and back with memory.
 * spare: the longest unused, for the caller to give back, while more than `keep` bytes are spare. */
int slab_take_free(slab_table *table, uint64_t bytes, unsigned hold, int pid, const uint64_t *mapped);
int slab_take_empty(slab_table *table, uint64_t bytes, unsigned hold, int pid);
int slab_take_spare(slab_table *table, uint64_t keep, int pid);
/* The spare bytes that a pool at work has use for: those that fill it up to the most that was ever taken at
 * once, which is what torch's loader would have held. Pinning is slow, so a pinned pool keeps more. */
uint64_t slab_useful_spare(slab_table *table);

/* Gives a new slab the lowest range of the file that is free. False if there is none just now. */
bool slab_place(slab_table *table, int index);
/* The range that is this slab's alone. Its size is 0 until the slab has been placed. */
slab_range slab_range_of(slab_table *table, int index);
/* For a slab that is being given back: trades its range for all that lies behind every other slab, until it is
 * marked empty. Returns where the file may then be cut off, or 0 if another process was quicker. */
uint64_t slab_claim_tail(slab_table *table, int index);

unsigned slab_flags(slab_table *table, int index);
int slab_holder(slab_table *table, int index);
void slab_mark_backed(slab_table *table, int index);
void slab_mark_empty(slab_table *table, int index);
void slab_drop(slab_table *table, int index, unsigned holds);

uint32_t slab_send(slab_table *table, int index);
/* Turns SENT into `hold` (0 discards the message). False if the ticket is out of date. */
bool slab_receive(slab_table *table, int index, uint32_t ticket, unsigned hold);
/* Adds a WRITER hold in the name of `pid` to a slab that the owner holds. Returns its ticket. */
uint32_t slab_lend(slab_table *table, int index, int pid);
bool slab_is_lent(slab_table *table, int index, uint32_t ticket);
/* Drops the holds of `dead` on one slab. True if it died while backing it: then it is now held by
 * `pid`, who must give its memory back. */
bool slab_reclaim(slab_table *table, int index, int dead, int pid);

#endif
