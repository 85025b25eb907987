#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "picker.h"

typedef __m256i vector;
#define OP(name) _mm256_##name
#define TARGET __attribute__((target("avx2")))
#define add_products(sums, a, b) _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))
#define NARROWER portable_kernels
#include "convolve_x86.h"

TARGET INLINE __m128i load_16(const void *from) { return _mm_loadu_si128(from); }

/* Hides a pointer's value from the compiler, which would otherwise keep a tile's 48 addresses on the stack. */
#define ADVANCE(pointer, step) __asm__("" : "=r"(pointer) : "0"(pointer + step))

/* Three perfect shuffles turn 8 lines of 16 bytes into 16 lines of 8, two in each vector. The upper halves of
 * the vectors do the same for the lines that lie 16 further down. */
TARGET INLINE void transpose_8_lines(__m256i *now, const uint8_t *src, int64_t step) {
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
TARGET INLINE void transpose_tile(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step) {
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

TARGET void avx2_transpose(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
                           int64_t bytes) {
    if (lines < 32 || bytes < 16) return portable_kernels.transpose(dst, dst_step, src, src_step, lines, bytes);
    FOR_EACH_PIECE(y, lines, 32)
        FOR_EACH_PIECE(x, bytes, 16) transpose_tile(dst + x * dst_step + y, dst_step, src + y * src_step + x, src_step);
}

TARGET INLINE void pick_with(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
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

TARGET void avx2_pick(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
                      int64_t count, int64_t step) {
    if (count >= PICKED) PICK_BY_STEP(step, pick_with, dst, dst_step, src, src_step, lines, count)
    portable_kernels.pick(dst, dst_step, src, src_step, lines, count, step);
}

/* Not the gather instruction: it is no faster on AMD, and Intel's microcode has made it several times slower. */
TARGET INLINE __m256i look_up_8(const uint8_t *src, const uint32_t *table) {
#define ENTRY(i) broadcast_4(table + src[i])
#define TWO(i) _mm256_blend_epi32(ENTRY(i), ENTRY(i + 1), 0xAA)
#define FOUR(i) _mm256_blend_epi32(TWO(i), TWO(i + 2), 0xCC)
    return _mm256_blend_epi32(FOUR(0), FOUR(4), 0xF0);
}

TARGET static void look_up(char *dst, const uint8_t *src, int64_t count, const uint32_t *table, bool stream) {
    int64_t at = 0;
    if (stream && (uintptr_t)dst % 4 == 0) {
        at = least(-(uintptr_t)dst % 32 / 4, count);
        portable_kernels.look_up(dst, src, at, table, false);
        for (; at + 8 <= count; at += 8) _mm256_stream_si256((__m256i *)(dst + 4 * at), look_up_8(src + at, table));
    }
    for (; at + 8 <= count; at += 8) _mm256_storeu_si256((__m256i *)(dst + 4 * at), look_up_8(src + at, table));
    portable_kernels.look_up(dst + 4 * at, src + at, count - at, table, false);
}

const kernel_set avx2_kernels = {"avx2", convolve, avx2_transpose, avx2_pick, look_up};
#endif
