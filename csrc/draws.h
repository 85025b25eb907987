/* Draws what a chain of transforms would draw, and says which pixels it would then show.
 *
 * The generator is a private copy of torch's. Nothing here can change the real one, so a caller may
 * give up at any point and leave the sample to its library.
 */
#ifndef SLABLOADER_DRAWS_H
#define SLABLOADER_DRAWS_H

#include <stdbool.h>
#include <stdint.h>

enum { TWISTER_WORDS = 624 };

typedef struct {
    uint32_t state[TWISTER_WORDS];
    int position;   /* of the next word; TWISTER_WORDS if all are used */
    int64_t taken;  /* how many words have been drawn */
    uint32_t last;  /* the latest of them */
    bool is_fused;  /* whether torch's kernel scales a uniform number with one rounding, or with two */
} twister;

void twister_seed(twister *, uint32_t seed);
float twister_uniform(twister *, float low, float high);

/* What `whole` and `real` hold is given for each kind. Sizes are the height and then the width. */
typedef enum {
    MOVE_PAD,          /* top, bottom, left, right */
    MOVE_CENTER_CROP,  /* size */
    MOVE_RANDOM_CROP,  /* size, whether it pads a small picture, whether an axis with no choice draws too */
    MOVE_RANDOM_BOX,   /* real: the ranges of the scale, of the ratio's logarithm and of the ratio */
    MOVE_GIVEN_BOX,    /* the caller has drawn it */
    MOVE_RESIZE,       /* size */
    MOVE_RESIZE_SHORT, /* the shorter side, and the most for the longer or 0 */
    MOVE_FLIP,         /* the axis; real: the probability */
    MOVE_TO_TENSOR,    /* from here on, what happens can change the strides of the library's result */
    MOVE_END_STAGE,    /* writes a row of the plan, whose picture is the source of the next stage */
} move_kind;

typedef enum { PADS_NEVER, PADS_ONCE, PADS_AGAIN } padding_rule; /* AGAIN: two paddings equal their sum */

typedef struct {
    move_kind kind;
    padding_rule pads;
    int whole[4];
    double real[6];
} move;

enum { PLAN_COLUMNS = 10 }; /* see slabloader/pixels/plan.py */

typedef struct {
    const move *moves;
    int count;
    float (*exp)(float); /* torch's own, which is not correctly rounded; NaN if it failed */
    int given[4];        /* top, left, height, width */
} chain;

/* Fills one row of `plans` for each stage, `stage_step` items apart, and a height and a width of `sizes`.
 * Two samples with the same `*history` have gone the same way since they became tensors.
 * Returns false if the library must transform this sample, as it must where it would raise. */
bool chain_plan(const chain *, twister *, int height, int width, int32_t *plans, int64_t stage_step,
                int32_t *sizes, uint64_t *history);

#endif
