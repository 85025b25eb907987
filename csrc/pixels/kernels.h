/* The four inner loops of the engine, once for each kind of vector. All sets give the same bytes.
 * None reads or writes a byte beyond those that it is given, since a source may end a mapping. */
#ifndef PIXELS_KERNELS_H
#define PIXELS_KERNELS_H

#include "weights.h"

/* Line i of dst is the weighted sum of lines of src, byte by byte. */
typedef void convolve_kernel(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t bytes,
                             const weights *by);
/* Byte x of line y in src becomes byte y of line x in dst. */
typedef void transpose_kernel(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
                              int64_t bytes);
/* From each line, takes `count` bytes that lie `step` apart, and packs them. */
typedef void pick_kernel(uint8_t *dst, int64_t dst_step, const uint8_t *src, int64_t src_step, int64_t lines,
                         int64_t count, int64_t step);
/* Writes the table's four bytes for each byte. With `stream` it may bypass the cache: see copy_fence(). */
typedef void look_up_kernel(char *dst, const uint8_t *src, int64_t count, const uint32_t *table, bool stream);

typedef struct {
    const char *name;
    convolve_kernel *convolve;
    transpose_kernel *transpose;
    pick_kernel *pick;
    look_up_kernel *look_up;
} kernel_set;

/* Each set leaves to a narrower one what is too small for its vectors. */
extern const kernel_set portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;
transpose_kernel avx2_transpose;
pick_kernel avx2_pick;

/* The best set that the processor has, unless SLABLOADER_KERNELS names a lower one. */
const kernel_set *chosen_kernels(void);

/* Visits [0, count) in pieces of `size`, which is at most count. The last piece overlaps the one before. */
#define FOR_EACH_PIECE(at, count, size) \
    for (int64_t next_ = 0, at = 0; next_ < (count); next_ += (size), at = least(next_, (count) - (size)))

#endif
