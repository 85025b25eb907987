#include "draws.h"

#include <math.h>

enum {
    TWISTER_SHIFT = 397,
    LONGEST_SIDE = 1 << 20, /* keeps sums inside an int, and ranges where torch draws one word */
    BOX_TRIES = 10,
    Y = 0,
    X = 1,
};
enum { TOP = 1, HEIGHT = 3, RESIZED_HEIGHT = 5, WINDOW_TOP = 7, FLIPS = 9 }; /* columns of a plan */
enum { WINDOW_FLIPS = 0, REGION_FLIPS = 2 };                                 /* shifts within FLIPS */
enum { NEXT_MOVE = 1, PADDED, CROPPED, FLIPPED, RESIZED, ONE_PIXEL };        /* events of a history */

void twister_seed(twister *self, uint32_t seed)
{
    self->state[0] = seed;
    for (uint32_t at = 1; at < TWISTER_WORDS; at++)
        self->state[at] = seed = 1812433253u * (seed ^ seed >> 30) + at;
    self->position = TWISTER_WORDS;
}

static void twist(uint32_t *state)
{
    for (int at = 0; at < TWISTER_WORDS; at++) {
        int next = at + 1 < TWISTER_WORDS ? at + 1 : 0;
        int far = at + TWISTER_SHIFT - (at + TWISTER_SHIFT < TWISTER_WORDS ? 0 : TWISTER_WORDS);
        uint32_t joined = (state[at] & 0x80000000u) | (state[next] & 0x7FFFFFFFu);
        state[at] = state[far] ^ joined >> 1 ^ (-(joined & 1) & 0x9908B0DFu);
    }
}

static uint32_t next_word(twister *self)
{
    if (self->position >= TWISTER_WORDS) {
        twist(self->state);
        self->position = 0;
    }
    uint32_t word = self->state[self->position++];
    word ^= word >> 11;
    word ^= word << 7 & 0x9D2C5680u;
    word ^= word << 15 & 0xEFC60000u;
    self->taken++;
    return self->last = word ^ word >> 18;
}

float twister_uniform(twister *self, float low, float high)
{
    float unit = (float)(next_word(self) & 0xFFFFFF) * 0x1p-24f;
    return self->is_fused ? fmaf(unit, high - low, low) : unit * (high - low) + low;
}

static int up_to(twister *self, int most)
{
    return (int)(next_word(self) % (uint32_t)(most + 1));
}

/* One axis of the picture so far: a stretch of the source, or of the resized region, which is `extent` long. */
typedef struct {
    int extent, start, length;
    bool is_flipped;
} axis;

typedef struct {
    axis axes[2];
    uint64_t history; /* 0 while the picture is Pillow's */
} view;

static void note(view *self, int event, int which)
{
    if (self->history)
        self->history = (self->history * 1000003 + (uint64_t)(4 * event + 2 * which)) | 1;
}

static void restart(view *self, int height, int width)
{
    self->axes[Y] = (axis){height, 0, height, false};
    self->axes[X] = (axis){width, 0, width, false};
}

static void shift(axis *self, int start, int length)
{
    self->start += self->is_flipped ? self->length - start - length : start;
    self->length = length;
}

static void crop(view *self, int which, int start, int length)
{
    if (length != self->axes[which].length)
        note(self, CROPPED, which);
    shift(&self->axes[which], start, length);
}

/* The engine pads with what lies at the edge of the whole extent, so nothing may have been cropped away. */
static bool pad(view *self, int which, int before, int after, padding_rule rule)
{
    axis *it = &self->axes[which];
    if (!before && !after)
        return true;
    if (rule == PADS_NEVER || it->start > 0 || it->start + it->length < it->extent)
        return false;
    if (rule == PADS_ONCE && (it->length != it->extent || before >= it->extent || after >= it->extent))
        return false;
    note(self, PADDED, which);
    shift(it, -before, it->length + before + after);
    return it->length <= LONGEST_SIDE;
}

static bool center_crop(view *self, const move *step)
{
    for (int which = Y; which <= X; which++) {
        int size = step->whole[which], spare = self->axes[which].length - size;
        if (spare >= 0)
            crop(self, which, (int)rint(spare / 2.0), size);
        else if (!pad(self, which, -spare / 2, (1 - spare) / 2, step->pads))
            return false;
    }
    return true;
}

static bool random_crop(view *self, twister *random, const move *step)
{
    int spare[2];
    for (int which = Y; which <= X; which++) {
        int lacking = step->whole[which] - self->axes[which].length;
        if (lacking > 0 && !(step->whole[2] && pad(self, which, lacking, lacking, step->pads)))
            return false;
        spare[which] = self->axes[which].length - step->whole[which];
    }
    bool draws_both = step->whole[3] && (spare[Y] || spare[X]);
    for (int which = Y; which <= X; which++)
        crop(self, which, draws_both || spare[which] ? up_to(random, spare[which]) : 0, step->whole[which]);
    return true;
}

static void sides_of(double area, double ratio, double *sides)
{
    sides[Y] = rint(sqrt(area / ratio));
    sides[X] = rint(sqrt(area * ratio));
}

/* Torch's exp is off by one place at most. It is asked only if twice that could change the box. */
static bool box_sides(const chain *steps, double area, float logarithm, double *sides)
{
    double ratio = exp(logarithm), other[2];
    sides_of(area, ratio * (1 - 0x1p-22), sides);
    sides_of(area, ratio * (1 + 0x1p-22), other);
    if (sides[Y] != other[Y] || sides[X] != other[X])
        sides_of(area, steps->exp(logarithm), sides);
    return isfinite(sides[Y]) && isfinite(sides[X]);
}

static bool random_box(view *self, const chain *steps, twister *random, const double *ranges)
{
    int height = self->axes[Y].length, width = self->axes[X].length;
    double sides[2];
    for (int tries = 0; tries < BOX_TRIES; tries++) {
        float drawn[2];
        for (int at = 0; at < 2; at++) {
            float low = (float)ranges[2 * at], high = (float)ranges[2 * at + 1];
            /* Versions of torch differ in what they do with a number that rounds up to the bound. */
            if ((drawn[at] = twister_uniform(random, low, high)) >= high && low != high)
                return false;
        }
        if (!box_sides(steps, (double)height * width * drawn[0], drawn[1], sides))
            return false;
        if (sides[Y] > 0 && sides[Y] <= height && sides[X] > 0 && sides[X] <= width) {
            crop(self, Y, up_to(random, height - (int)sides[Y]), (int)sides[Y]);
            crop(self, X, up_to(random, width - (int)sides[X]), (int)sides[X]);
            return true;
        }
    }
    double ratio = (double)width / height;
    sides[Y] = ratio < ranges[4] ? rint(width / ranges[4]) : height;
    sides[X] = ratio > ranges[5] ? rint(height * ranges[5]) : width;
    if (!(sides[Y] >= 1 && sides[Y] <= height && sides[X] >= 1 && sides[X] <= width))
        return false;
    crop(self, Y, (height - (int)sides[Y]) / 2, (int)sides[Y]);
    crop(self, X, (width - (int)sides[X]) / 2, (int)sides[X]);
    return true;
}

static bool given_box(view *self, const int *box)
{
    for (int which = Y; which <= X; which++) {
        int start = box[which], length = box[2 + which];
        if (start < 0 || length < 1 || length > self->axes[which].length - start)
            return false;
        crop(self, which, start, length);
    }
    return true;
}

static int flip_bits(const view *self)
{
    return self->axes[X].is_flipped | self->axes[Y].is_flipped << 1;
}

static bool resize(view *self, int32_t *plan, double height, double width)
{
    /* Torch's kernel makes a width of one pixel differently on each processor. */
    if (self->history && width == 1)
        return false;
    if (!(height >= 1 && height <= LONGEST_SIDE && width >= 1 && width <= LONGEST_SIDE))
        return false;
    for (int which = Y; which <= X; which++) {
        plan[TOP + which] = self->axes[which].start;
        plan[HEIGHT + which] = self->axes[which].length;
        plan[RESIZED_HEIGHT + which] = (int)(which == Y ? height : width);
        if (plan[HEIGHT + which] != plan[RESIZED_HEIGHT + which])
            note(self, RESIZED, which);
    }
    plan[FLIPS] = flip_bits(self) << REGION_FLIPS;
    restart(self, (int)height, (int)width);
    return true;
}

static bool resize_short(view *self, int32_t *plan, double shorter, double most)
{
    double height = self->axes[Y].length, width = self->axes[X].length;
    double longer = trunc(shorter * fmax(height, width) / fmin(height, width));
    if (most && longer > most) {
        shorter = trunc(most * shorter / longer);
        longer = most;
    }
    return width <= height ? resize(self, plan, longer, shorter) : resize(self, plan, shorter, longer);
}

static bool apply(view *self, const chain *steps, const move *step, twister *random, int32_t *plan)
{
    const int *whole = step->whole;
    switch (step->kind) {
    case MOVE_PAD:
        return pad(self, Y, whole[0], whole[1], step->pads) && pad(self, X, whole[2], whole[3], step->pads);
    case MOVE_CENTER_CROP:
        return center_crop(self, step);
    case MOVE_RANDOM_CROP:
        return random_crop(self, random, step);
    case MOVE_RANDOM_BOX:
        return random_box(self, steps, random, step->real);
    case MOVE_GIVEN_BOX:
        return given_box(self, steps->given);
    case MOVE_RESIZE:
        return resize(self, plan, whole[0], whole[1]);
    case MOVE_RESIZE_SHORT:
        return resize_short(self, plan, whole[0], whole[1]);
    case MOVE_FLIP:
        if (twister_uniform(random, 0, 1) < (float)step->real[0]) {
            self->axes[whole[0] == X].is_flipped ^= true;
            note(self, FLIPPED, whole[0] == X);
        }
        return true;
    case MOVE_TO_TENSOR:
        self->history = 1;
        return true;
    case MOVE_END_STAGE:
        plan[WINDOW_TOP + Y] = self->axes[Y].start;
        plan[WINDOW_TOP + X] = self->axes[X].start;
        plan[FLIPS] |= flip_bits(self) << WINDOW_FLIPS;
        return true;
    }
    return false;
}

bool chain_plan(const chain *steps, twister *random, int height, int width, int32_t *plans, int64_t stage_step,
                int32_t *sizes, uint64_t *history)
{
    view picture = {.history = 0};
    bool begins_stage = true;
    restart(&picture, height, width);
    for (const move *step = steps->moves; step < steps->moves + steps->count; step++) {
        if (begins_stage) {
            /* Until a resize says otherwise, the region is the whole source. */
            restart(&picture, picture.axes[Y].length, picture.axes[X].length);
            if (!resize(&picture, plans, picture.axes[Y].length, picture.axes[X].length))
                return false;
        }
        note(&picture, NEXT_MOVE, 0);
        if (!apply(&picture, steps, step, random, plans))
            return false;
        for (int which = Y; which <= X; which++)
            if (picture.axes[which].length == 1)
                note(&picture, ONE_PIXEL, which);
        if ((begins_stage = step->kind == MOVE_END_STAGE)) {
            *sizes++ = picture.axes[Y].length;
            *sizes++ = picture.axes[X].length;
            plans += stage_step;
        }
    }
    *history = picture.history;
    return true;
}
