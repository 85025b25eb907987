/* Where Pillow computes with doubles, these loops use floats or integers that give the same byte. The tests
 * compare them with Pillow for all 2^24 colours. */
#include <string.h>

#include "kernels.h"
#include "planes.h"

typedef uint8_t *restrict out;
typedef const uint8_t *restrict in;

INLINE int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }
INLINE int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }

INLINE void planes_grey_loops(out dst, in rgb, int64_t count) {
    in red = rgb, green = rgb + count, blue = rgb + 2 * count;
    for (int64_t at = 0; at < count; at++) dst[at] = (19595 * red[at] + 38470 * green[at] + 7471 * blue[at] + 32768) >> 16;
}
FOR_EACH_WIDTH(void, planes_grey, (uint8_t * dst, const uint8_t *rgb, int64_t count), (dst, rgb, count))

/* A hue on the very edge of a level falls on the side to which Pillow's roundings take it, so those are kept. */
INLINE void to_hsv(out hue, out saturation, out value, in red, in green, in blue, int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        int32_t r = red[at], g = green[at], b = blue[at];
        int32_t top = larger(r, larger(g, b)), range = top - smaller(r, smaller(g, b));
        int32_t is_red = r == top, is_green = (g == top) & !is_red;
        int32_t ahead = is_red ? b : is_green ? r : g, behind = is_red ? g : is_green ? b : r;
        int32_t corner = is_red ? 0 : is_green ? 2 : 4;
        float span = larger(range, 1);
        float sixths = (double)corner + (top - ahead) / span - (top - behind) / span;
        double turn = sixths * (1 / 6.0) + 1;
        hue[at] = (int32_t)((float)(turn - (int32_t)turn) * 255.0);
        saturation[at] = (int32_t)(range / (float)larger(top, 1) * 255.0);
        value[at] = top;
    }
}

INLINE void planes_to_hsv_loops(uint8_t *dst, const uint8_t *rgb, int64_t count) {
    to_hsv(dst, dst + count, dst + 2 * count, rgb, rgb + count, rgb + 2 * count, count);
}
FOR_EACH_WIDTH(void, planes_to_hsv, (uint8_t * dst, const uint8_t *rgb, int64_t count), (dst, rgb, count))

/* The exact result is a fraction of 255^2, so it is never half way between two levels. */
INLINE uint8_t dimmed(float value, float saturation, float share) {
    return (int32_t)value - (int32_t)((value * saturation * share + 32512) / 65025);
}

/* The first loop leaves the sixth of the circle and two levels in the planes, and the second sorts them. */
INLINE void from_hsv(out red, out green, out blue, in hue, in saturation, in value, int64_t count) {
    for (int64_t at = 0; at < count; at++) {
        int32_t turn = hue[at] * 6, sector = (turn * 32897) >> 23, within = turn - 255 * sector;
        red[at] = sector;
        green[at] = dimmed(value[at], saturation[at], within ^ (((sector & 1) - 1) & 255));
        blue[at] = dimmed(value[at], saturation[at], 255);
    }
    for (int64_t at = 0; at < count; at++) {
        uint8_t sector = red[at], top = value[at], between = green[at], bottom = blue[at];
#define WHERE(condition, level) ((uint8_t)-(condition) & (level ^ bottom))
        red[at] = bottom ^ WHERE((sector == 0) | (sector >= 5), top) ^ WHERE((sector == 1) | (sector == 4), between);
        green[at] = bottom ^ WHERE((sector == 1) | (sector == 2), top) ^ WHERE((sector == 0) | (sector == 3), between);
        blue[at] = bottom ^ WHERE((sector == 3) | (sector == 4), top) ^ WHERE((sector == 2) | (sector == 5), between);
    }
}

INLINE void planes_from_hsv_loops(uint8_t *dst, const uint8_t *hsv, int64_t count) {
    from_hsv(dst, dst + count, dst + 2 * count, hsv, hsv + count, hsv + 2 * count, count);
}
FOR_EACH_WIDTH(void, planes_from_hsv, (uint8_t * dst, const uint8_t *hsv, int64_t count), (dst, hsv, count))

INLINE void plane_blend_loops(out dst, in from, in to, int64_t count, float alpha) {
    for (int64_t at = 0; at < count; at++)
        dst[at] = smaller(larger((int32_t)(from[at] + alpha * (to[at] - from[at])), 0), 255);
}
FOR_EACH_WIDTH(void, plane_blend, (uint8_t * dst, const uint8_t *from, const uint8_t *to, int64_t count, float alpha),
               (dst, from, to, count, alpha))

void plane_look_up(uint8_t *restrict dst, const uint8_t *restrict src, int64_t count, const uint8_t *restrict table) {
#pragma GCC unroll 8
    for (int64_t at = 0; at < count; at++) dst[at] = table[src[at]];
}

/* Neighbours are often equal, and an increment must wait for the last one of the same counter. */
void plane_histogram(int64_t *counts, const uint8_t *src, int64_t count) {
    int64_t apart[4][256] = {0}, at = 0;
    for (; at + 4 <= count; at += 4)
        for (int lane = 0; lane < 4; lane++) apart[lane][src[at + lane]]++;
    for (; at < count; at++) apart[0][src[at]]++;
    for (int level = 0; level < 256; level++) counts[level] = apart[0][level] + apart[1][level] + apart[2][level] + apart[3][level];
}

INLINE void plane_normalize_loops(float *restrict dst, const float *restrict src, int64_t count, float mean, float deviation) {
    for (int64_t at = 0; at < count; at++) dst[at] = (src[at] - mean) / deviation;
}
FOR_EACH_WIDTH(void, plane_normalize, (float *dst, const float *src, int64_t count, float mean, float deviation),
               (dst, src, count, mean, deviation))
