/* Arm's vectors, which every 64-bit Arm has, and the one instruction that has no intrinsic. */
#ifndef SLAB_NEON_H
#define SLAB_NEON_H

#include <arm_neon.h>

/* A non-temporal store of 32 bytes. Unlike x86's, it is ordered as any other store is. */
static inline __attribute__((always_inline)) void neon_stream(void *dst, uint8x16_t low, uint8x16_t high) {
    __asm__("stnp %q1, %q2, %0" : "=Q"(*(char(*)[32])dst) : "w"(low), "w"(high));
}

#endif
