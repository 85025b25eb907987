/* The little that we use of libjpeg-turbo's binary interface, for 64-bit Linux. It is declared here so that a
 * build needs no header of the library. tests/pixels/declarations.c compares all of it with the real header.
 * The library refuses a version or a size that is not its own, so a wrong guess fails cleanly. */
#ifndef PIXELS_LIBJPEG_H
#define PIXELS_LIBJPEG_H

#include <stdint.h>

/* Pillow's wheels and Debian have the first interface, and conda-forge, Ubuntu and Arch the second. */
enum { VERSION_62 = 62, DECOMPRESSOR_BYTES_62 = 632, VERSION_80 = 80, DECOMPRESSOR_BYTES_80 = 656 };

#ifndef LIBJPEG_DECOMPRESSOR /* The test puts the real types here, to compare the functions. */
#define LIBJPEG_DECOMPRESSOR decompressor
#define LIBJPEG_ERRORS error_manager
#endif

typedef struct decompressor decompressor;

typedef struct {
    void (*error_exit)(decompressor *);
    void (*emit_message)(decompressor *, int level); /* A negative level is a warning. */
    char unused[152];
} error_manager;

/* These fields lie at the same places in both interfaces. */
struct decompressor {
    error_manager *err;
    char unused_before[128];
    unsigned output_width, output_height;
    int unused_between, output_components;
    char unused_after[DECOMPRESSOR_BYTES_80 - 152];
};

/* Each is X(result, name after "jpeg_", parameters). */
#define LIBJPEG_FUNCTIONS(X)                                                  \
    X(LIBJPEG_ERRORS *, std_error, (LIBJPEG_ERRORS *))                        \
    X(void, CreateDecompress, (LIBJPEG_DECOMPRESSOR *, int, size_t))          \
    X(void, mem_src, (LIBJPEG_DECOMPRESSOR *, const uint8_t *, unsigned long)) \
    X(int, read_header, (LIBJPEG_DECOMPRESSOR *, int))                        \
    X(int, start_decompress, (LIBJPEG_DECOMPRESSOR *))                        \
    X(void, crop_scanline, (LIBJPEG_DECOMPRESSOR *, unsigned *, unsigned *))  \
    X(unsigned, skip_scanlines, (LIBJPEG_DECOMPRESSOR *, unsigned))           \
    X(unsigned, read_scanlines, (LIBJPEG_DECOMPRESSOR *, uint8_t **, unsigned)) \
    X(void, destroy_decompress, (LIBJPEG_DECOMPRESSOR *))

#endif
