/* Finds and copies the numbers of one row in a column that came through Arrow's C data interface. */
#ifndef ARROW_ROWS_H
#define ARROW_ROWS_H

#include <stdbool.h>
#include <stdint.h>

/* The leading members of the interface's `ArrowArray`, whose layout its specification has frozen. */
typedef struct arrow_array {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct arrow_array **children;
} arrow_array;

enum { MOST_LEVELS = 8, OFFSETS_32 = -4, OFFSETS_64 = -8 };

typedef struct {
    int depth;                   /* of the lists around each number */
    int64_t levels[MOST_LEVELS]; /* for each, the size of a fixed list, or the kind of its offsets */
    int64_t item_bytes;          /* 0 for booleans, which are bits */
} arrow_type;

/* It points into its array. `length` is that of the outermost list. */
typedef struct {
    const uint8_t *values;
    int64_t start, count, length;
} arrow_cell;

/* `sizes` has the size of each inner level, which all cells must share. One that is 0 is filled in.
 * False for a null, for inner lists that are empty or uneven, and for offsets that lead outside the array. */
bool arrow_find(arrow_cell *cell, const arrow_array *array, const arrow_type *type, int64_t row, int64_t *sizes);

/* For a column of text, whose offsets are of this kind. Its bytes are `count` from `start`. False as above. */
bool arrow_find_text(arrow_cell *cell, const arrow_array *array, int64_t offsets, int64_t row);

/* Returns the end of what it wrote. A boolean becomes a byte. */
uint8_t *arrow_copy(uint8_t *dst, const arrow_cell *cell, const arrow_type *type);

#endif
