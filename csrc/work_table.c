#include "work_table.h"

#include <stdatomic.h>

/* A state is serial << 16 | worker + 1. The low bits are 0 until it is claimed, and all are if it is free. */
enum { WORKER_BITS = 16, WORKER_MASK = (1 << WORKER_BITS) - 1 };

static bool is_open(int64_t state) { return state && !(state & WORKER_MASK); }

void work_post(work_table *table, int slot, int64_t serial, int64_t priority, int64_t offset, int64_t size) {
    work_slot *entry = &table->slots[slot];
    atomic_store_explicit(&entry->priority, priority, memory_order_relaxed);
    atomic_store_explicit(&entry->offset, offset, memory_order_relaxed);
    atomic_store_explicit(&entry->size, size, memory_order_relaxed);
    if (table->used <= slot) table->used = slot + 1;
    entry->state = serial << WORKER_BITS;
}

bool work_withdraw(work_table *table, int slot) {
    int64_t seen = table->slots[slot].state;
    return is_open(seen) && atomic_compare_exchange_strong(&table->slots[slot].state, &seen, 0);
}

void work_free(work_table *table, int slot) { table->slots[slot].state = 0; }

int work_holder(work_table *table, int slot) { return (int)(table->slots[slot].state & WORKER_MASK) - 1; }

static int most_urgent(work_table *table, int64_t *state) {
    int best = -1;
    int64_t least = 0;
    for (int64_t i = 0, used = table->used; i < used; i++) {
        int64_t seen = table->slots[i].state;
        if (!is_open(seen)) continue;
        int64_t priority = table->slots[i].priority;
        if (best < 0 || priority < least || (priority == least && seen < *state))
            best = i, least = priority, *state = seen;
    }
    return best;
}

int work_first(work_table *table) {
    int64_t state = 0;
    return most_urgent(table, &state);
}

int work_claim(work_table *table, int worker) {
    for (;;) {
        int64_t state = 0;
        int slot = most_urgent(table, &state);
        if (slot < 0) return -1;
        if (atomic_compare_exchange_strong(&table->slots[slot].state, &state, state | (worker + 1))) {
            table->slots[worker].rests = 0;
            return slot;
        }
    }
}

bool work_rest(work_table *table, int worker) {
    table->slots[worker].rests = 1;
    return work_first(table) < 0;
}

int work_resting(work_table *table, int start, int workers, bool wakes) {
    for (int worker = start; worker < workers; worker++)
        if (table->slots[worker].rests && (!wakes || atomic_exchange(&table->slots[worker].rests, 0)))
            return worker;
    return -1;
}
