/* Both passes use the one kernel that sums whole lines. The horizontal pass transposes a band of lines for it,
 * and back. That costs less than shuffling pixels into place, serves every scale and any number of channels,
 * and separates the channels for nothing. */
#include "resize.h"

enum { BAND = 32 }; /* lines; a column of them fills a tile of the transposition */

static bool is_vertical_first(pass_order order, int64_t height, int64_t width, int64_t new_height, int64_t new_width) {
    if (order == VERTICAL_NEVER || new_height >= height) return false;
    return order == VERTICAL_IF_TALL ? height > 100 * width : height - new_height > 2 * (width - new_width);
}

static bool plan_axis(weights *axis, filter kind, int64_t size, int64_t new_size, span wanted, buffer *memory) {
    *axis = (weights){.reads = wanted};
    return size == new_size || compute_weights(axis, kind, size, new_size, wanted, memory);
}

bool resize_plan(resize_job *job, const resize_method *method, int64_t height, int64_t width, int64_t new_height,
                 int64_t new_width, box wanted) {
    if (!plan_axis(&job->down, method->filter, height, new_height, wanted.down, &job->down_memory) ||
        !plan_axis(&job->across, method->filter, width, new_width, wanted.across, &job->across_memory))
        return false;
    job->reads = (box){job->down.reads, job->across.reads};
    job->is_vertical_first = is_vertical_first(method->order, height, width, new_height, new_width);
    return true;
}

/* The order of the bytes within a line is kept, whatever it is. */
static bool vertical_pass(resize_job *job, image *pixels) {
    if (!job->down.outputs) return true;
    int64_t bytes = pixels->width * pixels->channels;
    uint8_t *result = reserve(&job->passes[0], job->down.outputs * bytes);
    if (!result) return false;
    chosen_kernels()->convolve(result, bytes, pixels->base, pixels->line_step, bytes, &job->down);
    pixels->base = result, pixels->height = job->down.outputs, pixels->line_step = bytes;
    return true;
}

/* A transposition reads more lines at once than the hardware can follow, and cached pixels are far away. */
static void prefetch_lines(const image *pixels, int64_t first, int64_t count) {
    for (int64_t y = first; y < least(first + count, pixels->height); y++)
        for (int64_t at = 0; at < pixels->width * pixels->channels; at += 64)
            __builtin_prefetch(pixels->base + y * pixels->line_step + at, 0, 2);
}

static bool horizontal_pass(resize_job *job, image *pixels, bool in_planes) {
    if (!job->across.outputs) return true;
    const kernel_set *kernels = chosen_kernels();
    int64_t channels = pixels->channels, width = job->across.outputs, bytes = width * channels;
    int64_t lines = least(pixels->height, BAND), column = channels * lines;
    uint8_t *result = reserve(&job->passes[1], pixels->height * bytes);
    uint8_t *before = reserve(&job->band, (pixels->width + width) * column);
    if (!result || !before) return false;
    uint8_t *after = before + pixels->width * column;

    FOR_EACH_PIECE(y, pixels->height, lines) {
        kernels->transpose(before, lines, pixels->base + y * pixels->line_step, pixels->line_step, lines,
                           pixels->width * channels);
        prefetch_lines(pixels, y + lines, lines);
        kernels->convolve(after, column, before, column, column, &job->across);
        if (!in_planes) kernels->transpose(result + y * bytes, bytes, after, lines, bytes, lines);
        for (int64_t channel = 0; in_planes && channel < channels; channel++)
            kernels->transpose(result + y * bytes + channel * width, bytes, after + channel * lines, column, width, lines);
    }
    *pixels = interleaved(result, pixels->height, width, channels);
    if (in_planes) pixels->pixel_step = 1, pixels->channel_step = width;
    return true;
}

bool resize_run(resize_job *job, image *pixels, bool prefers_planes) {
    if (job->is_vertical_first) return vertical_pass(job, pixels) && horizontal_pass(job, pixels, prefers_planes);
    return horizontal_pass(job, pixels, prefers_planes) && vertical_pass(job, pixels);
}

void resize_release(resize_job *job) {
    free(job->down_memory.data), free(job->across_memory.data), free(job->band.data);
    free(job->passes[0].data), free(job->passes[1].data);
}
