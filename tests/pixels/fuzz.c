/* Renders seeded random plans and scans damaged copies of a file, and prints a digest of the results.
 *
 *     fuzz SEED PLANS SCANS <file.jpg
 *
 * Each buffer has exactly its size, so AddressSanitizer sees one byte too many, which in Python's objects it
 * would not. The digest is the same for every set of kernels, on every processor. */
#include <stdio.h>
#include <string.h>

#include "pixels/render.h"

static uint64_t state, digest;

static int64_t below(int64_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

static void absorb(uint64_t value) { digest = (digest ^ value) * 0x100000001B3 + (digest >> 40); }

/* Black beside white makes a cubic overshoot. */
static uint8_t *noise(size_t size) {
    uint8_t *bytes = malloc(size);
    bool is_harsh = !below(3);
    for (size_t at = 0; at < size; at++) bytes[at] = is_harsh ? 255 * below(2) : below(256);
    return bytes;
}

static int32_t side(void) { return 1 + below((int[]){3, 20, 40, 100}[below(4)]); }

/* Where a span starts. It is mostly inside, often over an edge, and sometimes as far away as a plan may be. */
static int32_t start(int64_t size, int64_t length) {
    if (length <= size && below(3)) return below(size - length + 1);
    if (below(20)) return below(size + length + 10) - length - 5;
    return below(2) ? LONGEST_SIDE : -LONGEST_SIDE;
}

static void reverse_sometimes(image *pixels, int64_t *step, int64_t size) {
    if (below(8)) return;
    pixels->base += (size - 1) * *step;
    *step = -*step;
}

/* Its pixels are interleaved, in planes, or followed by a spare byte. */
static image random_source(int64_t channels, uint8_t **memory) {
    int64_t height = side();
    int64_t width = side();
    int64_t spare = !below(6);
    *memory = noise(height * width * (channels + spare) - spare);
    image pixels = interleaved(*memory, height, width, channels + spare);
    pixels.channels = channels;
    if (!below(4)) pixels = (image){*memory, height, width, channels, width, 1, height * width};
    reverse_sometimes(&pixels, &pixels.line_step, height);
    reverse_sometimes(&pixels, &pixels.pixel_step, width);
    reverse_sometimes(&pixels, &pixels.channel_step, channels);
    return pixels;
}

static void plan_axis(int64_t size, int64_t window, int32_t *from, int32_t *length, int32_t *resized, int32_t *corner) {
    *length = below(3) ? 1 + below(size) : side();
    *resized = below(2) ? window : below(2) ? *length : side();
    *from = start(size, *length);
    *corner = start(*resized, window);
}

static void render_one(void) {
    row_format format = {0};
    cut_format *cut = &format.cut;
    format.height = side(), format.width = side();
    format.method.filter.is_bicubic = below(2), format.method.filter.is_short = below(2);
    format.method.order = below(3);
    cut->channels = below(2) ? 3 : 1 + below(5), cut->channels_last = !below(3), cut->padding = below(4);
    cut->item_bytes = below(2) ? 4 : 1 << below(4);
    uint8_t *table = cut->item_bytes > 1 || below(2) ? noise(256 * cut->channels * cut->item_bytes) : NULL;
    uint8_t *fill = noise(cut->channels), *source;
    cut->table = table, cut->fill = fill;

    row_job job = {.pixels = random_source(below(4) ? cut->channels : 1, &source)};
    plan_row *plan = &job.plan;
    plan_axis(job.pixels.height, format.height, &plan->top, &plan->height, &plan->resized_height, &plan->window_top);
    plan_axis(job.pixels.width, format.width, &plan->left, &plan->width, &plan->resized_width, &plan->window_left);
    plan->flips = below(below(2) ? 4 : 16);

    size_t skew = below(2) ? 4 * below(8) : below(32);
    size_t size = cut->channels * format.height * format.width * cut->item_bytes;
    uint8_t *row = malloc(skew + size);
    render_rows((char *)row + skew, &format, &job, 1, below(2) << 30, 1);
    if (job.outcome != ROW_WRITTEN) abort();
    for (size_t at = 0; at < size; at++) absorb(row[skew + at]);
    free(row), free(source), free(fill), free(table);
}

static bool scan_one(const uint8_t *original, size_t size) {
    if (below(2)) size = 1 + below(size);
    uint8_t *data = memcpy(malloc(size), original, size);
    for (int changes = below(4); changes; changes--) {
        size_t at = below(below(2) ? least(size, 200) : (int64_t)size);
        data[at] = below(2) ? below(256) : below(2) ? 0xFF : below(20);
    }
    jpeg_file file;
    bool is_taken = jpeg_scan(&file, data, size);
    if (is_taken) absorb(file.height), absorb(file.width), absorb(file.channels), absorb(file.can_crop);
    free(data);
    return is_taken;
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    static uint8_t file[1 << 16];
    size_t size = fread(file, 1, sizeof file, stdin);
    long taken = 0;
    state = atol(arguments[1]);
    for (long plans = atol(arguments[2]); plans; plans--) render_one();
    for (long scans = atol(arguments[3]); scans; scans--) taken += scan_one(file, size);
    printf("%s %ld %016llx\n", chosen_kernels()->name, taken, (unsigned long long)digest);
}
