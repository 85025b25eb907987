#include "arrow_rows.h"

#include <string.h>

static bool bit_at(const uint8_t *bits, int64_t at) { return bits[at / 8] >> (at % 8) & 1; }

static bool has_null(const arrow_array *array, int64_t start, int64_t stop) {
    if (array->null_count && array->buffers[0])
        for (int64_t at = start; at < stop; at++)
            if (!bit_at(array->buffers[0], at)) return true;
    return false;
}

/* Where a list begins in the child array, or -1. Arrow does not promise that its buffers are aligned. */
static int64_t start_of(const arrow_array *array, int64_t level, int64_t at) {
    int32_t narrow;
    int64_t wide;
    if (level >= 0) return at * level;
    if (level == OFFSETS_64) memcpy(&wide, (const char *)array->buffers[1] + 8 * at, 8);
    else memcpy(&narrow, (const char *)array->buffers[1] + 4 * at, 4), wide = narrow;
    return wide < 0 ? -1 : wide;
}

bool arrow_find(arrow_cell *cell, const arrow_array *array, const arrow_type *type, int64_t row, int64_t *sizes) {
    int64_t start = row, stop = row + 1;
    cell->length = 1;
    for (int depth = 0;; depth++, array = array->children[0]) {
        if (start < 0 || stop < start || stop > array->length) return false;
        start += array->offset, stop += array->offset;
        if (has_null(array, start, stop)) return false;
        if (depth == type->depth) break;
        if (start == stop) return false;
        int64_t level = type->levels[depth];
        for (int64_t at = start; depth && at < stop; at++) {
            int64_t first = start_of(array, level, at), size = first < 0 ? 0 : start_of(array, level, at + 1) - first;
            if (size <= 0 || (sizes[depth] && sizes[depth] != size)) return false;
            sizes[depth] = size;
        }
        start = start_of(array, level, start), stop = start_of(array, level, stop);
        if (!depth && start >= 0) cell->length = stop - start;
    }
    cell->values = array->buffers[1], cell->start = start, cell->count = stop - start;
    return true;
}

bool arrow_find_text(arrow_cell *cell, const arrow_array *array, int64_t offsets, int64_t row) {
    if (row < 0 || row >= array->length || has_null(array, array->offset + row, array->offset + row + 1)) return false;
    int64_t start = start_of(array, offsets, array->offset + row), stop = start_of(array, offsets, array->offset + row + 1);
    if (start < 0 || stop < start || stop > start_of(array, offsets, array->offset + array->length)) return false;
    *cell = (arrow_cell){array->buffers[2], start, stop - start, 1};
    return true;
}

uint8_t *arrow_copy(uint8_t *dst, const arrow_cell *cell, const arrow_type *type) {
    int64_t size = type->item_bytes;
    if (size && cell->count) memcpy(dst, cell->values + cell->start * size, cell->count * size);
    for (int64_t at = 0; !size && at < cell->count; at++) dst[at] = bit_at(cell->values, cell->start + at);
    return dst + cell->count * (size ? size : 1);
}
