/* Decides from a file's markers whether we may decode it in Pillow's place, and stop early. */
#ifndef PIXELS_JPEG_SCAN_H
#define PIXELS_JPEG_SCAN_H

#include "image.h"

typedef struct {
    const uint8_t *data; /* not owned */
    size_t size;
    int64_t height, width, channels;
    bool can_crop;     /* It has one scan and a usual subsampling, so the library may skip what is outside a box. */
    bool has_metadata; /* It has segments that Pillow parses, and may raise or warn about. */
    bool has_a_tail;   /* Bytes follow the end of its one scan. */
} jpeg_file;

/* False for all but a grey or three-channel JPEG of 8 bits with Huffman codes and a tidy header.
 * If it is true, the library can find no fatal error once it has started to decompress. */
bool jpeg_scan(jpeg_file *file, const uint8_t *data, size_t size);

#endif
