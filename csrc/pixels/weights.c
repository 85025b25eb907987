/* The operations on doubles come in the libraries' order, so that each weight rounds as theirs does.
 * Whether a library's compiler has fused them changed no weight among 33,000 pairs of sizes. */
#include "weights.h"

#include <math.h>

enum { FULL_PRECISION = 22 };

typedef struct {
    filter kind;
    int64_t inputs, most_taps;
    double scale, support, shrink;
} axis;

/* The triangle, or Keys' cubic with a = -1/2. */
INLINE double response(filter kind, double x) {
    if (!kind.is_bicubic) return x < 1 ? 1 - x : 0;
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    if (x < 2) return (((x - 5) * x + 8) * x - 4) * -0.5;
    return 0;
}

/* Fills `shares`, which add up to one, and returns the inputs that they belong to. */
static span share_out(const axis *along, int64_t output, double *shares) {
    double centre = (output + 0.5) * along->scale, total = 0;
    int64_t first = most((int64_t)(centre - along->support + 0.5), 0);
    int64_t count = least(least((int64_t)(centre + along->support + 0.5), along->inputs) - first, along->most_taps);
    for (int64_t at = 0; at < count; at++)
        total += shares[at] = response(along->kind, fabs((first + at - centre + 0.5) * along->shrink));
    for (int64_t at = 0; at < count; at++) shares[at] /= total;
    return (span){first, count};
}

/* All outputs count, also those that are not wanted. */
static int short_precision(const axis *along, int64_t outputs, double *shares) {
    double largest = 0;
    for (int64_t output = 0; output < outputs; output++)
        for (int64_t at = share_out(along, output, shares).size; at--;)
            largest = shares[at] > largest ? shares[at] : largest;
    int precision = 0;
    while (precision < FULL_PRECISION && (int)(0.5 + largest * (2 << precision)) <= INT16_MAX) precision++;
    return precision;
}

INLINE int32_t rounded(double value) { return (int32_t)(value + copysign(0.5, value)); }

bool compute_weights(weights *result, filter kind, int64_t inputs, int64_t outputs, span wanted, buffer *scratch) {
    double scale = (double)inputs / outputs, widening = scale > 1 ? scale : 1;
    double support = (kind.is_bicubic ? 2 : 1) * widening;
    axis along = {kind, inputs, least(2 * (int64_t)ceil(support) + 1, inputs), scale, support, 1 / widening};
    int64_t stride = along.most_taps + 1, count = wanted.size;

    double *shares = reserve(scratch, stride * sizeof(double) + count * (sizeof(taps) + 2 * stride * sizeof(int16_t)));
    if (!shares) return false;
    taps *all = (taps *)(shares + stride);
    int16_t *high = (int16_t *)(all + count), *low = high + count * stride;
    int precision = kind.is_short ? short_precision(&along, outputs, shares) : FULL_PRECISION;
    double unit = 1 << precision;

    int64_t start = 0, end = 0;
    for (int64_t output = 0; output < count; output++) {
        span from = share_out(&along, wanted.start + output, shares);
        if (!output) start = from.start;
        end = end_of(from);
        int16_t *highs = high + output * stride, *lows = low + output * stride;
        for (int64_t at = 0; at < from.size; at++) {
            int32_t weight = rounded(shares[at] * unit);
            highs[at] = kind.is_short ? weight : weight >> 8, lows[at] = weight & 255;
        }
        highs[from.size] = lows[from.size] = 0;
        all[output] = (taps){from.start - start, from.size};
    }
    *result = (weights){count, stride, precision, {start, end - start}, all, high, kind.is_short ? NULL : low};
    return true;
}
