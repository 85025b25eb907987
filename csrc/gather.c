#include "gather.h"

#include <string.h>

enum {
    PREFETCH_MAX_BYTES = 1024, /* the hardware prefetcher takes over from there */
    PREFETCH_LINES = 32,       /* about as many misses as a core keeps in flight */
};

void gather_prepare(gather_source *source, bool keep_first_axis) {
    int first = keep_first_axis, kept = first;
    source->row_items = 1;
    for (int axis = 0; axis < source->ndim; axis++) source->row_items *= source->shape[axis];
    for (int axis = first; axis < source->ndim; axis++) {
        int64_t size = source->shape[axis], stride = source->strides[axis];
        if (size == 1) continue;
        if (kept > first && source->strides[kept - 1] == stride * size) source->shape[kept - 1] *= size;
        else source->shape[kept++] = size;
        source->strides[kept - 1] = stride;
    }
    if (!kept) {
        source->shape[kept] = 1;
        source->strides[kept++] = source->item_bytes;
    }
    source->ndim = kept;
    size_t row_bytes = source->row_items ? source->row_items * source->item_bytes : 1;
    source->prefetch_bytes = row_bytes < PREFETCH_MAX_BYTES ? row_bytes : PREFETCH_MAX_BYTES;
    source->prefetch_rows = PREFETCH_LINES / ((source->prefetch_bytes + 63) / 64);
}

size_t gather_first_bad_index(const int64_t *indices, size_t count, int64_t length) {
    size_t at = 0;
    while (at < count && indices[at] >= -length && indices[at] < length) at++;
    return at;
}

typedef struct {
    char *dst;
    const gather_source *source;
    const int64_t *indices;
    size_t row_bytes;
    bool stream;
} gather_job;

/* Always inlined, so that a constant size turns the memcpy into one move. */
static inline __attribute__((always_inline)) void pick_rows(gather_job job, size_t begin, size_t end,
                                                            size_t row_bytes) {
    for (size_t at = begin; at < end; at++)
        memcpy(job.dst + at * row_bytes, gather_row(job.source, job.indices[at]), row_bytes);
}

static void gather_range(void *context, size_t begin, size_t end) {
    const gather_job job = *(gather_job *)context;
    const gather_source *source = job.source;
    bool packed = source->ndim == 1 && source->strides[0] == (int64_t)source->item_bytes;
    if (packed && job.row_bytes == 1) pick_rows(job, begin, end, 1);
    else if (packed && job.row_bytes == 2) pick_rows(job, begin, end, 2);
    else if (packed && job.row_bytes == 4) pick_rows(job, begin, end, 4);
    else if (packed && job.row_bytes == 8) pick_rows(job, begin, end, 8);
    else if (packed && job.stream)
        for (size_t at = begin; at < end; at++) {
            size_t ahead = at + source->prefetch_rows;
            copy_streaming(job.dst + at * job.row_bytes, gather_row(source, job.indices[at]), job.row_bytes,
                           ahead < end ? gather_row(source, job.indices[ahead]) : NULL);
        }
    else
        for (size_t at = begin; at < end; at++) {
            gather_prefetch(source, job.indices, at, end);
            const char *row = gather_row(source, job.indices[at]);
            char *dst = job.dst + at * job.row_bytes;
            if (!packed) copy_strided(dst, row, source->ndim, source->shape, source->strides, source->item_bytes);
            else memcpy(dst, row, job.row_bytes);
        }
    if (job.stream) copy_fence();
}

void gather_rows(char *dst, const gather_source *source, const int64_t *indices, size_t count, int max_threads) {
    size_t row_bytes = source->row_items * source->item_bytes, total = count * row_bytes;
    gather_job job = {dst, source, indices, row_bytes, copy_should_stream(row_bytes, total)};
    if (total) copy_in_parallel(gather_range, &job, count, total, max_threads);
}
