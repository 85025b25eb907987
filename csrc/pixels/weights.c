/* The operations on doubles come in the libraries' order, so that each weight rounds as theirs does.
 * Whether a library's compiler has fused them changed no weight among 33,000 pairs of sizes. */
#include "weights.h"

#include <math.h>
#include <string.h>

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

/* Fills `shares`, which add up to one, raises `largest` to them, and returns the inputs that they belong to. */
INLINE taps share_out(const axis *along, int64_t output, double *shares, double *largest) {
    double centre = (output + 0.5) * along->scale, total = 0;
    int64_t first = most((int64_t)(centre - along->support + 0.5), 0);
    int64_t count = least(least((int64_t)(centre + along->support + 0.5), along->inputs) - first, along->most_taps);
    for (int64_t at = 0; at < count; at++)
        total += shares[at] = response(along->kind, fabs((first + at - centre + 0.5) * along->shrink));
    for (int64_t at = 0; at < count; at++) {
        shares[at] /= total;
        *largest = shares[at] > *largest ? shares[at] : *largest;
    }
    return (taps){first, count};
}

static int short_precision(double largest_share) {
    int precision = 0;
    while (precision < FULL_PRECISION && (int)(0.5 + largest_share * (2 << precision)) <= INT16_MAX) precision++;
    return precision;
}

INLINE int32_t rounded(double value) { return (int32_t)(value + copysign(0.5, value)); }

bool compute_weights(weights *result, filter kind, int64_t inputs, int64_t outputs, span wanted, buffer *scratch) {
    double scale = (double)inputs / outputs, widening = scale > 1 ? scale : 1;
    double support = (kind.is_bicubic ? 2 : 1) * widening;
    axis along = {kind, inputs, least(2 * (int64_t)ceil(support) + 1, inputs), scale, support, 1 / widening};
    /* Torch's precision depends on all outputs, also on those that are not wanted. */
    span computed = kind.is_short ? (span){0, outputs} : wanted;
    int64_t stride = along.most_taps + 1, count = computed.size * stride;

    double *shares = reserve(scratch, count * (sizeof(double) + 2 * sizeof(int16_t)) + computed.size * sizeof(taps));
    if (!shares) return false;
    taps *all = (taps *)(shares + count);
    int16_t *high = (int16_t *)(all + computed.size), *low = high + count;
    memset(shares, 0, count * sizeof(double));
    double largest = 0;
    for (int64_t at = 0; at < computed.size; at++)
        all[at] = share_out(&along, computed.start + at, shares + at * stride, &largest);

    int precision = kind.is_short ? short_precision(largest) : FULL_PRECISION, low_bits = kind.is_short ? 0 : 8;
    int64_t skipped = wanted.start - computed.start;
    all += skipped, shares += skipped * stride;
    for (int64_t at = 0; at < wanted.size * stride; at++) {
        int32_t weight = rounded(shares[at] * (1 << precision));
        high[at] = weight >> low_bits, low[at] = weight & 255;
    }
    span reads = {all[0].first, all[wanted.size - 1].first + all[wanted.size - 1].count - all[0].first};
    for (int64_t at = 0; at < wanted.size; at++) all[at].first -= reads.start;
    *result = (weights){wanted.size, stride, precision, reads, all, high, kind.is_short ? NULL : low};
    return true;
}
