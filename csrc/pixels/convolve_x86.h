/* The convolution for both widths of x86's vectors. The file that includes this defines:
 *
 *     vector, and OP(name) for its intrinsics
 *     TARGET, the attribute that allows them
 *     add_products(sums, a, b), which adds two products of 16-bit numbers to each 32-bit sum
 *     NARROWER, the kernel_set for lines that fill no vector
 */
#include <string.h>

#include "kernels.h"

/* Not memcpy, of which older compilers make two halves. */
typedef vector __attribute__((aligned(1), may_alias)) loose_vector;

TARGET INLINE vector load(const void *from) { return *(const loose_vector *)from; }

TARGET INLINE vector broadcast_4(const void *from) {
    int32_t value;
    memcpy(&value, from, sizeof value);
    return OP(set1_epi32)(value);
}

/* The sums for one vector of bytes. Unpacking mixes up their order, and packing restores it. */
typedef struct {
    vector high[4], low[4];
} sums;

/* One multiplication takes a byte from each of two lines. */
TARGET INLINE void add_lines(sums *to, vector upper, vector lower, const weights *by, int64_t place, bool has_low) {
    vector zero = {0}, left = OP(unpacklo_epi8)(upper, lower), right = OP(unpackhi_epi8)(upper, lower);
    vector pairs[4] = {OP(unpacklo_epi8)(left, zero), OP(unpackhi_epi8)(left, zero),
                       OP(unpacklo_epi8)(right, zero), OP(unpackhi_epi8)(right, zero)};
    vector high = broadcast_4(by->high + place), low = has_low ? broadcast_4(by->low + place) : zero;
    for (int i = 0; i < 4; i++) {
        to->high[i] = add_products(to->high[i], pairs[i], high);
        if (has_low) to->low[i] = add_products(to->low[i], pairs[i], low);
    }
}

TARGET INLINE void convolve_line(uint8_t *restrict dst, const uint8_t *src, int64_t step, int64_t bytes,
                                 const weights *by, int64_t place, int64_t count, bool has_low) {
    /* The low sum matters only by what it carries into the high one, so both work at the high one's scale. */
    int precision = by->precision - (has_low ? 8 : 0);
    vector zero = {0}, half = OP(set1_epi32)(1 << (precision - 1)), shift = OP(set1_epi32)(precision);
    FOR_EACH_PIECE(at, bytes, (int64_t)sizeof(vector)) {
        sums total = {{half, half, half, half}, {zero, zero, zero, zero}};
        const uint8_t *line = src + at;
        int64_t tap = 0;
        for (; tap + 1 < count; tap += 2)
            add_lines(&total, load(line + tap * step), load(line + (tap + 1) * step), by, place + tap, has_low);
        if (tap < count) add_lines(&total, load(line + tap * step), zero, by, place + tap, has_low);
        vector levels[4];
        for (int i = 0; i < 4; i++) {
            vector sum = has_low ? OP(add_epi32)(total.high[i], OP(srai_epi32)(total.low[i], 8)) : total.high[i];
            levels[i] = OP(srav_epi32)(sum, shift);
        }
        vector packed = OP(packus_epi16)(OP(packs_epi32)(levels[0], levels[1]), OP(packs_epi32)(levels[2], levels[3]));
        *(loose_vector *)(dst + at) = packed;
    }
}

TARGET INLINE void convolve_lines(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t bytes,
                                  weights by, bool has_low) {
    for (int64_t output = 0; output < by.outputs; output++) {
        taps from = by.taps[output];
#define WITH_TAPS(count) \
    convolve_line(dst + output * dst_step, src + from.first * src_step, src_step, bytes, &by, output * by.stride, count, has_low)
        switch (from.count) { /* The usual counts get loops that are unrolled. */
        case 2: WITH_TAPS(2); break;
        case 3: WITH_TAPS(3); break;
        case 4: WITH_TAPS(4); break;
        default: WITH_TAPS(from.count);
        }
    }
}

TARGET static void convolve(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t bytes,
                            const weights *by) {
    if (bytes < (int64_t)sizeof(vector)) NARROWER.convolve(dst, dst_step, src, src_step, bytes, by);
    else if (by->low) convolve_lines(dst, dst_step, src, src_step, bytes, *by, true);
    else convolve_lines(dst, dst_step, src, src_step, bytes, *by, false);
}
