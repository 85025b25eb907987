/* Reads two words of a tensor's TensorImpl in place. Asking torch whether a tensor is negated or requires
 * grad costs more than copying a small one. Where the words lie is never assumed: it is found by probing,
 * and without that, or for any tensor whose words are new, torch is asked. */
#ifndef SLAB_TENSOR_FLAGS_H
#define SLAB_TENSOR_FLAGS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int impl;     /* in the Python object: the pointer to its TensorImpl. 0 if the probe failed. */
    int keys;     /* in the TensorImpl: its dispatch keys, which hold the negative and conjugate bits */
    int autograd; /* in the TensorImpl: a pointer that is null until autograd knows the tensor */
    uint64_t plain_keys;
} tensor_layout; /* offsets are in words */

static inline const uint64_t *tensor_impl(const tensor_layout *layout, const void *tensor) {
    return ((const uint64_t *const *)tensor)[layout->impl];
}

/* False means that torch must be asked. */
static inline bool tensor_is_surely_plain(const tensor_layout *layout, const void *tensor) {
    if (!layout->impl) return false;
    const uint64_t *impl = tensor_impl(layout, tensor);
    return impl[layout->keys] == layout->plain_keys && !impl[layout->autograd];
}

#endif
