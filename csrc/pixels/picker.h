/* How a vector kernel takes 16 bytes that lie a few apart: it shuffles each of some loads, and joins the results. */
#ifndef PIXELS_PICKER_H
#define PIXELS_PICKER_H

#include "image.h"

enum { PICKED = 16, MOST_LOADS = 4 };

/* From the first of the bytes to the start of a load. The last load ends on the last of them. */
INLINE int64_t load_offset(int step, int load) {
    int extent = (PICKED - 1) * abs(step);
    return (step < 0 ? -extent : 0) + least(load * PICKED, extent - (PICKED - 1));
}

/* Which byte of that load a lane takes. Both kinds of vector give zero for 0x80. */
INLINE uint8_t lane_index(int step, int load, int lane) {
    int64_t place = lane * step - load_offset(step, load);
    return place >= 0 && place < PICKED ? place : 0x80;
}

/* With a constant step, the compiler works out the offsets and the shuffles. */
#define PICK_BY_STEP(step, pick_with, ...)          \
    switch (step) {                                 \
    case -1: return pick_with(__VA_ARGS__, -1);     \
    case 3: return pick_with(__VA_ARGS__, 3);       \
    case -3: return pick_with(__VA_ARGS__, -3);     \
    case 4: return pick_with(__VA_ARGS__, 4);       \
    case -4: return pick_with(__VA_ARGS__, -4);     \
    }

#endif
