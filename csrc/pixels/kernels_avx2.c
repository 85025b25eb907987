#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <string.h>

#include "picker.h"

#define AVX2 __attribute__((target("avx2")))

AVX2 INLINE __m128i load_16(const void *from) { return _mm_loadu_si128(from); }
AVX2 INLINE __m256i load_32(const void *from) { return _mm256_loadu_si256(from); }

AVX2 INLINE __m256i broadcast_4(const void *from) {
    int32_t value;
    memcpy(&value, from, sizeof value);
    return _mm256_set1_epi32(value);
}

/* The sums for 32 bytes. Unpacking mixes up their order, and packing restores it. */
typedef struct {
    __m256i high[4], low[4];
} sums;

/* One multiplication takes a byte from each of two lines. */
AVX2 INLINE void add_lines(sums *to, __m256i upper, __m256i lower, const weights *by, int64_t place, bool has_low) {
    __m256i zero = _mm256_setzero_si256();
    __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
    __m256i pairs[4] = {_mm256_unpacklo_epi8(left, zero), _mm256_unpackhi_epi8(left, zero),
                        _mm256_unpacklo_epi8(right, zero), _mm256_unpackhi_epi8(right, zero)};
    __m256i high = broadcast_4(by->high + place), low = has_low ? broadcast_4(by->low + place) : zero;
    for (int i = 0; i < 4; i++) {
        to->high[i] = _mm256_add_epi32(to->high[i], _mm256_madd_epi16(pairs[i], high));
        if (has_low) to->low[i] = _mm256_add_epi32(to->low[i], _mm256_madd_epi16(pairs[i], low));
    }
}

AVX2 INLINE void convolve_line(uint8_t *restrict dst, const uint8_t *src, int64_t step, int64_t bytes,
                               const weights *by, int64_t place, int64_t count, bool has_low) {
    /* The low sum matters only by what it carries into the high one, so both work at the high one's scale. */
    int precision = by->precision - (has_low ? 8 : 0);
    __m256i half = _mm256_set1_epi32(1 << (precision - 1)), zero = _mm256_setzero_si256();
    __m256i shift = _mm256_set1_epi32(precision);
    FOR_EACH_PIECE(at, bytes, 32) {
        sums total = {{half, half, half, half}, {zero, zero, zero, zero}};
        const uint8_t *line = src + at;
        int64_t tap = 0;
        for (; tap + 1 < count; tap += 2)
            add_lines(&total, load_32(line + tap * step), load_32(line + (tap + 1) * step), by, place + tap, has_low);
        if (tap < count) add_lines(&total, load_32(line + tap * step), zero, by, place + tap, has_low);
        __m256i levels[4];
        for (int i = 0; i < 4; i++) {
            __m256i sum = has_low ? _mm256_add_epi32(total.high[i], _mm256_srai_epi32(total.low[i], 8)) : total.high[i];
            levels[i] = _mm256_srav_epi32(sum, shift);
        }
        _mm256_storeu_si256((__m256i *)(dst + at), _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                                                                       _mm256_packs_epi32(levels[2], levels[3])));
    }
}

AVX2 INLINE void convolve_lines(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t bytes,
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

AVX2 static void convolve(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t bytes,
                          const weights *by) {
    if (bytes < 32) portable_kernels.convolve(dst, dst_step, src, src_step, bytes, by);
    else if (by->low) convolve_lines(dst, dst_step, src, src_step, bytes, *by, true);
    else convolve_lines(dst, dst_step, src, src_step, bytes, *by, false);
}

/* Hides a pointer's value from the compiler, which would otherwise keep a tile's 48 addresses on the stack. */
#define ADVANCE(pointer, step) __asm__("" : "=r"(pointer) : "0"(pointer + step))

/* Three perfect shuffles turn 8 lines of 16 bytes into 16 lines of 8, two in each vector. The upper halves of
 * the vectors do the same for the lines that lie 16 further down. */
AVX2 INLINE void transpose_8_lines(__m256i *now, const uint8_t *src, int64_t step) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        now[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load_16(src)), load_16(src + 16 * step), 1);
        ADVANCE(src, step);
    }
#pragma GCC unroll 3
    for (int round = 0; round < 3; round++) {
        __m256i next[8];
        for (int i = 0; i < 4; i++) {
            next[2 * i] = _mm256_unpacklo_epi8(now[i], now[i + 4]);
            next[2 * i + 1] = _mm256_unpackhi_epi8(now[i], now[i + 4]);
        }
        for (int i = 0; i < 8; i++) now[i] = next[i];
    }
}

/* 32 lines of 16 bytes. */
AVX2 INLINE void transpose_tile(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step) {
    __m256i upper[8], lower[8];
    transpose_8_lines(upper, src, src_step);
    transpose_8_lines(lower, src + 8 * src_step, src_step);
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        _mm256_storeu_si256((__m256i *)dst, _mm256_unpacklo_epi64(upper[i], lower[i]));
        _mm256_storeu_si256((__m256i *)(dst + dst_step), _mm256_unpackhi_epi64(upper[i], lower[i]));
        ADVANCE(dst, 2 * dst_step);
    }
}

AVX2 static void transpose(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
                           int64_t bytes) {
    if (lines < 32 || bytes < 16) return portable_kernels.transpose(dst, dst_step, src, src_step, lines, bytes);
    FOR_EACH_PIECE(y, lines, 32)
        FOR_EACH_PIECE(x, bytes, 16) transpose_tile(dst + x * dst_step + y, dst_step, src + y * src_step + x, src_step);
}

AVX2 INLINE void pick_with(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
                           int64_t count, int step) {
    uint8_t shuffles[MOST_LOADS][PICKED];
    for (int load = 0; load < abs(step); load++)
        for (int lane = 0; lane < PICKED; lane++) shuffles[load][lane] = lane_index(step, load, lane);
    for (int64_t y = 0; y < lines; y++)
        FOR_EACH_PIECE(x, count, PICKED) {
            const uint8_t *first = src + y * src_step + x * step;
            __m128i picked = _mm_setzero_si128();
            for (int load = 0; load < abs(step); load++)
                picked |= _mm_shuffle_epi8(load_16(first + load_offset(step, load)), load_16(shuffles[load]));
            _mm_storeu_si128((__m128i *)(dst + y * dst_step + x), picked);
        }
}

AVX2 static void pick(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
                      int64_t count, int64_t step) {
    if (count >= PICKED) PICK_BY_STEP(step, pick_with, dst, dst_step, src, src_step, lines, count)
    portable_kernels.pick(dst, dst_step, src, src_step, lines, count, step);
}

/* Not the gather instruction: it is no faster on AMD, and Intel's microcode has made it several times slower. */
AVX2 INLINE __m256i look_up_8(const uint8_t *src, const uint32_t *table) {
#define ENTRY(i) broadcast_4(table + src[i])
#define TWO(i) _mm256_blend_epi32(ENTRY(i), ENTRY(i + 1), 0xAA)
#define FOUR(i) _mm256_blend_epi32(TWO(i), TWO(i + 2), 0xCC)
    return _mm256_blend_epi32(FOUR(0), FOUR(4), 0xF0);
}

AVX2 static void look_up(char *dst, const uint8_t *src, int64_t count, const uint32_t *table, bool stream) {
    int64_t at = 0;
    if (stream && (uintptr_t)dst % 4 == 0) {
        at = least(-(uintptr_t)dst % 32 / 4, count);
        portable_kernels.look_up(dst, src, at, table, false);
        for (; at + 8 <= count; at += 8) _mm256_stream_si256((__m256i *)(dst + 4 * at), look_up_8(src + at, table));
    }
    for (; at + 8 <= count; at += 8) _mm256_storeu_si256((__m256i *)(dst + 4 * at), look_up_8(src + at, table));
    portable_kernels.look_up(dst + 4 * at, src + at, count - at, table, false);
}

const kernel_set avx2_kernels = {convolve, transpose, pick, look_up};
#endif
