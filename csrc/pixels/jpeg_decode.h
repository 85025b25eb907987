/* Decodes a part of a JPEG, with the libjpeg-turbo that Pillow has loaded and with Pillow's settings. */
#ifndef PIXELS_JPEG_DECODE_H
#define PIXELS_JPEG_DECODE_H

#include "jpeg_scan.h"

/* Finds the library among the dependencies of a shared object that is already loaded. It must succeed before
 * the first decoding, and must not run during one. Returns NULL, or what is wrong with the library. */
const char *jpeg_borrow(const char *path);

/* Whether the library accepts the header and the tables. It then has no fatal error left for a scanned file. */
bool jpeg_starts(const jpeg_file *file);

/* `part` lies inside the image, and `pixels` then lives in `scratch`. False after any error or warning of
 * the library, or without memory. Pillow must then say what the file gives. */
bool jpeg_decode(image *pixels, const jpeg_file *file, box part, buffer *scratch);

#endif
