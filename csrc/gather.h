/* Gathers rows of a strided array into packed memory. Knows no Python, and any thread may call it. */
#ifndef SLAB_GATHER_H
#define SLAB_GATHER_H

#include "copy.h"

typedef struct {
    const char *base;
    int64_t length, row_stride; /* strides are in bytes, and may be zero or negative */
    size_t item_bytes;
    int ndim; /* of one row */
    int64_t shape[COPY_MAX_DIMS], strides[COPY_MAX_DIMS];
    /* Set by gather_prepare: */
    size_t row_items;
    size_t prefetch_bytes, prefetch_rows; /* how much of a coming row to ask for, and how early */
} gather_source;

/* Fills in the derived fields, and merges the axes that run on in memory so that at least one is left.
 * With keep_first_axis, axis 0 stays an axis of its own. */
void gather_prepare(gather_source *source, bool keep_first_axis);

/* The position of the first index outside [-length, length), or count if there is none. */
size_t gather_first_bad_index(const int64_t *indices, size_t count, int64_t length);

/* The indices must have passed gather_first_bad_index. */
void gather_rows(char *dst, const gather_source *source, const int64_t *indices, size_t count, int max_threads);

static inline const char *gather_row(const gather_source *source, int64_t index) {
    return source->base + (index < 0 ? index + source->length : index) * source->row_stride;
}

/* A prefetch never faults, so it reads nothing from a memmap's file and may point past a row. */
static inline __attribute__((always_inline)) void gather_prefetch(const gather_source *source,
                                                                  const int64_t *indices, size_t at, size_t end) {
    if (at + source->prefetch_rows >= end) return;
    const char *row = gather_row(source, indices[at + source->prefetch_rows]);
    for (size_t byte = 0; byte < source->prefetch_bytes; byte += 64) __builtin_prefetch(row + byte);
    __builtin_prefetch(row + source->prefetch_bytes - 1);
}

#endif
