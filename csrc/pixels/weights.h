/* The integer weights of a resize along one axis, as Pillow and torch compute them. */
#ifndef PIXELS_WEIGHTS_H
#define PIXELS_WEIGHTS_H

#include "image.h"

typedef struct {
    bool is_bicubic;
    bool is_short; /* Torch gives the largest weight 15 bits. Pillow gives every weight 22 bits after the point. */
} filter;

typedef struct {
    int32_t first, count; /* `first` counts from the start of `reads` */
} taps;

/* An output is the sum of its taps times their weights, divided by 2^precision, rounded half up and clamped.
 * A weight is `high * 256 + low`, or `high` alone where `low` is NULL, so that 16-bit multiplications suffice.
 * Those of output i start at i * stride, and an odd number of them is followed by a zero. */
typedef struct {
    int64_t outputs, stride;
    int precision;
    span reads; /* the inputs that any of the outputs needs */
    const taps *taps;
    const int16_t *high, *low;
} weights;

/* For the `wanted` ones of `outputs`. They live in `scratch`. False if there is no memory. */
bool compute_weights(weights *result, filter kind, int64_t inputs, int64_t outputs, span wanted, buffer *scratch);

#endif
