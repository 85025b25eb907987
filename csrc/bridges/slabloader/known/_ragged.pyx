"""Joins rows of different lengths end to end, and spreads them out again with padding."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from slabloader.collate._views cimport View, copy_view, dtype_of, read_view, write_ints
from slabloader.slabs._field cimport Dtype, Field, dtype_of_torch, new_field
from slabloader.slabs._pool cimport Pool

import numpy as np
import torch

cnp.import_array()

cdef Dtype INT64 = dtype_of_torch(torch.int64)


cdef int64_t *numbers_of(cnp.ndarray array) except NULL:
    if cnp.PyArray_TYPE(array) != cnp.NPY_INT64 or not cnp.PyArray_ISCARRAY_RO(array) or cnp.PyArray_NDIM(array) != 1:
        raise ValueError("a contiguous vector of int64 is needed")
    return <int64_t *>cnp.PyArray_DATA(array)


def join_ints(list rows):
    cdef cnp.ndarray lengths = np.array(list(map(len, rows)), np.int64), values = np.empty(lengths.sum(), np.int64)
    cdef int64_t *dst = numbers_of(values)
    cdef Py_ssize_t at
    for at in range(len(lengths)):
        row = rows[at]
        if type(row) is not list or len(<list>row) != numbers_of(lengths)[at] or not write_ints(dst, row):
            return None
        dst += len(<list>row)
    return values, lengths


cdef Py_ssize_t length_along(object row, View *view, View *first, int axis) except -2:
    """-1 unless the row differs from the first along that axis alone."""
    cdef int other
    if not read_view(row, view) or view.kind != first.kind or view.ndim != first.ndim:
        return -1
    for other in range(view.ndim):
        if other != axis and view.shape[other] != first.shape[other]:
            return -1
    return view.shape[axis] if view.ndim else 1


def join(Pool pool, list rows, int axis=0, cnp.ndarray increments=None):
    cdef View first, view
    cdef Dtype dtype
    cdef Py_ssize_t at, line, item, length, total = 0, done = 0, count = len(rows)
    if not read_view(rows[0], &first) or (dtype := dtype_of(rows[0])) is None:
        return None
    axis = max(first.ndim - 1, 0) if axis < 0 else 0
    if first.ndim > 3 or axis > 1 or increments is not None and (dtype is not INT64 or len(increments) != count):
        return None
    cdef cnp.ndarray lengths = np.empty(count, np.int64)
    cdef int64_t *sizes = numbers_of(lengths)
    for at in range(count):
        sizes[at] = length_along(rows[at], &view, &first, axis)
        if sizes[at] < 0:
            return None
        total += sizes[at]
    shape = [first.shape[at] for at in range(first.ndim)] or [0]
    shape[axis] = total
    cdef Field field = new_field(pool, tuple(shape), dtype)
    if not field.nbytes:
        return None
    cdef Py_ssize_t lines = first.shape[0] if axis else 1, step = field.nbytes // lines // total
    cdef int64_t line_step, increment
    cdef char *dst
    for at in range(count):
        length = sizes[at]
        if length_along(rows[at], &view, &first, axis) != length:  # Another thread has changed it.
            return None
        line_step, increment = view.strides[0] if axis else 0, 0 if increments is None else numbers_of(increments)[at]
        if axis:
            view.ndim, view.shape[0], view.strides[0] = 1, length, view.strides[1]
            view.contiguous = view.strides[0] == view.item_bytes
        for line in range(lines if length else 0):
            dst = field.start + (line * total + done) * step
            copy_view(dst, &view, length * step, False, NULL)
            for item in range(length * step // 8 if increment else 0):
                (<size_t *>dst)[item] += <size_t>increment  # It wraps around, as torch's sum does.
            view.data += line_step
        done += length
    return field, lengths


def spread(Pool pool, cnp.ndarray values, cnp.ndarray lengths, Py_ssize_t width, int64_t fill, bint left):
    cdef const int64_t *src = numbers_of(values)
    cdef const int64_t *sizes = numbers_of(lengths)
    cdef Py_ssize_t row, at, length, start, available = len(values)
    cdef Field field = new_field(pool, (len(lengths), width), INT64)
    cdef int64_t *dst = <int64_t *>field.start
    for row in range(len(lengths)):
        length = sizes[row]
        if not 0 <= length <= min(width, available):
            raise ValueError(f"row {row} has {length} values, and there is room for {width}")
        start = 0 if left else length
        for at in range(start, start + width - length):
            dst[at] = fill
        if length:
            memcpy(dst + (width - length if left else 0), src, 8 * length)
        src, dst, available = src + length, dst + width, available - length
    return field
