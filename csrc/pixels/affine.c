/* Pillow interpolates in doubles and then truncates, so a result can hang on its last bit. The same operations
 * are therefore done in the same order, for a run of pixels at a time. */
#include <string.h>

#include "kernels.h"
#include "planes.h"

enum { BORDER = 2, RUN = 64 }; /* The source gets a border that repeats its edge, so no tap needs a check. */

typedef struct {
    double across[RUN], down[RUN]; /* how far each point lies from its second tap */
    int32_t first[RUN];            /* where the 4 by 4 taps begin, which is negative outside the source */
    bool is_on_lines, is_on_columns;
} run;

INLINE void locate(run *restrict points, int64_t x0, int64_t y, int count, const double *matrix, image src, int32_t step) {
    double line = y + 0.5, from_x = matrix[1] * line, from_y = matrix[4] * line, width = src.width, height = src.height;
    double m0 = matrix[0], m2 = matrix[2], m3 = matrix[3], m5 = matrix[5];
    for (int at = 0; at < count; at++) {
        double column = (int32_t)x0 + at + 0.5, u = m0 * column + from_x + m2, v = m3 * column + from_y + m5;
        bool is_inside = (u >= 0) & (u < width) & (v >= 0) & (v < height);
        u = is_inside ? u - 0.5 : -2, v = is_inside ? v - 0.5 : -2;
        double left = __builtin_floor(u), top = __builtin_floor(v);
        points->across[at] = u - left, points->down[at] = v - top;
        points->first[at] = ((int32_t)top + BORDER - 1) * step + (int32_t)left + BORDER - 1;
    }
    uint64_t off_lines = 0, off_columns = 0, bits;
    for (int at = 0; at < count; at++) {
        memcpy(&bits, &points->down[at], 8), off_lines |= bits;
        memcpy(&bits, &points->across[at], 8), off_columns |= bits;
    }
    points->is_on_lines = !off_lines, points->is_on_columns = !off_columns;
}

INLINE int32_t tap(uint32_t four, int which) { return four >> (8 * which) & 255; }

/* Pillow's cubic has a = -1. Its coefficients are whole numbers for the first pass. */
#define CUBIC(a, b, c, d, t) ((b) + (t) * (((c) - (a)) + (t) * ((2 * ((a) - (b)) + (c) - (d)) + (t) * ((b) - (a) - (c) + (d)))))

INLINE void along_a_line(double *restrict levels, const uint8_t *line, const run *restrict points, int count, bool is_bicubic) {
    uint32_t taps[RUN];
    for (int at = 0; at < count; at++) memcpy(&taps[at], line + most(points->first[at], 0), 4);
    const double *t = points->across;
    if (points->is_on_columns)
        for (int at = 0; at < count; at++) levels[at] = tap(taps[at], 1);
    else if (is_bicubic)
        for (int at = 0; at < count; at++)
            levels[at] = CUBIC(tap(taps[at], 0), tap(taps[at], 1), tap(taps[at], 2), tap(taps[at], 3), t[at]);
    else
        for (int at = 0; at < count; at++) levels[at] = tap(taps[at], 1) + (tap(taps[at], 2) - tap(taps[at], 1)) * t[at];
}

INLINE void interpolate(uint8_t *restrict dst, const uint8_t *plane, int32_t step, const run *restrict points, int count,
                        bool is_bicubic) {
    double lines[4][RUN], *levels = lines[1];
    const double *t = points->down;
    for (int line = 0; line < 4; line++)
        if (line == 1 || (!points->is_on_lines && (line == 2 || is_bicubic)))
            along_a_line(lines[line], plane + line * step, points, count, is_bicubic);
    if (!points->is_on_lines && is_bicubic)
        for (int at = 0; at < count; at++) levels[at] = CUBIC(lines[0][at], lines[1][at], lines[2][at], lines[3][at], t[at]);
    else if (!points->is_on_lines)
        for (int at = 0; at < count; at++) levels[at] += (lines[2][at] - levels[at]) * t[at];
    for (int at = 0; at < count; at++) {
        int32_t level = levels[at], kept = dst[at];
        level = level < 0 ? 0 : level > 255 ? 255 : level;
        dst[at] = points->first[at] < 0 ? kept : level;
    }
}

INLINE bool planes_affine_loops(uint8_t *dst, int64_t height, int64_t width, image src, const double *matrix, bool is_bicubic) {
    int64_t step = src.width + 2 * BORDER, lines = src.height + 2 * BORDER;
    uint8_t *framed = malloc(src.channels * lines * step);
    if (!framed) return false;
    for (int64_t at = 0; at < src.channels * lines; at++) {
        const uint8_t *line = src.base + at / lines * src.channel_step + clamp(at % lines - BORDER, 0, src.height - 1) * src.line_step;
        memset(framed + at * step, line[0], BORDER);
        memcpy(framed + at * step + BORDER, line, src.width);
        memset(framed + (at + 1) * step - BORDER, line[src.width - 1], BORDER);
    }
    run points;
    for (int64_t y = 0; y < height; y++)
        for (int64_t x = 0; x < width; x += RUN) {
            int count = least(width - x, RUN);
            locate(&points, x, y, count, matrix, src, step);
            for (int64_t channel = 0; channel < src.channels; channel++)
                interpolate(dst + (channel * height + y) * width + x, framed + channel * lines * step, step, &points, count, is_bicubic);
        }
    free(framed);
    return true;
}
FOR_EACH_WIDTH(bool, planes_affine,
               (uint8_t * dst, int64_t height, int64_t width, image src, const double *matrix, bool is_bicubic),
               (dst, height, width, src, matrix, is_bicubic))
