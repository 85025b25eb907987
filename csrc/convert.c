#include "convert.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline))

/* The kernels for the widest vectors that we use, and what copy_kernel_name() is when they may run. */
#if defined(__x86_64__)
#include <immintrin.h>
#define WIDE __attribute__((target("avx2")))
#define WIDE_NAME "avx2"
#elif defined(__aarch64__)
#include "neon.h"
#define WIDE
#define WIDE_NAME "neon"
#else
#define WIDE
#define WIDE_NAME "" /* never chosen */
#endif

enum { TILE_BYTES = 4096 }; /* stays in L1 from the cast to the last division */

/* Kernels that the compiler vectorises, once for the baseline and once for the wide vectors. */

#define DEFINE_NORMALISE(T)                                                                                   \
    INLINE void normalise_##T(T *restrict x, size_t count, const convert_steps *steps, bool each_a_channel) { \
        const T *divide = (const T *)steps->divide, *mean = (const T *)steps->mean;                           \
        const T *std = (const T *)steps->std;                                                                 \
        if (divide) for (size_t i = 0; i < count; i++) x[i] /= *divide;                                       \
        if (mean && each_a_channel) for (size_t i = 0; i < count; i++) x[i] -= mean[i];                       \
        else if (mean) for (size_t i = 0; i < count; i++) x[i] -= *mean;                                      \
        if (std && each_a_channel) for (size_t i = 0; i < count; i++) x[i] /= std[i];                         \
        else if (std) for (size_t i = 0; i < count; i++) x[i] /= *std;                                        \
    }
DEFINE_NORMALISE(float)
DEFINE_NORMALISE(double)
#define normalise_int64_t(...) /* integers are only cast */

/* Sources are read with memcpy, because a memmap's items need not be aligned. */
#define CAST(S, T, STEP)                                    \
    for (size_t i = 0; i < count; i++) {                    \
        S item;                                             \
        memcpy(&item, src + (int64_t)i * (STEP), sizeof item); \
        ((T *)dst)[i] = (T)item;                            \
    }

#define DEFINE_KERNEL(ATTRIBUTE, NAME, S, T)                                                            \
    ATTRIBUTE static void NAME(char *restrict dst, const char *restrict src, size_t count, int64_t step, \
                               const convert_steps *steps, bool each_a_channel) {                       \
        if (step == sizeof(S)) CAST(S, T, (int64_t)sizeof(S))                                           \
        else CAST(S, T, step)                                                                           \
        normalise_##T((T *)dst, count, steps, each_a_channel);                                          \
    }

#define FROM_INTEGERS(X, target, T)                                                     \
    X("u1", uint8_t, target, T) X("i1", int8_t, target, T) X("u2", uint16_t, target, T) \
    X("i2", int16_t, target, T) X("u4", uint32_t, target, T) X("i4", int32_t, target, T)
#define FROM_NUMBERS(X, target, T) \
    FROM_INTEGERS(X, target, T) X("i8", int64_t, target, T) X("f4", float, target, T) X("f8", double, target, T)
#define PAIRS(X) FROM_NUMBERS(X, "f4", float) FROM_NUMBERS(X, "f8", double) FROM_INTEGERS(X, "i8", int64_t)

#define DEFINE_PAIR(source, S, target, T) \
    DEFINE_KERNEL(, S##_to_##T, S, T) DEFINE_KERNEL(WIDE, S##_to_##T##_wide, S, T)
PAIRS(DEFINE_PAIR)

#define LIST_PAIR(source, S, target, T) {source, target, S##_to_##T, S##_to_##T##_wide},
static const struct {
    const char *source, *target;
    convert_kernel baseline, wide;
} kernels[] = {PAIRS(LIST_PAIR)};

convert_kernel convert_by_arithmetic(const char *source_type, const char *target_type) {
    for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++)
        if (!strcmp(kernels[i].source, source_type) && !strcmp(kernels[i].target, target_type))
            return strcmp(copy_kernel_name(), WIDE_NAME) ? kernels[i].baseline : kernels[i].wide;
    return NULL;
}

#define DEFINE_LOOK_UP(T)                                                                             \
    static void look_up_##T(char *restrict dst, const char *restrict src, size_t count, int64_t step, \
                            const convert_steps *steps, bool each_a_channel) {                        \
        const T *table = (const T *)steps->table;                                                     \
        if (each_a_channel)                                                                           \
            for (size_t i = 0; i < count; i++) ((T *)dst)[i] = table[256 * i + (uint8_t)src[(int64_t)i * step]]; \
        else                                                                                          \
            for (size_t i = 0; i < count; i++) ((T *)dst)[i] = table[(uint8_t)src[(int64_t)i * step]]; \
    }
DEFINE_LOOK_UP(uint8_t)
DEFINE_LOOK_UP(uint16_t)
DEFINE_LOOK_UP(uint32_t)
DEFINE_LOOK_UP(uint64_t)

convert_kernel convert_by_table(size_t item_bytes) {
    switch (item_bytes) {
    case 1: return look_up_uint8_t;
    case 2: return look_up_uint16_t;
    case 4: return look_up_uint32_t;
    case 8: return look_up_uint64_t;
    default: return NULL;
    }
}

/* Images, uint8 to float32, go from source to destination in one pass: the divisions then hide behind
 * the stores. */
#if defined(__x86_64__)

/* Eight bytes that lie 1, 3 or 4 apart. It reads nothing past the last, which may end a mapping. */
WIDE INLINE __m256i load_pixels(const char *src, int step) {
    if (step == 1) return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)src));
    __m256i bytes = _mm256_set_m128i(_mm_loadu_si128((const __m128i *)(src + 7 * step - 15)),
                                     _mm_loadu_si128((const __m128i *)src));
    __m256i places = _mm256_setr_epi32(0, step, 2 * step, 3 * step, 15 - 3 * step, 15 - 2 * step, 15 - step, 15);
    return _mm256_shuffle_epi8(bytes, _mm256_or_si256(places, _mm256_set1_epi32(~0xff))); /* zero-extends */
}

WIDE INLINE void pixels_by_eight(float *dst, const char *src, size_t count, int step, convert_steps steps,
                                 bool stream) {
    __m256 divide = _mm256_set1_ps(steps.divide ? *(const float *)steps.divide : 1);
    __m256 mean = _mm256_set1_ps(steps.mean ? *(const float *)steps.mean : 0);
    __m256 std = _mm256_set1_ps(steps.std ? *(const float *)steps.std : 1);
    for (size_t i = 0; i < count; i += 8) {
        __m256 x = _mm256_cvtepi32_ps(load_pixels(src + i * step, step));
        if (steps.divide) x = _mm256_div_ps(x, divide);
        if (steps.mean) x = _mm256_sub_ps(x, mean);
        if (steps.std) x = _mm256_div_ps(x, std);
        if (stream) _mm256_stream_ps(dst + i, x);
        else _mm256_storeu_ps(dst + i, x);
    }
}

#elif defined(__aarch64__)

/* As above. Loads that take channels apart, such as vld3q, would read past the last byte. */
INLINE uint32x4x2_t load_pixels(const char *src, int step) {
    const uint8_t *bytes = (const uint8_t *)src;
    if (step == 1) {
        uint16x8_t halves = vmovl_u8(vld1_u8(bytes));
        return (uint32x4x2_t){{vmovl_u16(vget_low_u16(halves)), vmovl_high_u16(halves)}};
    }
    uint32x4_t first = (uint32x4_t){0, step, 2 * step, 3 * step} | ~0xffu; /* zero-extends */
    uint32x4_t last = first + (uint32_t)(15 - 3 * step);
    return (uint32x4x2_t){{
        vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(bytes), vreinterpretq_u8_u32(first))),
        vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(bytes + 7 * step - 15), vreinterpretq_u8_u32(last))),
    }};
}

INLINE void pixels_by_eight(float *dst, const char *src, size_t count, int step, convert_steps steps,
                            bool stream) {
    float32x4_t divide = vdupq_n_f32(steps.divide ? *(const float *)steps.divide : 1);
    float32x4_t mean = vdupq_n_f32(steps.mean ? *(const float *)steps.mean : 0);
    float32x4_t std = vdupq_n_f32(steps.std ? *(const float *)steps.std : 1);
    for (size_t i = 0; i < count; i += 8) {
        uint32x4x2_t pixels = load_pixels(src + i * step, step);
        float32x4_t low = vcvtq_f32_u32(pixels.val[0]), high = vcvtq_f32_u32(pixels.val[1]);
        if (steps.divide) low = vdivq_f32(low, divide), high = vdivq_f32(high, divide);
        if (steps.mean) low = vsubq_f32(low, mean), high = vsubq_f32(high, mean);
        if (steps.std) low = vdivq_f32(low, std), high = vdivq_f32(high, std);
        if (stream) neon_stream(dst + i, vreinterpretq_u8_f32(low), vreinterpretq_u8_f32(high));
        else vst1q_f32(dst + i, low), vst1q_f32(dst + i + 4, high);
    }
}
#endif

#if defined(__x86_64__) || defined(__aarch64__)
WIDE static void convert_pixels(char *dst, const char *src, size_t count, int step, const convert_steps *steps,
                                bool stream) {
    /* Streaming stores want whole cache lines; a streamed run is always longer than this head. */
    size_t head = stream ? -(uintptr_t)dst % 64 / 4 : 0;
    size_t body = (count - head) & (stream ? ~(size_t)15 : ~(size_t)7), done = head + body;
    if (head) uint8_t_to_float_wide(dst, src, head, step, steps, false);
    float *to = (float *)dst + head;
    if (step == 1) pixels_by_eight(to, src + head, body, 1, *steps, stream);
    else if (step == 3) pixels_by_eight(to, src + head * 3, body, 3, *steps, stream);
    else pixels_by_eight(to, src + head * 4, body, 4, *steps, stream);
    if (done < count) uint8_t_to_float_wide(dst + done * 4, src + done * step, count - done, step, steps, false);
}
#endif

/* A run is the last axis of a row. */
typedef struct {
    char *dst;
    const gather_source *source;
    const conversion *how;
    const int64_t *indices;
    size_t run_items;
    int64_t run_step;
    bool each_a_channel, stream;
} convert_job;

static convert_steps skip_channels(convert_steps steps, size_t channels, size_t item_bytes) {
    if (steps.mean) steps.mean += channels * item_bytes;
    if (steps.std) steps.std += channels * item_bytes;
    if (steps.table) steps.table += channels * item_bytes * 256;
    return steps;
}

static void convert_run(const convert_job *job, char *dst, const char *src, const convert_steps *steps) {
    size_t count = job->run_items, item = job->how->item_bytes;
    int64_t step = job->run_step;
    convert_kernel kernel = job->how->kernel;
#if defined(__x86_64__) || defined(__aarch64__)
    if (kernel == uint8_t_to_float_wide && !job->each_a_channel && (step == 1 || step == 3 || step == 4)) {
        convert_pixels(dst, src, count, step, steps, job->stream);
        return;
    }
#endif
    if (!job->stream && count * item <= TILE_BYTES) {
        kernel(dst, src, count, step, steps, job->each_a_channel);
        return;
    }
    _Alignas(64) char tile[TILE_BYTES];
    for (size_t at = 0, most = TILE_BYTES / item; at < count; at += most) {
        size_t items = count - at < most ? count - at : most;
        convert_steps here = skip_channels(*steps, job->each_a_channel ? at : 0, item);
        kernel(job->stream ? tile : dst + at * item, src + (int64_t)at * step, items, step, &here,
               job->each_a_channel);
        if (job->stream) copy_streaming(dst + at * item, tile, items * item, NULL);
    }
}

static char *convert_axis(const convert_job *job, char *dst, const char *src, int axis,
                          const convert_steps *steps) {
    const gather_source *source = job->source;
    if (axis == source->ndim - 1) {
        convert_run(job, dst, src, steps);
        return dst + job->run_items * job->how->item_bytes;
    }
    for (int64_t i = 0; i < source->shape[axis]; i++) {
        convert_steps here = skip_channels(*steps, axis == 0 && job->how->per_channel ? i : 0, job->how->item_bytes);
        dst = convert_axis(job, dst, src + i * source->strides[axis], axis + 1, &here);
    }
    return dst;
}

static void convert_range(void *context, size_t begin, size_t end) {
    const convert_job *job = context;
    char *dst = job->dst + begin * job->source->row_items * job->how->item_bytes;
    for (size_t at = begin; at < end; at++) {
        gather_prefetch(job->source, job->indices, at, end);
        dst = convert_axis(job, dst, gather_row(job->source, job->indices[at]), 0, &job->how->steps);
    }
    if (job->stream) copy_fence();
}

void convert_rows(char *dst, const gather_source *source, const conversion *how, const int64_t *indices,
                  size_t count, int max_threads) {
    size_t total = count * source->row_items * how->item_bytes, run_items = source->shape[source->ndim - 1];
    convert_job job = {
        .dst = dst, .source = source, .how = how, .indices = indices,
        .run_items = run_items, .run_step = source->strides[source->ndim - 1],
        .each_a_channel = how->per_channel && source->ndim == 1,
        .stream = copy_should_stream(run_items * how->item_bytes, total),
    };
    if (total) copy_in_parallel(convert_range, &job, count, total, max_threads);
}
