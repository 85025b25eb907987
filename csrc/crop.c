/* One channel's bytes are picked into a tile that stays in L1, and the conversion reads them from there. So
 * the destination is written once, in long runs, however short an image's lines are. */
#include "crop.h"

#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { TILE = 4096, LANES = 16, MOST_LOADS = 4, PREFETCH_BYTES = 4096 };

/* shuffle() gives zero for a lane whose index is 0x80. */
#if defined(__x86_64__)
#include <immintrin.h>
#define WIDE __attribute__((target("avx2")))
#define WIDE_NAME "avx2"
typedef __m128i lanes;
#define load(from) _mm_loadu_si128((const __m128i *)(from))
#define store(to, value) _mm_storeu_si128((__m128i *)(to), value)
#define shuffle _mm_shuffle_epi8
#elif defined(__aarch64__)
#include "neon.h"
#define WIDE
#define WIDE_NAME "neon"
typedef uint8x16_t lanes;
#define load vld1q_u8
#define store vst1q_u8
#define shuffle vqtbl1q_u8
#endif

/* How to take 16 bytes that lie `step` apart. The last load ends on the last of them, which may end a mapping. */
typedef struct {
    int64_t step, offsets[MOST_LOADS];
    int loads; /* 0 where they are taken one by one */
    uint8_t masks[MOST_LOADS][LANES];
} picker;

typedef struct {
    char *dst;
    const crop_target *target;
    const crop_source *source;
    const crop_window *windows;
    picker forwards, backwards;
    bool stream;
} crop_job;

static picker plan_picker(int64_t step) {
    picker plan = {.step = step};
#ifdef WIDE
    if (llabs(step) > MOST_LOADS || strcmp(copy_kernel_name(), WIDE_NAME)) return plan;
    plan.loads = llabs(step);
    int64_t lowest = step < 0 ? (LANES - 1) * step : 0, last = (LANES - 1) * (plan.loads - 1);
    for (int at = 0; at < plan.loads; at++) {
        plan.offsets[at] = lowest + (at * LANES < last ? at * LANES : last);
        for (int lane = 0; lane < LANES; lane++) {
            int64_t place = lane * step - plan.offsets[at];
            plan.masks[at][lane] = place >= 0 && place < LANES ? place : 0x80;
        }
    }
#endif
    return plan;
}

#ifdef WIDE
WIDE INLINE void pick_by_lanes(uint8_t *restrict dst, const uint8_t *src, int64_t count, const picker *plan,
                               int loads) {
    for (int64_t at = 0; at < count; at += LANES) {
        if (at > count - LANES) at = count - LANES; /* the last vector overlaps the one before */
        const uint8_t *first = src + at * plan->step;
        lanes picked = shuffle(load(first + plan->offsets[0]), load(plan->masks[0]));
        for (int more = 1; more < loads; more++)
            picked |= shuffle(load(first + plan->offsets[more]), load(plan->masks[more]));
        store(dst + at, picked);
    }
}

WIDE static void pick_wide(uint8_t *restrict dst, const uint8_t *src, int64_t count, const picker *plan) {
    if (plan->loads == 3) pick_by_lanes(dst, src, count, plan, 3);
    else pick_by_lanes(dst, src, count, plan, plan->loads);
}
#endif

static void pick(uint8_t *restrict dst, const uint8_t *src, int64_t count, const picker *plan) {
#ifdef WIDE
    if (plan->loads && count >= LANES) return pick_wide(dst, src, count, plan);
#endif
    for (int64_t at = 0; at < count; at++) dst[at] = src[at * plan->step];
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

static char *crop_channel(const crop_job *job, char *dst, const crop_window *window, int64_t channel) {
    const crop_source *source = job->source;
    const crop_target *target = job->target;
    const uint8_t *plane = source->base + window->image * source->image_step + channel * source->channel_step;
    const picker *plan = window->flip ? &job->backwards : &job->forwards;
    /* Column x of the target shows column origin + x of the image, or origin - x. These x are inside it. */
    int64_t width = target->width, origin = window->flip ? window->left + width - 1 : window->left;
    int64_t inside = window->flip ? origin - source->width + 1 : -origin, outside = inside + source->width;
    bool is_padded = inside > 0 || outside < width || window->top < 0 || window->top + target->height > source->height;

    _Alignas(64) uint8_t tile[TILE];
    int64_t y = window->top, x = 0;
    for (int64_t left = target->height * width, count; left; left -= count) {
        count = least(left, TILE);
        if (is_padded) memset(tile, target->fill ? target->fill[channel] : 0, count);
        for (int64_t filled = 0; filled < count;) {
            int64_t end = least(width, x + count - filled), from = most(x, inside), to = least(end, outside);
            if (from < to && y >= 0 && y < source->height) {
                int64_t column = window->flip ? origin - from : origin + from;
                pick(tile + filled + (from - x), plane + y * source->line_step + column * source->pixel_step,
                     to - from, plan);
            }
            filled += end - x;
            x = end;
            if (x == width) x = 0, y++;
        }
        convert_bytes(dst, (const char *)tile, count, &target->how, channel, job->stream);
        dst += count * target->how.item_bytes;
    }
    return dst;
}

static size_t row_bytes(const crop_target *target) {
    return target->channels * target->height * target->width * target->how.item_bytes;
}

static void crop_range(void *context, size_t begin, size_t end) {
    const crop_job *job = context;
    const crop_source *source = job->source;
    int64_t hint = least(source->height * source->line_step, PREFETCH_BYTES);
    char *dst = job->dst + begin * row_bytes(job->target);
    for (size_t at = begin; at < end; at++) {
        if (at + 1 < end) { /* shuffled images miss the cache */
            const uint8_t *next = source->base + job->windows[at + 1].image * source->image_step;
            for (int64_t byte = 0; byte < hint; byte += 64) __builtin_prefetch(next + byte);
        }
        for (int64_t channel = 0; channel < job->target->channels; channel++)
            dst = crop_channel(job, dst, &job->windows[at], channel);
    }
    if (job->stream) copy_fence();
}

void crop_images(char *dst, const crop_target *target, const crop_source *source, const crop_window *windows,
                 size_t count, size_t batch_bytes, int max_threads) {
    crop_job job = {
        .dst = dst, .target = target, .source = source, .windows = windows,
        .forwards = plan_picker(source->pixel_step), .backwards = plan_picker(-source->pixel_step),
        .stream = copy_should_stream(row_bytes(target), batch_bytes),
    };
    copy_in_parallel(crop_range, &job, count, count * row_bytes(target), max_threads);
}
