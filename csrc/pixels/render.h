/* Renders the rows of a plan, from a file's bytes or from pixels to the finished row. See pixels/plan.py. */
#ifndef PIXELS_RENDER_H
#define PIXELS_RENDER_H

#include "cut.h"
#include "jpeg_scan.h"
#include "resize.h"

typedef struct plan_row {
    int32_t source, top, left, height, width, resized_height, resized_width, window_top, window_left, flips;
} plan_row;

typedef enum { ROW_WRITTEN, ROW_NOT_DECODED, ROW_WITHOUT_MEMORY } row_outcome;

typedef struct {
    plan_row plan;
    const jpeg_file *file; /* or NULL */
    image pixels;          /* With a file, only its sizes count. */
    row_outcome outcome;
} row_job;

typedef struct {
    int64_t height, width;
    cut_format cut;
    resize_method method;
} row_format;

/* The caller has checked each plan against LONGEST_SIDE. `batch_bytes` is the size of the whole batch, of
 * which these rows may be a part. */
void render_rows(char *dst, const row_format *format, row_job *jobs, size_t count, size_t batch_bytes, int max_threads);

#endif
