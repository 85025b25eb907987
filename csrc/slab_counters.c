#include "slab_counters.h"

#include <stdatomic.h>
#include <string.h>

int64_t counter_add(counter_table *counts, const char *name, uint64_t amount) {
    uint64_t hash = 14695981039346656037u; /* FNV-1a */
    for (const char *at = name; *at; at++) hash = (hash ^ (unsigned char)*at) * 1099511628211u;
    hash |= 1;
    for (counter_slot *slot = counts->slots; slot < counts->slots + COUNTER_SLOTS; slot++) {
        uint64_t seen = slot->hash;
        if (!seen && atomic_compare_exchange_strong(&slot->hash, &seen, hash)) {
            memcpy(slot->name, name, strnlen(name, COUNTER_NAME_BYTES - 1));
            slot->named = 1;
        } else if (seen != hash) {
            continue;
        }
        return atomic_fetch_add(&slot->count, amount);
    }
    return -1;
}
