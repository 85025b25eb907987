/* Pillow's operations on colours and neighbours, in its arithmetic. Each channel is a contiguous plane, and
 * the planes of one picture follow each other. No destination overlaps a source. */
#ifndef PIXELS_PLANES_H
#define PIXELS_PLANES_H

#include "image.h"

/* `count` is the number of bytes in one plane. */
void planes_grey(uint8_t *dst, const uint8_t *rgb, int64_t count);
void planes_to_hsv(uint8_t *dst, const uint8_t *rgb, int64_t count);
void planes_from_hsv(uint8_t *dst, const uint8_t *hsv, int64_t count);
void plane_blend(uint8_t *dst, const uint8_t *from, const uint8_t *to, int64_t count, float alpha);
void plane_look_up(uint8_t *dst, const uint8_t *src, int64_t count, const uint8_t *table);
void plane_histogram(int64_t *counts, const uint8_t *src, int64_t count);
void plane_normalize(float *dst, const float *src, int64_t count, float mean, float deviation);

/* ImageFilter.SMOOTH. */
void plane_smooth(uint8_t *dst, const uint8_t *src, int64_t height, int64_t width);
/* ImageFilter.GaussianBlur, for a radius up to WIDEST_BLUR. False if there is no memory. */
enum { WIDEST_BLUR = 16 };
bool plane_blur(uint8_t *dst, const uint8_t *src, int64_t height, int64_t width, float radius);

/* Image.transform with AFFINE. What lies outside the source is left as it is. False if there is no memory. */
bool planes_affine(uint8_t *dst, int64_t height, int64_t width, image src, const double *matrix, bool is_bicubic);

/* Defines `name`, which runs `name##_loops` as compiled for the chosen kernels. These loops are plain C that
 * the compiler vectorises, and without fused operations every width gives the same bytes. */
#if defined(__x86_64__)
#define FOR_EACH_WIDTH(result, name, parameters, arguments)                                               \
    __attribute__((target("avx2"))) static result name##_avx2 parameters { return name##_loops arguments; } \
    result name parameters {                                                                              \
        return chosen_kernels() == &portable_kernels ? name##_loops arguments : name##_avx2 arguments;    \
    }
#else
#define FOR_EACH_WIDTH(result, name, parameters, arguments) \
    result name parameters { return name##_loops arguments; }
#endif

#endif
