#include "copy.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include "neon.h"
#endif

enum {
    LINE = 64,
    STREAM_MIN_ROW = 512,       /* shorter rows are mostly partial cache lines */
    STREAM_MIN_TOTAL = 4 << 20, /* smaller batches are still in the cache when they are read */
    BYTES_PER_THREAD = 2 << 20, /* starting a thread costs about as much as copying 0.5 MiB */
    MAX_THREADS = 8,            /* memory bandwidth is used up before this */
    PREFETCH_BYTES = 1024,      /* the hardware prefetcher takes over from there */
    HINT_MAX_ROW = 16 << 10,    /* a longer row would be out of the cache again before its turn */
    TILE = 256,                 /* items; keeps the source lines of a transposing copy in L1 */
};

typedef void (*line_copier)(char *dst, const char *src, size_t lines, const char *next);

static void lines_portable(char *dst, const char *src, size_t lines, const char *next) {
    for (size_t at = 0; at < lines * LINE; at += LINE) {
        __builtin_prefetch(next + at);
        memcpy(dst + at, src + at, LINE);
    }
}

#if defined(__x86_64__)
static void lines_sse2(char *dst, const char *src, size_t lines, const char *next) {
    for (size_t at = 0; at < lines * LINE; at += 16) {
        if (at % LINE == 0) __builtin_prefetch(next + at);
        _mm_stream_si128((__m128i *)(dst + at), _mm_loadu_si128((const __m128i *)(src + at)));
    }
}

__attribute__((target("avx2"))) static void lines_avx2(char *dst, const char *src, size_t lines, const char *next) {
    for (size_t at = 0; at < lines * LINE; at += LINE) {
        __builtin_prefetch(next + at);
        __m256i low = _mm256_loadu_si256((const __m256i *)(src + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(src + at + 32));
        _mm256_stream_si256((__m256i *)(dst + at), low);
        _mm256_stream_si256((__m256i *)(dst + at + 32), high);
    }
}
#elif defined(__aarch64__)
static void lines_neon(char *dst, const char *src, size_t lines, const char *next) {
    for (size_t at = 0; at < lines * LINE; at += LINE) {
        __builtin_prefetch(next + at);
        const uint8_t *line = (const uint8_t *)src + at;
        uint8x16_t a = vld1q_u8(line), b = vld1q_u8(line + 16), c = vld1q_u8(line + 32), d = vld1q_u8(line + 48);
        neon_stream(dst + at, a, b);
        neon_stream(dst + at + 32, c, d);
    }
}
#endif

/* One channel of RGB pixels, of bytes or of floats. Compilers make shuffles of these, given the instructions. */
#define PICK_CHANNEL(name, attributes)                                                                      \
    attributes static void name(char *restrict dst, const char *restrict src, int64_t count, size_t item) { \
        typedef uint32_t __attribute__((may_alias, aligned(1))) word;                                       \
        if (item == 1)                                                                                      \
            for (int64_t i = 0; i < count; i++) dst[i] = src[3 * i];                                        \
        else                                                                                                \
            for (int64_t i = 0; i < count; i++) ((word *)dst)[i] = ((const word *)src)[3 * i];              \
    }
PICK_CHANNEL(channel_portable, )
#if defined(__x86_64__)
PICK_CHANNEL(channel_avx2, __attribute__((target("avx2"))))
#endif

static void (*pick_channel)(char *, const char *, int64_t, size_t) = channel_portable;
static line_copier copy_lines = lines_portable;
static const char *kernel_name = "portable";

__attribute__((constructor)) static void choose_kernels(void) {
    const char *wanted = getenv("SLABLOADER_KERNELS");
    if (wanted && !strcmp(wanted, "portable")) return;
#if defined(__x86_64__)
    __builtin_cpu_init();
    bool avx2 = __builtin_cpu_supports("avx2") && !(wanted && !strcmp(wanted, "sse2"));
    copy_lines = avx2 ? lines_avx2 : lines_sse2;
    if (avx2) pick_channel = channel_avx2;
    kernel_name = avx2 ? "avx2" : "sse2";
#elif defined(__aarch64__)
    copy_lines = lines_neon;
    kernel_name = "neon";
#endif
}

const char *copy_kernel_name(void) { return kernel_name; }

bool copy_should_stream(size_t row_bytes, size_t total_bytes) {
    return row_bytes >= STREAM_MIN_ROW && total_bytes >= STREAM_MIN_TOTAL;
}

void copy_prefetch(const void *next, size_t bytes) {
    if (bytes > PREFETCH_BYTES) bytes = PREFETCH_BYTES;
    for (size_t at = 0; at < bytes + LINE - 1; at += LINE) __builtin_prefetch((const char *)next + at);
}

void copy_streaming(void *dst, const void *src, size_t bytes, const void *next) {
    char *to = dst;
    const char *from = src, *coming = next && bytes <= HINT_MAX_ROW ? next : src;
    size_t head = -(uintptr_t)to % LINE;
    if (head > bytes) head = bytes;
    size_t lines = (bytes - head) / LINE, done = head + lines * LINE;
    if (head) memcpy(to, from, head);
    copy_lines(to + head, from + head, lines, coming);
    __builtin_prefetch(coming + bytes - 1);
    if (done < bytes) memcpy(to + done, from + done, bytes - done);
}

/* Elsewhere the release that hands the batch on, a swap in the slab table or a thread's end, is enough. */
void copy_fence(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

/* Always inlined with constant sizes, so that the compiler turns each memcpy into a move. */
static inline __attribute__((always_inline)) void pick(char *restrict dst, const char *restrict src,
                                                       int64_t count, int64_t step, size_t item) {
    for (int64_t i = 0; i < count; i++) memcpy(dst + i * (int64_t)item, src + i * step, item);
}

static void pick_items(char *dst, const char *src, int64_t count, int64_t step, size_t item) {
    if ((item == 1 || item == 4) && step == 3 * (int64_t)item) pick_channel(dst, src, count, item);
    else if (item == 1) pick(dst, src, count, step, 1);
    else if (item == 2) pick(dst, src, count, step, 2);
    else if (item == 4) pick(dst, src, count, step, 4);
    else if (item == 8) pick(dst, src, count, step, 8);
    else pick(dst, src, count, step, item);
}

static char *pack(char *dst, const char *src, int ndim, const int64_t *shape, const int64_t *strides,
                  size_t item) {
    if (ndim > 2) {
        for (int64_t i = 0; i < shape[0]; i++)
            dst = pack(dst, src + i * strides[0], ndim - 1, shape + 1, strides + 1, item);
        return dst;
    }
    int64_t rows = ndim == 2 ? shape[0] : 1, row_step = ndim == 2 ? strides[0] : 0;
    int64_t columns = shape[ndim - 1], step = strides[ndim - 1];
    for (int64_t column = 0; column < columns; column += TILE) {
        int64_t count = columns - column < TILE ? columns - column : TILE;
        for (int64_t row = 0; row < rows; row++)
            pick_items(dst + (row * columns + column) * item, src + row * row_step + column * step, count,
                       step, item);
    }
    return dst + rows * columns * item;
}

void copy_strided(char *dst, const char *src, int ndim, const int64_t *shape, const int64_t *strides,
                  size_t item_bytes) {
    int64_t sizes[COPY_MAX_DIMS], steps[COPY_MAX_DIMS];
    int kept = 0;
    for (int axis = 0; axis < ndim; axis++) { /* merge the axes that run on in memory */
        if (shape[axis] == 0) return;
        if (shape[axis] == 1) continue;
        if (kept && steps[kept - 1] == strides[axis] * shape[axis]) sizes[kept - 1] *= shape[axis];
        else sizes[kept++] = shape[axis];
        steps[kept - 1] = strides[axis];
    }
    if (kept && steps[kept - 1] == (int64_t)item_bytes) item_bytes *= sizes[--kept];
    if (kept) pack(dst, src, kept, sizes, steps, item_bytes);
    else memcpy(dst, src, item_bytes);
}

void copy_fill(char *dst, size_t count, const char *item, size_t item_bytes) {
    if (!memcmp(item, item + 1, item_bytes - 1)) memset(dst, item[0], count * item_bytes);
    else pick_items(dst, item, count, 0, item_bytes);
}

typedef struct {
    char *dst;
    const char *const *rows;
    size_t row_bytes;
    bool stream;
} row_job;

static void copy_row_range(void *context, size_t begin, size_t end) {
    const row_job *job = context;
    for (size_t row = begin; row < end; row++) {
        const char *next = row + 2 < end ? job->rows[row + 2] : NULL;
        char *dst = job->dst + row * job->row_bytes;
        if (next && !job->stream) copy_prefetch(next, job->row_bytes);
        if (!job->rows[row]) continue;
        if (job->stream) copy_streaming(dst, job->rows[row], job->row_bytes, next);
        else memcpy(dst, job->rows[row], job->row_bytes);
    }
    copy_fence();
}

void copy_rows(char *dst, const char *const *rows, size_t count, size_t row_bytes, int max_threads) {
    row_job job = {dst, rows, row_bytes, copy_should_stream(row_bytes, count * row_bytes)};
    copy_in_parallel(copy_row_range, &job, count, count * row_bytes, max_threads);
}

/* Threads take pieces from one counter, so one that is scheduled late delays nobody. The counter orders
 * nothing: starting and joining the threads does. */
typedef struct {
    copy_work work;
    void *context;
    size_t count, piece, next;
} shared_work;

static void *take_pieces(void *argument) {
    shared_work *shared = argument;
    for (;;) {
        size_t begin = __atomic_fetch_add(&shared->next, shared->piece, __ATOMIC_RELAXED);
        if (begin >= shared->count) return NULL;
        size_t end = begin + shared->piece;
        shared->work(shared->context, begin, end < shared->count ? end : shared->count);
    }
}

void copy_in_parallel(copy_work work, void *context, size_t count, size_t total_bytes, int max_threads) {
    size_t threads = total_bytes / BYTES_PER_THREAD;
    if (threads > (size_t)max_threads) threads = max_threads;
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    if (threads < 2 || count < 2) {
        work(context, 0, count);
        return;
    }
    shared_work shared = {work, context, count, count / (threads * 8) + 1, 0};
    pthread_t helpers[MAX_THREADS];
    size_t started = 0;
    sigset_t all, before;
    sigfillset(&all); /* signals stay with the threads that expect them */
    pthread_sigmask(SIG_BLOCK, &all, &before);
    while (started + 1 < threads && !pthread_create(&helpers[started], NULL, take_pieces, &shared)) started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    take_pieces(&shared);
    while (started) pthread_join(helpers[--started], NULL);
}
