/* Named counters in shared memory, for workers that have no channel to the trainer. Lock-free. */
#ifndef SLAB_TALLY_H
#define SLAB_TALLY_H

#include <stdint.h>

#define TALLY_SLOTS 256
#define TALLY_NAME 232

typedef struct {
    _Atomic uint64_t hash, named, count;
    char name[TALLY_NAME];
} tally_slot;

typedef struct {
    tally_slot slots[TALLY_SLOTS];
} tally;

/* Returns the count before the addition, or -1 when every slot has another name. */
int64_t tally_add(tally *counts, const char *name, uint64_t amount);

#endif
