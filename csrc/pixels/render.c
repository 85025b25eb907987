/* A row is planned backwards, from its window to the part of the source that it depends on. Only that part is
 * then decoded and resized. */
#include "render.h"

#include "copy.h"
#include "jpeg_decode.h"

enum { REGION_FLIPS_SHIFT = 2, PREFETCH_BYTES = 4096 };

typedef struct {
    resize_job resize;
    buffer decoded, region, tile;
} workspace;

typedef struct {
    char *dst;
    row_format format;
    row_job *jobs;
    size_t row_bytes;
} batch;

static box relative_to(box inner, box outer) {
    inner.down.start -= outer.down.start, inner.across.start -= outer.across.start;
    return inner;
}

static span in_source(span part, int64_t start, int64_t size, bool is_flipped) {
    return (span){start + (is_flipped ? size - end_of(part) : part.start), part.size};
}

/* Makes `pixels` show this part of the row's region. */
static row_outcome fetch_region(image *pixels, const row_job *job, box part, const cut_format *format,
                                bool must_interleave, workspace *work) {
    const plan_row *plan = &job->plan;
    int flips = plan->flips >> REGION_FLIPS_SHIFT;
    box window = {in_source(part.down, plan->top, plan->height, flips & UPSIDE_DOWN),
                  in_source(part.across, plan->left, plan->width, flips & MIRROR)};
    box shown = shown_by(window, job->pixels.height, job->pixels.width, format->padding);
    if (!job->file) *pixels = part_of(job->pixels, shown);
    else if (!jpeg_decode(pixels, job->file, shown, &work->decoded)) return ROW_NOT_DECODED;

    window = relative_to(window, shown);
    bool is_padded = window.down.start || window.across.start || window.down.size != shown.down.size ||
                     window.across.size != shown.across.size;
    if (!is_padded && !flips && (!must_interleave || is_interleaved(pixels))) return ROW_WRITTEN;

    cut_format as_bytes = {format->channels, true, format->padding, format->fill, NULL, 1, false};
    void *copy = reserve(&work->region, part.down.size * part.across.size * format->channels);
    if (!copy || !cut(copy, &as_bytes, *pixels, window, flips, &work->tile)) return ROW_WITHOUT_MEMORY;
    *pixels = interleaved(copy, part.down.size, part.across.size, format->channels);
    return ROW_WRITTEN;
}

static row_outcome render_row(char *dst, const row_format *row, const row_job *job, workspace *work) {
    const plan_row *plan = &job->plan;
    box window = {{plan->window_top, row->height}, {plan->window_left, row->width}};
    box shown = shown_by(window, plan->resized_height, plan->resized_width, row->cut.padding);
    if (!resize_plan(&work->resize, &row->method, plan->height, plan->width, plan->resized_height, plan->resized_width, shown))
        return ROW_WITHOUT_MEMORY;

    image pixels;
    bool resizes = plan->height != plan->resized_height || plan->width != plan->resized_width;
    row_outcome outcome = fetch_region(&pixels, job, work->resize.reads, &row->cut, resizes, work);
    if (outcome != ROW_WRITTEN) return outcome;
    bool is_written = resize_run(&work->resize, &pixels, !row->cut.channels_last) &&
                      cut(dst, &row->cut, pixels, relative_to(window, shown), plan->flips, &work->tile);
    return is_written ? ROW_WRITTEN : ROW_WITHOUT_MEMORY;
}

/* Shuffled images miss the cache, and a small one is over before the hardware has noticed. */
static void prefetch(const row_job *job) {
    int64_t bytes = job->file ? 0 : job->pixels.height * job->pixels.width * job->pixels.channels;
    for (int64_t at = 0; at < least(bytes, PREFETCH_BYTES); at += 64) __builtin_prefetch(job->pixels.base + at);
}

static void render_range(void *context, size_t begin, size_t end) {
    const batch *rows = context;
    workspace work = {0};
    for (size_t at = begin; at < end; at++) {
        if (at + 1 < end) prefetch(&rows->jobs[at + 1]);
        rows->jobs[at].outcome = render_row(rows->dst + at * rows->row_bytes, &rows->format, &rows->jobs[at], &work);
    }
    if (rows->format.cut.stream) copy_fence();
    resize_release(&work.resize);
    free(work.decoded.data), free(work.region.data), free(work.tile.data);
}

void render_rows(char *dst, const row_format *format, row_job *jobs, size_t count, size_t batch_bytes, int max_threads) {
    batch rows = {dst, *format, jobs, format->cut.channels * format->height * format->width * format->cut.item_bytes};
    rows.format.cut.stream = copy_should_stream(rows.row_bytes, most(batch_bytes, count * rows.row_bytes));
    copy_in_parallel(render_range, &rows, count, count * rows.row_bytes, max_threads);
}
