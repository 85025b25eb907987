# distutils: sources = csrc/copy.c
"""Pads rows of different lengths straight into a field. Every byte is written, so none is stale."""

import torch

from slabloader.collate import padding

from libc.stdint cimport int64_t
from libc.string cimport memset

from kernels cimport copy_fill
from slabloader.collate._views cimport View, copy_view, dtype_of, read_view, write_ints
from slabloader.slabs._field cimport Dtype, Field, dtype_of_torch, new_field

cdef Dtype INT64 = dtype_of_torch(torch.int64), BOOL = dtype_of_torch(torch.bool)


cdef bint same_columns(View *view, View *first) noexcept:
    cdef int axis
    if view.kind != first.kind or view.ndim != first.ndim:
        return False
    for axis in range(1, view.ndim):
        if view.shape[axis] != first.shape[axis]:
            return False
    return True


cdef dict describe_rows(Pool pool, list lengths, Py_ssize_t width, object pad, bint left):
    """The mask and the lengths, under the keys that `pad` gives them."""
    cdef dict beside = {}
    cdef Field field
    cdef Py_ssize_t row, length
    if pad.mask is not None:
        field = beside[pad.mask] = new_field(pool, (len(lengths), width), BOOL)
        memset(field.start, 0, field.nbytes)
        for row, length in enumerate(lengths):
            memset(field.start + row * width + (width - length if left else 0), 1, length)
    if pad.lengths is not None:
        field = beside[pad.lengths] = new_field(pool, (len(lengths),), INT64)
        write_ints(<int64_t *>field.start, lengths)
    return beside


cdef tuple pad_rows(Pool pool, list items, object pad, tuple path):
    """(values, fields beside it), or None unless all are lists of ints, or arrays of one kind."""
    cdef View first, view
    cdef Dtype dtype = INT64
    cdef bint lists = type(items[0]) is list, left = pad.side == "left"
    cdef Py_ssize_t row, length, width = 0, step_items = 1, multiple = pad.multiple_of
    cdef list lengths = [], trailing = []
    if not lists:
        if not read_view(items[0], &first) or not first.ndim or (dtype := dtype_of(items[0])) is None:
            return None
        for row in range(1, first.ndim):
            trailing.append(first.shape[row])
            step_items *= first.shape[row]
    for item in items:
        if lists:
            if type(item) is not list or item and type((<list>item)[0]) is not int:
                return None
            length = len(<list>item)
        else:
            if not read_view(item, &view) or not same_columns(&view, &first):
                return None
            length = view.shape[0]
        lengths.append(length)
        width = max(width, length)
    if lists and not width and not padding.is_whole(pad.value):
        return None  # no row says that these are ints, and the filler says that they are not
    width = (width + multiple - 1) // multiple * multiple

    cdef bytes filler = padding.filler(pad.value, dtype.torch_dtype, path)
    cdef Field field = new_field(pool, (len(items), width, *trailing), dtype)
    cdef Py_ssize_t step = step_items * dtype.size
    cdef char *start
    cdef char *values
    for row, item in enumerate(items):
        length = lengths[row]
        start = field.start + row * width * step
        values = start + (width - length) * step if left else start
        copy_fill(start if left else start + length * step, (width - length) * step_items, filler, dtype.size)
        # Another thread may have changed a row since it was measured.
        if lists:
            if len(<list>item) != length or not write_ints(<int64_t *>values, item):
                return None
        elif read_view(item, &view) and same_columns(&view, &first) and view.shape[0] == length:
            copy_view(values, &view, length * step, False, NULL)
        else:
            return None
    return field, describe_rows(pool, lengths, width, pad, left)
