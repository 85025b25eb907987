/* A resize in two passes, with bytes between them. Planning comes first, to say which pixels are needed. */
#ifndef PIXELS_RESIZE_H
#define PIXELS_RESIZE_H

#include "kernels.h"

/* The first pass rounds, so the order changes the result. When does the vertical pass come first? */
typedef enum {
    VERTICAL_NEVER,
    VERTICAL_IF_TALL,           /* The image shrinks in height, and is over 100 times as tall as it is wide. */
    VERTICAL_IF_SHRINKING_MORE, /* It loses lines, and over twice as many as it loses columns. */
} pass_order;

typedef struct {
    filter filter;
    pass_order order;
} resize_method;

/* It starts as zeros, serves one image after the other, and ends with resize_release(). */
typedef struct {
    box reads;
    weights down, across; /* An axis that keeps its size has no outputs, and no pass. */
    bool is_vertical_first;
    buffer down_memory, across_memory, band, passes[2];
} resize_job;

/* Plans to compute `wanted`, which lies inside the new size. False if there is no memory. */
bool resize_plan(resize_job *job, const resize_method *method, int64_t height, int64_t width, int64_t new_height,
                 int64_t new_width, box wanted);

/* `pixels` is interleaved, and shows `job->reads`. It is replaced by what was wanted, which lives in the job.
 * With `prefers_planes`, a line may hold one channel after the other. False if there is no memory. */
bool resize_run(resize_job *job, image *pixels, bool prefers_planes);

void resize_release(resize_job *job);

#endif
