/* A gather that casts and normalises on the way. Each step is one IEEE operation in the target type, in
 * NumPy's order. A reciprocal or a fused multiply-add would be faster, and would round differently. */
#ifndef SLAB_CONVERT_H
#define SLAB_CONVERT_H

#include "gather.h"

/* Each pointer is NULL where the step is absent, and otherwise is to values of the target type. */
typedef struct {
    const char *divide;     /* one value */
    const char *mean, *std; /* one value per channel */
    const char *table;      /* convert_by_table only: 256 results per channel */
} convert_steps;

/* Converts count items that lie step bytes apart. They belong to one channel, or, with each_a_channel,
 * to consecutive ones. */
typedef void (*convert_kernel)(char *dst, const char *src, size_t count, int64_t step, const convert_steps *steps,
                               bool each_a_channel);

typedef struct {
    convert_kernel kernel;
    convert_steps steps;
    size_t item_bytes; /* of the target type */
    bool per_channel;  /* the source was prepared with keep_first_axis, and that axis is the channel */
} conversion;

/* Types are NumPy's kind and size, such as "u1" and "f4". NULL if there is no kernel for the pair. */
convert_kernel convert_by_arithmetic(const char *source_type, const char *target_type);

/* For one-byte sources and any target of 1, 2, 4 or 8 bytes; NULL for other sizes. */
convert_kernel convert_by_table(size_t item_bytes);

/* The indices must have passed gather_first_bad_index, and dst must be aligned for the target type. */
void convert_rows(char *dst, const gather_source *source, const conversion *how, const int64_t *indices,
                  size_t count, int max_threads);

#endif
