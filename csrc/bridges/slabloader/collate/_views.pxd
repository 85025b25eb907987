from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t

from slabloader.slabs._field cimport Dtype

cdef enum:
    MAX_VIEW_DIMS = 24

cdef struct View:
    char *data
    int kind  # equal for two samples of the same class (array or tensor) and dtype
    int ndim
    bint contiguous
    Py_ssize_t item_bytes
    int64_t shape[MAX_VIEW_DIMS]
    int64_t strides[MAX_VIEW_DIMS]  # in bytes


cdef bint read_view(object item, View *view) except -1
cdef bint read_raw_view(object item, View *view) except -1
cdef void prefetch_tensor(object item) noexcept
cdef Dtype dtype_of(object item)
cdef void move_channels_last(View *view) noexcept
cdef void copy_view(char *target, View *view, Py_ssize_t size, bint stream, void *next) noexcept


cdef inline bint write_ints(int64_t *target, list numbers) except -1:
    cdef int overflow = 0
    for number in numbers:
        if type(number) is not int:
            return False
        target[0] = PyLong_AsLongLongAndOverflow(number, &overflow)
        if overflow:
            return False
        target += 1
    return True
