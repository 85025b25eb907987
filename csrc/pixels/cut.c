/* Lines are put together as bytes in a tile that stays in L1, and the table reads them from there. So the
 * destination is written once, in long runs, however short the lines are. */
#include "cut.h"

#include <string.h>

#include "kernels.h"

enum { TILE_BYTES = 8192 };

static span shown_along(span window, int64_t size, padding mode) {
    bool is_inside = window.start >= 0 && end_of(window) <= size;
    if (!is_inside && (mode == PAD_REFLECT || mode == PAD_SYMMETRIC)) return (span){0, size};
    int64_t start = clamp(window.start, 0, size - 1);
    return (span){start, clamp(end_of(window), start + 1, size) - start};
}

box shown_by(box window, int64_t height, int64_t width, padding mode) {
    return (box){shown_along(window.down, height, mode), shown_along(window.across, width, mode)};
}

/* The position inside [0, size) that a padding other than the constant one shows at `at`. */
static int64_t folded(int64_t at, int64_t size, padding mode) {
    if (mode == PAD_EDGE || size == 1) return clamp(at, 0, size - 1);
    int64_t repeats_edge = mode == PAD_SYMMETRIC, period = 2 * (size - 1 + repeats_edge);
    at = (at % period + period) % period;
    return at < size ? at : period - repeats_edge - at;
}

/* Every padding is symmetric, so a flipped window is a plain window of the flipped image. */
static void flip(const uint8_t **base, int64_t *step, int64_t size, span *window) {
    *base += (size - 1) * *step;
    *step = -*step;
    window->start = size - end_of(*window);
}

/* Copies all of `from`, interleaved. */
static void copy_pixels(uint8_t *dst, int64_t dst_step, const image *from) {
    int64_t channels = from->channels;
    if (channels == 1 || is_interleaved(from))
        return chosen_kernels()->pick(dst, dst_step, from->base, from->line_step, from->height, from->width * channels,
                                      channels == 1 ? from->pixel_step : 1);
    int64_t width = from->width, pixel_step = from->pixel_step;
    for (int64_t y = 0; y < from->height; y++)
        for (int64_t channel = 0; channel < channels; channel++) {
            const uint8_t *line = from->base + y * from->line_step + channel * from->channel_step;
            uint8_t *to = dst + y * dst_step + channel;
            for (int64_t x = 0; x < width; x++) to[x * channels] = line[x * pixel_step];
        }
}

/* Writes the window's bytes, interleaved. */
static void assemble(uint8_t *dst, const image *pixels, box window, padding mode, const uint8_t *fill) {
    int64_t channels = pixels->channels, bytes = window.across.size * channels;
    int64_t top = clamp(-window.down.start, 0, window.down.size);
    int64_t bottom = clamp(pixels->height - window.down.start, 0, window.down.size);
    int64_t left = clamp(-window.across.start, 0, window.across.size);
    int64_t right = clamp(pixels->width - window.across.start, 0, window.across.size);
    bool is_padded = bottom - top < window.down.size || right - left < window.across.size;

    if (is_padded && mode == PAD_CONSTANT) {
        if (channels == 1) memset(dst, *fill, window.down.size * bytes);
        else for (int64_t at = 0; at < window.down.size * bytes; at += channels) memcpy(dst + at, fill, channels);
    }
    if (top < bottom && left < right) {
        box inside = {{window.down.start + top, bottom - top}, {window.across.start + left, right - left}};
        image part = part_of(*pixels, inside);
        copy_pixels(dst + top * bytes + left * channels, bytes, &part);
    }
    if (!is_padded || mode == PAD_CONSTANT) return;

    for (int64_t x = 0; top < bottom && x < window.across.size; x++) {
        if (x >= left && x < right) continue;
        box column = {{window.down.start + top, bottom - top}, {folded(window.across.start + x, pixels->width, mode), 1}};
        image part = part_of(*pixels, column);
        for (int64_t y = 0; y < part.height; y++)
            for (int64_t channel = 0; channel < channels; channel++)
                dst[(top + y) * bytes + x * channels + channel] = part.base[y * part.line_step + channel * part.channel_step];
    }
    for (int64_t y = 0; y < window.down.size; y++) {
        if (y >= top && y < bottom) continue;
        box line = {{folded(window.down.start + y, pixels->height, mode), 1}, window.across};
        assemble(dst + y * bytes, pixels, line, mode, fill);
    }
}

INLINE void look_up_items(char *dst, const uint8_t *src, int64_t count, int64_t channels, const char *table, size_t item) {
    for (int64_t channel = 0; channel < channels; channel++, table += 256 * item)
#pragma GCC unroll 4
        for (int64_t at = channel; at < count; at += channels) memcpy(dst + at * item, table + src[at] * item, item);
}

/* The bytes are interleaved, and `table` is that of the first of their channels. */
static void look_up(char *dst, const uint8_t *src, int64_t count, int64_t channels, const void *table,
                    const cut_format *format) {
    if (format->item_bytes == 4 && channels == 1) chosen_kernels()->look_up(dst, src, count, table, format->stream);
    else if (format->item_bytes == 1) look_up_items(dst, src, count, channels, table, 1);
    else if (format->item_bytes == 2) look_up_items(dst, src, count, channels, table, 2);
    else if (format->item_bytes == 4) look_up_items(dst, src, count, channels, table, 4);
    else look_up_items(dst, src, count, channels, table, 8);
}

bool cut(char *dst, const cut_format *format, image pixels, box window, int flips, buffer *scratch) {
    if (flips & MIRROR) flip(&pixels.base, &pixels.pixel_step, pixels.width, &window.across);
    if (flips & UPSIDE_DOWN) flip(&pixels.base, &pixels.line_step, pixels.height, &window.down);
    if (pixels.channels == 1) pixels.channel_step = 0;
    /* With channels first, each is an image of its own. */
    pixels.channels = format->channels_last ? format->channels : 1;
    int64_t bytes = window.across.size * pixels.channels, lines = most(TILE_BYTES / bytes, 1);
    uint8_t *tile = reserve(scratch, lines * bytes);
    if (!tile) return false;

    for (int64_t channel = 0; channel < format->channels; channel += pixels.channels) {
        image plane = pixels;
        plane.base += channel * pixels.channel_step;
        for (int64_t y = 0; y < window.down.size; y += lines) {
            box piece = {{window.down.start + y, least(lines, window.down.size - y)}, window.across};
            int64_t count = piece.down.size * bytes;
            assemble(format->table ? tile : (uint8_t *)dst, &plane, piece, format->padding, format->fill + channel);
            if (format->table)
                look_up(dst, tile, count, plane.channels, (const char *)format->table + 256 * channel * format->item_bytes, format);
            dst += count * format->item_bytes;
        }
    }
    return true;
}
