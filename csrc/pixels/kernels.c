/* The portable kernels, and the choice among the sets. */
#include "kernels.h"

#include <string.h>

#include "copy.h"

enum { CHUNK = 96 }; /* The sums of so many bytes are made together, in loops that compilers vectorise. */

static void convolve(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t bytes,
                     const weights *by) {
    int precision = by->precision;
    for (int64_t output = 0; output < by->outputs; output++) {
        taps from = by->taps[output];
        for (int64_t at = 0; at < bytes; at += CHUNK) {
            int32_t sums[CHUNK];
            int64_t count = least(bytes - at, CHUNK);
            for (int64_t i = 0; i < count; i++) sums[i] = 1 << (precision - 1);
            for (int64_t tap = 0, place = output * by->stride; tap < from.count; tap++, place++) {
                const uint8_t *line = src + (from.first + tap) * src_step + at;
                int32_t weight = by->low ? by->high[place] * 256 + by->low[place] : by->high[place];
                for (int64_t i = 0; i < count; i++) sums[i] += line[i] * weight;
            }
            for (int64_t i = 0; i < count; i++) {
                int32_t level = sums[i] >> precision;
                dst[output * dst_step + at + i] = level < 0 ? 0 : level > 255 ? 255 : level;
            }
        }
    }
}

static void pick(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines, int64_t count,
                 int64_t step) {
    for (int64_t y = 0; y < lines; y++) {
        if (step == 1) memcpy(dst + y * dst_step, src + y * src_step, count);
        else for (int64_t x = 0; x < count; x++) dst[y * dst_step + x] = src[y * src_step + x * step];
    }
}

static void transpose(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
                      int64_t bytes) {
    pick(dst, dst_step, src, 1, bytes, lines, src_step);
}

static void look_up(char *dst, const uint8_t *src, int64_t count, const uint32_t *table, bool stream) {
    (void)stream;
#pragma GCC unroll 8
    for (int64_t at = 0; at < count; at++) memcpy(dst + 4 * at, &table[src[at]], 4);
}

const kernel_set portable_kernels = {"portable", convolve, transpose, pick, look_up};

static const kernel_set *choose_kernels(void) {
#if defined(__x86_64__)
    if (!strcmp(copy_kernel_name(), "avx2")) {
        /* VBMI marks the processors that keep their clocks up: Intel's since Ice Lake, and AMD's since Zen 4. */
        bool is_wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni") &&
                       __builtin_cpu_supports("avx512vbmi");
        const char *wanted = getenv("SLABLOADER_KERNELS");
        return is_wide && !(wanted && !strcmp(wanted, "avx2")) ? &avx512_kernels : &avx2_kernels;
    }
#elif defined(__aarch64__)
    if (!strcmp(copy_kernel_name(), "neon")) return &neon_kernels;
#endif
    return &portable_kernels;
}

const kernel_set *chosen_kernels(void) {
    static const kernel_set *_Atomic chosen;
    const kernel_set *found = chosen;
    return found ? found : (chosen = choose_kernels());
}
