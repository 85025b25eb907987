/* What the parts of the image engine pass to each other. They know no Python, and any thread may call them. */
#ifndef PIXELS_IMAGE_H
#define PIXELS_IMAGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))

/* No size or position is larger, so no product of two of them and a number of channels overflows.
 * It is also the largest size that Pillow's resize, which keeps its box in floats, holds exactly. */
enum { LONGEST_SIDE = 1 << 24, MOST_CHANNELS = 1 << 12 };

/* Bytes that someone else owns. The steps may be zero or negative. */
typedef struct {
    const uint8_t *base;
    int64_t height, width, channels;
    int64_t line_step, pixel_step, channel_step;
} image;

typedef struct {
    int64_t start, size;
} span;

typedef struct {
    span down, across;
} box;

/* Scratch memory that is kept from one image to the next. It starts as zeros, and its owner frees `data`. */
typedef struct {
    void *data;
    size_t size;
} buffer;

/* At least `size` bytes on a cache line's boundary, or NULL. What the buffer held is lost. */
static inline void *reserve(buffer *scratch, size_t size) {
    if (size > scratch->size) {
        free(scratch->data);
        if (posix_memalign(&scratch->data, 64, size)) scratch->data = NULL;
        scratch->size = scratch->data ? size : 0;
    }
    return scratch->data;
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t clamp(int64_t value, int64_t low, int64_t high) { return most(low, least(value, high)); }
INLINE int64_t end_of(span of) { return of.start + of.size; }

INLINE image interleaved(const uint8_t *base, int64_t height, int64_t width, int64_t channels) {
    return (image){base, height, width, channels, width * channels, channels, 1};
}

INLINE bool is_interleaved(const image *pixels) {
    return pixels->pixel_step == pixels->channels && (pixels->channels == 1 || pixels->channel_step == 1);
}

/* The box lies inside the image. */
INLINE image part_of(image whole, box part) {
    whole.base += part.down.start * whole.line_step + part.across.start * whole.pixel_step;
    whole.height = part.down.size, whole.width = part.across.size;
    return whole;
}

#endif
