#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

typedef __m512i vector;
#define OP(name) _mm512_##name
#define TARGET __attribute__((target("avx512bw,avx512vnni")))
#define add_products _mm512_dpwssd_epi32
#define NARROWER avx2_kernels
#include "convolve_x86.h"

/* The table fills 16 vectors. One permutation chooses among 32 of its entries by the low five bits of each
 * byte, and the upper three choose among the eight results. */
TARGET INLINE __m512i look_up_16(const uint8_t *src, const __m512i *table) {
    __m512i index = _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)src)), found[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) found[i] = _mm512_permutex2var_epi32(table[2 * i], index, table[2 * i + 1]);
#pragma GCC unroll 3
    for (int left = 4, bit = 32; left; left /= 2, bit *= 2) {
        __mmask16 is_set = _mm512_test_epi32_mask(index, _mm512_set1_epi32(bit));
#pragma GCC unroll 4
        for (int i = 0; i < left; i++) found[i] = _mm512_mask_blend_epi32(is_set, found[2 * i], found[2 * i + 1]);
    }
    return found[0];
}

TARGET static void look_up(char *dst, const uint8_t *src, int64_t count, const uint32_t *table, bool stream) {
    __m512i held[16];
    for (int i = 0; i < 16; i++) held[i] = load(table + 16 * i);
    int64_t at = 0;
    if (stream && (uintptr_t)dst % 4 == 0) {
        at = least(-(uintptr_t)dst % 64 / 4, count);
        portable_kernels.look_up(dst, src, at, table, false);
        for (; at + 16 <= count; at += 16) _mm512_stream_si512((__m512i *)(dst + 4 * at), look_up_16(src + at, held));
    }
    for (; at + 16 <= count; at += 16) _mm512_storeu_si512(dst + 4 * at, look_up_16(src + at, held));
    portable_kernels.look_up(dst + 4 * at, src + at, count - at, table, false);
}

const kernel_set avx512_kernels = {"avx512", convolve, avx2_transpose, avx2_pick, look_up};
#endif
