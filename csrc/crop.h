/* Cuts a window out of uint8 images, mirrors it, and writes it channel first through a conversion. */
#ifndef SLAB_CROP_H
#define SLAB_CROP_H

#include "convert.h"

typedef struct {
    const uint8_t *base;
    int64_t height, width;
    int64_t image_step, line_step, pixel_step, channel_step; /* in bytes; may be zero or negative */
} crop_source;

/* The window may lie partly or wholly outside its image, where pixels are the target's fill before the conversion.
 * The corner must be within 2^62 of the image's, so that no sum overflows. */
typedef struct {
    int64_t image, top, left, flip;
} crop_window;

typedef struct {
    int64_t channels, height, width;
    conversion how; /* per channel. With no kernel, the bytes are copied. */
    const uint8_t *fill; /* one byte for each channel, or NULL for zeros */
} crop_target;

/* Writes count rows. batch_bytes is the size of the whole batch, of which they may be a part. */
void crop_images(char *dst, const crop_target *target, const crop_source *source, const crop_window *windows,
                 size_t count, size_t batch_bytes, int max_threads);

#endif
