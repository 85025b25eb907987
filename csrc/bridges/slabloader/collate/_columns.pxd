cimport cython

from slabloader.slabs._field cimport Dtype, Field
from slabloader.slabs._pool cimport Pool


@cython.final
cdef class Plan:
    cdef Pool pool
    cdef Py_ssize_t capacity, row, nbytes
    cdef Py_ssize_t index, coming_index  # in the dataset, of this sample and of a later one; -1 if unknown
    cdef bint streaming, stock_handlers, has_mode, holds_tensors, reads_tensors
    cdef object labels
    cdef list fallbacks
    cdef list windows, columns  # for a part of a batch: where each column may go, and those made so far
    cdef Field new_field(self, tuple shape, Dtype dtype)
    cdef object result(self, Field field, bint bare)


@cython.no_gc
cdef class Node:
    cdef Plan plan
    cdef tuple path
    cdef object error
    cdef Py_ssize_t error_row
    cdef int add(self, object item) except -1
    cdef object finish(self, bint bare)
    cdef object outline(self, list columns, list texts)


cdef class Text(Node):
    cdef list items
    cdef bint as_tuple


cdef class Objects(Text):
    cdef dict watched
    cdef list noted
    cdef str reason
    cdef int first_kind
    cdef bint has_other_kinds
    cdef str why(self)
    cdef object snapshot(self, object item)
    cdef int restore(self) except -1


cdef Node new_column(Plan plan, tuple path, object first)
cdef Objects new_objects(Plan plan, tuple path, bint as_tuple)
