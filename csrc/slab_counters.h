/* Named counters in shared memory, for workers that have no channel to the trainer. Lock-free. */
#ifndef SLAB_COUNTERS_H
#define SLAB_COUNTERS_H

#include <stdint.h>

#define COUNTER_SLOTS 256
#define COUNTER_NAME_BYTES 232

typedef struct {
    _Atomic uint64_t hash, named, count;
    char name[COUNTER_NAME_BYTES]; /* plain memory: read it only after `named`, whose store publishes it */
} counter_slot;

typedef struct {
    counter_slot slots[COUNTER_SLOTS];
} counter_table;

/* Returns the count before the addition, or -1 when every slot has another name. */
int64_t counter_add(counter_table *counts, const char *name, uint64_t amount);

#endif
