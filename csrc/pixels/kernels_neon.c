#include "kernels.h"

#if defined(__aarch64__)
#include "neon.h"
#include "picker.h"

INLINE void convolve_line(uint8_t *restrict dst, const uint8_t *src, int64_t step, int64_t bytes, const weights *by,
                          int64_t place, int64_t count, bool has_low) {
    /* The low sum matters only by what it carries into the high one. A rounding shift adds the half. */
    int32x4_t shift = vdupq_n_s32((has_low ? 8 : 0) - by->precision), zero = vdupq_n_s32(0);
    FOR_EACH_PIECE(at, bytes, 16) {
        int32x4_t high[4] = {zero, zero, zero, zero}, low[4] = {zero, zero, zero, zero};
        for (int64_t tap = 0; tap < count; tap++) {
            uint8x16_t line = vld1q_u8(src + tap * step + at);
            int16x8_t halves[2] = {vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(line))),
                                   vreinterpretq_s16_u16(vmovl_high_u8(line))};
            for (int i = 0; i < 2; i++) {
                high[2 * i] = vmlal_n_s16(high[2 * i], vget_low_s16(halves[i]), by->high[place + tap]);
                high[2 * i + 1] = vmlal_high_n_s16(high[2 * i + 1], halves[i], by->high[place + tap]);
                if (!has_low) continue;
                low[2 * i] = vmlal_n_s16(low[2 * i], vget_low_s16(halves[i]), by->low[place + tap]);
                low[2 * i + 1] = vmlal_high_n_s16(low[2 * i + 1], halves[i], by->low[place + tap]);
            }
        }
        int16x4_t levels[4];
        for (int i = 0; i < 4; i++)
            levels[i] = vqmovn_s32(vrshlq_s32(has_low ? vsraq_n_s32(high[i], low[i], 8) : high[i], shift));
        vst1q_u8(dst + at, vcombine_u8(vqmovun_s16(vcombine_s16(levels[0], levels[1])),
                                       vqmovun_s16(vcombine_s16(levels[2], levels[3]))));
    }
}

static void convolve(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t bytes,
                     const weights *by) {
    if (bytes < 16) return portable_kernels.convolve(dst, dst_step, src, src_step, bytes, by);
    for (int64_t output = 0; output < by->outputs; output++) {
        taps from = by->taps[output];
        uint8_t *line = dst + output * dst_step;
        const uint8_t *first = src + from.first * src_step;
        if (by->low) convolve_line(line, first, src_step, bytes, by, output * by->stride, from.count, true);
        else convolve_line(line, first, src_step, bytes, by, output * by->stride, from.count, false);
    }
}

/* Four perfect shuffles transpose 16 by 16 bytes. */
INLINE void transpose_tile(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step) {
    uint8x16_t now[16], next[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) now[i] = vld1q_u8(src + i * src_step);
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            next[2 * i] = vzip1q_u8(now[i], now[i + 8]);
            next[2 * i + 1] = vzip2q_u8(now[i], now[i + 8]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) now[i] = next[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) vst1q_u8(dst + i * dst_step, now[i]);
}

static void transpose(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
                      int64_t bytes) {
    if (lines < 16 || bytes < 16) return portable_kernels.transpose(dst, dst_step, src, src_step, lines, bytes);
    FOR_EACH_PIECE(y, lines, 16)
        FOR_EACH_PIECE(x, bytes, 16) transpose_tile(dst + x * dst_step + y, dst_step, src + y * src_step + x, src_step);
}

INLINE void pick_with(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
                      int64_t count, int step) {
    uint8_t shuffles[MOST_LOADS][PICKED];
    for (int load = 0; load < abs(step); load++)
        for (int lane = 0; lane < PICKED; lane++) shuffles[load][lane] = lane_index(step, load, lane);
    for (int64_t y = 0; y < lines; y++)
        FOR_EACH_PIECE(x, count, PICKED) {
            const uint8_t *first = src + y * src_step + x * step;
            uint8x16_t picked = vdupq_n_u8(0);
            for (int load = 0; load < abs(step); load++)
                picked |= vqtbl1q_u8(vld1q_u8(first + load_offset(step, load)), vld1q_u8(shuffles[load]));
            vst1q_u8(dst + y * dst_step + x, picked);
        }
}

static void pick(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines, int64_t count,
                 int64_t step) {
    if (count >= PICKED) PICK_BY_STEP(step, pick_with, dst, dst_step, src, src_step, lines, count)
    portable_kernels.pick(dst, dst_step, src, src_step, lines, count, step);
}

INLINE uint8x16_t look_up_4(const uint8_t *src, const uint32_t *table) {
    return vreinterpretq_u8_u32((uint32x4_t){table[src[0]], table[src[1]], table[src[2]], table[src[3]]});
}

static void look_up(char *dst, const uint8_t *src, int64_t count, const uint32_t *table, bool stream) {
    int64_t at = 0;
    for (; stream && at + 8 <= count; at += 8)
        neon_stream(dst + 4 * at, look_up_4(src + at, table), look_up_4(src + at + 4, table));
    portable_kernels.look_up(dst + 4 * at, src + at, count - at, table, false);
}

const kernel_set neon_kernels = {"neon", convolve, transpose, pick, look_up};
#endif
