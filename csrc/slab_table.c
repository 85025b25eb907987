#include "slab_table.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
    BLOCK = 64 << 10,        /* a multiple of every page size in use */
    LEAST_RESERVE = 8 << 20, /* spare memory below this is not worth giving back */
    RECURRING_BATCHES = 10,  /* a program that holds so many at once, to accumulate gradients, will do so again */
};

static unsigned flags_of(uint64_t state) { return state & 0xff; }
static int pid_of(uint64_t state) { return (state >> 8) & 0xffffff; }
static uint32_t ticket_of(uint64_t state) { return state >> 32; }

/* An extent is start << 32 | length << 1 | CONFIRMED, in blocks after the table. 0 claims nothing. */
enum { CONFIRMED = 1, MAX_BLOCKS = INT32_MAX };
static uint64_t start_of(uint64_t extent) { return extent >> 32; }
static uint64_t end_of(uint64_t extent) { return start_of(extent) + ((uint32_t)extent >> 1); }

static uint64_t round_up(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

static uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

static void raise_to(_Atomic uint64_t *peak, uint64_t value) {
    uint64_t seen = *peak;
    while (seen < value && !atomic_compare_exchange_weak(peak, &seen, value)) {}
}

static bool take(slab_entry *slab, uint64_t seen, unsigned flags, int pid) {
    uint64_t taken = (uint64_t)(ticket_of(seen) + 1) << 32 | (uint64_t)pid << 8 | flags;
    return atomic_compare_exchange_strong(&slab->state, &seen, taken);
}

uint64_t slab_table_bytes(void) { return round_up(sizeof(slab_table), BLOCK); }

slab_usage slab_table_usage(slab_table *table) {
    slab_usage usage = {0};
    for (uint64_t i = 0, used = table->used; i < used; i++) {
        unsigned flags = flags_of(table->slabs[i].state);
        uint64_t capacity = table->slabs[i].capacity;
        if (flags & SLAB_BACKED) usage.total += capacity;
        else if (flags) usage.growing += capacity;
        if (flags == SLAB_BACKED) usage.spare += capacity;
        if (flags & (SLAB_WRITER | SLAB_SENT)) usage.in_flight += capacity;
    }
    return usage;
}

void slab_note_batch(slab_table *table, uint64_t bytes) { raise_to(&table->largest_batch, bytes); }

void slab_note_in_flight(slab_table *table, uint64_t bytes) { raise_to(&table->peak_in_flight, bytes); }

static uint64_t taken_of(slab_usage usage) { return usage.total - usage.spare + usage.growing; }

slab_usage slab_note_usage(slab_table *table) {
    slab_usage usage = slab_table_usage(table);
    raise_to(&table->peak_in_flight, usage.in_flight);
    raise_to(&table->peak_taken, taken_of(usage));
    return usage;
}

int slab_take_free(slab_table *table, uint64_t bytes, unsigned hold, int pid, const uint64_t *mapped) {
    for (;;) {
        int best = -1;
        uint64_t best_cost = UINT64_MAX, best_state = 0;
        for (uint64_t i = 0, used = table->used; i < used; i++) {
            uint64_t state = table->slabs[i].state, capacity = table->slabs[i].capacity;
            /* A small field in a large slab would keep all of it for as long as it is held. */
            if (flags_of(state) != SLAB_BACKED || capacity < bytes || capacity > 2 * bytes) continue;
            uint64_t cost = capacity + (mapped[i] != table->slabs[i].generation);
            if (cost < best_cost) best = i, best_cost = cost, best_state = state;
        }
        if (best < 0) return -1;
        if (take(&table->slabs[best], best_state, SLAB_BACKED | hold, pid)) {
            table->slabs[best].last_used = ++table->clock;
            return best;
        }
    }
}

int slab_take_empty(slab_table *table, uint64_t bytes, unsigned hold, int pid) {
    /* Sixteen sizes per doubling: batches that vary a little share slabs, and waste 6% at most. */
    uint64_t step = (uint64_t)1 << (63 - __builtin_clzll(bytes | BLOCK) - 4);
    for (int i = 0; i < SLAB_COUNT; i++) {
        slab_entry *slab = &table->slabs[i];
        uint64_t state = slab->state;
        if (flags_of(state)) continue;
        raise_to(&table->used, i + 1);
        if (!take(slab, state, hold, pid)) continue;
        slab->capacity = round_up(bytes, step);
        slab->generation = slab->last_used = ++table->clock;
        return i;
    }
    return -1;
}

static int compare_extents(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static uint64_t first_fit(slab_table *table, uint64_t length) {
    uint64_t used = table->used, extents[used], count = 0, start = 0;
    for (uint64_t i = 0; i < used; i++)
        if ((extents[count] = table->slabs[i].extent)) count++;
    qsort(extents, count, sizeof *extents, compare_extents);
    for (uint64_t i = 0; i < count && start_of(extents[i]) < start + length; i++)
        if (start < end_of(extents[i])) start = end_of(extents[i]);
    return start;
}

static bool overlaps_another(slab_table *table, uint64_t index, uint64_t extent) {
    for (uint64_t i = 0, used = table->used; i < used; i++) {
        uint64_t other = table->slabs[i].extent;
        if (i != index && start_of(other) < end_of(extent) && start_of(extent) < end_of(other)) return true;
    }
    return false;
}

/* Claims first and checks afterwards, so of two claims that overlap at least one sees the other, and is
 * withdrawn. Until it is confirmed a claim may lie on a live slab, and so it is never punched. */
bool slab_place(slab_table *table, int index) {
    slab_entry *slab = &table->slabs[index];
    uint64_t length = round_up(slab->capacity, BLOCK) / BLOCK, extent;
    do {
        slab->extent = 0;
        uint64_t start = first_fit(table, length);
        if (start + length > MAX_BLOCKS) return false;
        slab->extent = extent = start << 32 | length << 1;
    } while (overlaps_another(table, index, extent));
    slab->extent = extent | CONFIRMED;
    return true;
}

slab_range slab_range_of(slab_table *table, int index) {
    uint64_t extent = table->slabs[index].extent, start = start_of(extent);
    if (!(extent & CONFIRMED)) return (slab_range){0, 0};
    return (slab_range){slab_table_bytes() + start * BLOCK, (end_of(extent) - start) * BLOCK};
}

uint64_t slab_claim_tail(slab_table *table, int index) {
    uint64_t start = 0;
    table->slabs[index].extent = 0;
    for (uint64_t i = 0, used = table->used; i < used; i++) {
        uint64_t end = end_of(table->slabs[i].extent);
        if (end > start) start = end;
    }
    uint64_t tail = table->slabs[index].extent = start << 32 | (MAX_BLOCKS - start) << 1;
    return start == MAX_BLOCKS || overlaps_another(table, index, tail) ? 0 : slab_table_bytes() + start * BLOCK;
}

uint64_t slab_useful_spare(slab_table *table) {
    uint64_t taken = taken_of(slab_table_usage(table)), peak = larger(table->peak_taken, taken);
    /* A slab is a sixteenth larger than its field at most. */
    uint64_t batch = larger(table->largest_batch / 16 * 17, LEAST_RESERVE / 2);
    uint64_t recurring = larger(table->peak_in_flight + 2 * batch, RECURRING_BATCHES * batch);
    if (table->is_pinned) return peak - taken + 2 * batch;
    if (peak <= recurring) return peak - taken + LEAST_RESERVE;
    /* The program has kept many batches, perhaps a whole epoch. Those go back as it drops them. */
    return larger(recurring, taken + 2 * batch) - taken;
}

int slab_take_spare(slab_table *table, uint64_t keep, int pid) {
    for (;;) {
        uint64_t spare = 0, oldest_use = UINT64_MAX, oldest_state = 0;
        int oldest = -1;
        for (uint64_t i = 0, used = table->used; i < used; i++) {
            uint64_t state = table->slabs[i].state, last_used = table->slabs[i].last_used;
            if (flags_of(state) != SLAB_BACKED) continue;
            spare += table->slabs[i].capacity;
            if (last_used < oldest_use) oldest = i, oldest_use = last_used, oldest_state = state;
        }
        if (oldest < 0 || spare <= keep) return -1;
        if (take(&table->slabs[oldest], oldest_state, SLAB_WRITER, pid)) return oldest;
    }
}

unsigned slab_flags(slab_table *table, int index) { return flags_of(table->slabs[index].state); }
int slab_holder(slab_table *table, int index) { return pid_of(table->slabs[index].state); }
void slab_mark_backed(slab_table *table, int index) { table->slabs[index].state |= SLAB_BACKED; }

void slab_mark_empty(slab_table *table, int index) {
    table->slabs[index].extent = 0;
    table->slabs[index].capacity = 0;
    slab_drop(table, index, 0xff);
}

void slab_drop(slab_table *table, int index, unsigned holds) { table->slabs[index].state &= ~(uint64_t)holds; }

uint32_t slab_send(slab_table *table, int index) {
    return ticket_of(table->slabs[index].state |= SLAB_SENT);
}

bool slab_receive(slab_table *table, int index, uint32_t ticket, unsigned hold) {
    if (index < 0 || index >= SLAB_COUNT) return false;
    _Atomic uint64_t *state = &table->slabs[index].state;
    for (uint64_t seen = *state; ticket_of(seen) == ticket && (seen & SLAB_SENT);)
        if (atomic_compare_exchange_weak(state, &seen, (seen & ~(uint64_t)SLAB_SENT) | hold)) return true;
    return false;
}

uint32_t slab_lend(slab_table *table, int index, int pid) {
    uint64_t seen = table->slabs[index].state; /* nobody else changes a slab that only the owner holds */
    table->slabs[index].state = (uint64_t)ticket_of(seen) << 32 | (uint64_t)pid << 8 | flags_of(seen) | SLAB_WRITER;
    return ticket_of(seen);
}

bool slab_is_lent(slab_table *table, int index, uint32_t ticket) {
    uint64_t state = table->slabs[index].state;
    return ticket_of(state) == ticket && flags_of(state) == (SLAB_BACKED | SLAB_WRITER | SLAB_READER);
}

bool slab_reclaim(slab_table *table, int index, int dead, int pid) {
    slab_entry *slab = &table->slabs[index];
    const uint64_t holds = SLAB_WRITER | SLAB_SENT;
    for (;;) {
        uint64_t seen = slab->state;
        if (pid_of(seen) != dead || !(seen & holds)) return false;
        if (!(seen & SLAB_BACKED)) return take(slab, seen, SLAB_WRITER, pid);
        if (atomic_compare_exchange_strong(&slab->state, &seen, seen & ~holds)) return false;
    }
}
