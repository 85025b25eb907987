/* Copy kernels. They know no Python, and any thread may call them. */
#ifndef SLAB_COPY_H
#define SLAB_COPY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COPY_MAX_DIMS 64

/* "avx2", "sse2", "neon" or "portable". Chosen at load time; SLABLOADER_KERNELS can name a lower one. */
const char *copy_kernel_name(void);

/* Whether a destination is so large that writing it through the cache would only evict the source. */
bool copy_should_stream(size_t row_bytes, size_t total_bytes);

/* memcpy with non-temporal stores. Call copy_fence() before another thread or process reads dst.
 * `next` is where a later copy of this size may read, or NULL. It is fetched line by line during this
 * one, which halves the time of shuffled rows. It is only a hint, and need not be valid memory. */
void copy_streaming(void *dst, const void *src, size_t bytes, const void *next);
void copy_prefetch(const void *next, size_t bytes);
void copy_fence(void);

/* Packs a strided array into dst in C order. Strides are in bytes, and may be zero or negative. */
void copy_strided(char *dst, const char *src, int ndim, const int64_t *shape, const int64_t *strides,
                  size_t item_bytes);

/* Packs rows[0..count) into dst. A NULL row is left as it is. Fences by itself. */
void copy_rows(char *dst, const char *const *rows, size_t count, size_t row_bytes, int max_threads);

/* Writes one item `count` times. */
void copy_fill(char *dst, size_t count, const char *item, size_t item_bytes);

/* Calls work(context, begin, end) over [0, count), on as many short-lived threads as total_bytes
 * pays for. They are joined on return, so nothing is left running across a fork. */
typedef void (*copy_work)(void *context, size_t begin, size_t end);
void copy_in_parallel(copy_work work, void *context, size_t count, size_t total_bytes, int max_threads);

#endif
