/* This reads users' files. Every read is checked against the end of its segment, and that against the file's. */
#include "jpeg_scan.h"

#include <string.h>

/* The byte that follows 0xFF in a marker (ITU-T T.81, table B.1). */
enum {
    STUFFED = 0x00, BASELINE = 0xC0, EXTENDED = 0xC1, PROGRESSIVE = 0xC2, HUFFMAN_TABLES = 0xC4, RESTART_0 = 0xD0,
    START_OF_IMAGE = 0xD8, END_OF_IMAGE = 0xD9, START_OF_SCAN = 0xDA, QUANTISATION_TABLES = 0xDB,
    RESTART_INTERVAL = 0xDD, APP_0 = 0xE0, APP_14 = 0xEE, APP_15 = 0xEF, COMMENT = 0xFE,
};

static size_t two_bytes(const uint8_t *at) { return at[0] << 8 | at[1]; }

/* Damage inside a scan is only ever a warning, which Pillow ignores. It raises if the data ends early, or
 * at a marker that it cannot parse. We would see neither below our last line, so we look for both here. */
static bool reaches_the_end(jpeg_file *file, const uint8_t *at, const uint8_t *end) {
    for (int restarts = 0; (at = memchr(at, 0xFF, end - at)) && end - at >= 2; at += 2) {
        if (at[1] == RESTART_0 + restarts) restarts = (restarts + 1) % 8;
        else if (at[1] != STUFFED) return file->has_a_tail = end - at > 2, at[1] == END_OF_IMAGE;
    }
    return false;
}

static bool read_frame(jpeg_file *file, const uint8_t *body, size_t size) {
    if (file->channels || size < 6 || body[0] != 8) return false;
    file->height = two_bytes(body + 1), file->width = two_bytes(body + 3), file->channels = body[5];
    if ((file->channels != 1 && file->channels != 3) || size != 6 + 3 * (size_t)file->channels) return false;
    /* Each channel has a byte with its two sampling factors. These are 4:4:4, 4:2:2, 4:4:0 and 4:2:0. */
    file->can_crop = body[7] == 0x11 || body[7] == 0x21 || body[7] == 0x12 || body[7] == 0x22;
    if (file->channels == 3) file->can_crop &= body[10] == 0x11 && body[13] == 0x11;
    return file->height && file->width;
}

/* Pillow takes only a few numbers from these two, and cannot fail if they are complete. */
static bool is_plain_application_segment(int kind, const uint8_t *body, size_t size) {
    return (kind == APP_0 && size >= 14 && !memcmp(body, "JFIF", 5)) ||
           (kind == APP_14 && size >= 12 && !memcmp(body, "Adobe", 5));
}

bool jpeg_scan(jpeg_file *file, const uint8_t *data, size_t size) {
    *file = (jpeg_file){.data = data, .size = size};
    if (size < 2 || data[0] != 0xFF || data[1] != START_OF_IMAGE) return false;
    bool is_progressive = false;
    for (const uint8_t *at = data + 2, *end = data + size; end - at >= 4 && at[0] == 0xFF;) {
        int kind = at[1];
        const uint8_t *body = at + 4;
        if (two_bytes(at + 2) < 2 || two_bytes(at + 2) - 2 > (size_t)(end - body)) return false;
        size_t length = two_bytes(at + 2) - 2;
        at = body + length;

        if (kind == START_OF_SCAN) {
            file->can_crop &= !is_progressive;
            if (!file->channels || !length) return false;
            /* The library reads all scans of a progressive file before it delivers a line. */
            return is_progressive || (body[0] == file->channels && reaches_the_end(file, at, end));
        } else if (kind == BASELINE || kind == EXTENDED || kind == PROGRESSIVE) {
            if (!read_frame(file, body, length)) return false;
            is_progressive = kind == PROGRESSIVE;
        } else if (kind >= APP_0 && kind <= APP_15) {
            file->has_metadata |= !is_plain_application_segment(kind, body, length);
        } else if (kind != HUFFMAN_TABLES && kind != QUANTISATION_TABLES && kind != RESTART_INTERVAL && kind != COMMENT) {
            return false;
        }
    }
    return false;
}
