/* The last pass: cuts a window out of an image, pads it, flips it, and writes it through a table. */
#ifndef PIXELS_CUT_H
#define PIXELS_CUT_H

#include "image.h"

typedef enum { PAD_CONSTANT, PAD_EDGE, PAD_REFLECT, PAD_SYMMETRIC } padding; /* as in numpy.pad */

enum { MIRROR = 1, UPSIDE_DOWN = 2 };

typedef struct {
    int64_t channels; /* An image with only one has it repeated. */
    bool channels_last;
    padding padding;
    const uint8_t *fill; /* a byte for each channel */
    const void *table;   /* 256 items for each channel, or NULL to write the bytes themselves */
    int64_t item_bytes;  /* 1, 2, 4 or 8 */
    bool stream;         /* The destination may be written past the cache: see copy_fence(). */
} cut_format;

/* The part of an image of this size that the window shows. It is never empty, and cutting the window
 * out of that part alone gives the same result. */
box shown_by(box window, int64_t height, int64_t width, padding mode);

/* The window may lie partly or wholly outside the image. dst is contiguous. False if there is no memory. */
bool cut(char *dst, const cut_format *format, image pixels, box window, int flips, buffer *scratch);

#endif
