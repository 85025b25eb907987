/* The part of the DLPack 1.x C exchange ABI that we read tensors through. */
#ifndef SLAB_DLPACK_EXCHANGE_H
#define SLAB_DLPACK_EXCHANGE_H

#include <stdint.h>

enum { DLPACK_MAJOR = 1, DLPACK_CPU = 1, DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_COMPLEX = 5, DLPACK_BOOL = 6 };

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* borrowed from the tensor; strides count items */
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct {
    uint32_t major, minor;
    void *previous, *unused[3];
    int (*describe)(void *object, dlpack_tensor *out); /* non-zero with a Python error set */
} dlpack_exchange;

#endif
