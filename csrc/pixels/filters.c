#include <math.h>
#include <string.h>

#include "kernels.h"
#include "planes.h"

enum { BOX_PASSES = 3, FRACTION_BITS = 24 };

/* Pillow sums floats. The exact result is a number of thirteenths, which is too far from a half for that to show. */
INLINE void plane_smooth_loops(uint8_t *restrict dst, const uint8_t *restrict src, int64_t height, int64_t width) {
    memcpy(dst, src, height * width);
    for (int64_t y = 1; y < height - 1; y++) {
        const uint8_t *above = src + (y - 1) * width, *line = above + width, *below = line + width;
        for (int64_t x = 1; x < width - 1; x++) {
            uint16_t sum = above[x - 1] + above[x] + above[x + 1] + line[x - 1] + 5 * line[x] + line[x + 1] +
                           below[x - 1] + below[x] + below[x + 1] + 6;
            dst[y * width + x] = sum / 13;
        }
    }
}
FOR_EACH_WIDTH(void, plane_smooth, (uint8_t * dst, const uint8_t *src, int64_t height, int64_t width), (dst, src, height, width))

/* A box has whole taps out to `reach`, and a lighter one beyond each end. */
typedef struct {
    int64_t reach;
    uint32_t whole, edge;
} box_filter;

/* The extended box of Gwosdek et al. (2011), whose passes together have the Gaussian's variance. Which steps
 * are in floats and which in doubles is as in Pillow. */
static box_filter box_for(float deviation) {
    float variance = deviation * deviation / BOX_PASSES;
    float length = sqrt(12.0 * variance + 1.0), reach = floor((length - 1.0) / 2.0);
    float excess = (2 * reach + 1) * (reach * (reach + 1) - 3 * variance);
    float radius = reach + excess / (6 * (variance - (reach + 1) * (reach + 1)));
    box_filter box = {(int64_t)radius, (uint32_t)((1 << FRACTION_BITS) / (radius * 2 + 1)), 0};
    box.edge = ((1 << FRACTION_BITS) - (2 * (uint32_t)box.reach + 1) * box.whole) / 2;
    return box;
}

INLINE void blur_line_loops(uint8_t *restrict dst, uint16_t *restrict sums, const uint8_t *leaving, const uint8_t *entering,
                            const uint8_t *beyond, int64_t width, box_filter box) {
    for (int64_t x = 0; x < width; x++) {
        uint16_t sum = sums[x] += entering[x] - leaving[x], ends = leaving[x] + beyond[x];
        dst[x] = (sum * box.whole + ends * box.edge + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS;
    }
}
/* It is not inlined, since GCC then fails to vectorise it. */
FOR_EACH_WIDTH(__attribute__((noinline)) void, blur_line,
               (uint8_t * dst, uint16_t *sums, const uint8_t *leaving, const uint8_t *entering, const uint8_t *beyond,
                int64_t width, box_filter box),
               (dst, sums, leaving, entering, beyond, width, box))

/* One pass down the columns. `sums` has a running sum for each. */
INLINE void blur_down(uint8_t *restrict dst, const uint8_t *restrict src, int64_t height, int64_t width, box_filter box,
                      uint16_t *restrict sums) {
    memset(sums, 0, width * sizeof *sums);
    for (int64_t y = -box.reach - 1; y < box.reach; y++) {
        const uint8_t *line = src + clamp(y, 0, height - 1) * width;
        for (int64_t x = 0; x < width; x++) sums[x] += line[x];
    }
    for (int64_t y = 0; y < height; y++)
        blur_line(dst + y * width, sums, src + most(y - box.reach - 1, 0) * width, src + least(y + box.reach, height - 1) * width,
                  src + least(y + box.reach + 1, height - 1) * width, width, box);
}

/* The passes along the lines come first, and run down the columns of the transposed plane. */
INLINE bool plane_blur_loops(uint8_t *dst, const uint8_t *src, int64_t height, int64_t width, float radius) {
    int64_t longest = most(height, width);
    uint16_t *sums = malloc(longest * sizeof *sums + height * width);
    if (!sums) return false;
    uint8_t *other = (uint8_t *)(sums + longest);
    box_filter box = box_for(radius);
    for (int axis = 0; axis < 2; axis++) {
        int64_t lines = axis ? height : width, bytes = axis ? width : height;
        chosen_kernels()->transpose(other, bytes, axis ? dst : src, lines, bytes, lines);
        for (int pass = 0; pass < BOX_PASSES; pass++)
            blur_down(pass % 2 ? other : dst, pass % 2 ? dst : other, lines, bytes, box, sums);
    }
    free(sums);
    return true;
}
FOR_EACH_WIDTH(bool, plane_blur, (uint8_t * dst, const uint8_t *src, int64_t height, int64_t width, float radius),
               (dst, src, height, width, radius))
